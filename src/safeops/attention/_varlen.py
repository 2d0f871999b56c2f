"""The back end built into torch 2.10 and later: the FlashAttention 2 kernel under `varlen_attn`."""

import functools

import torch
from torch import Tensor

from safeops._core import backends, torch_private
from safeops.attention import _fused
from safeops.attention._request import Job, Request

_HAS_KERNEL = torch.__version__ >= "2.10"


def why_missing() -> str | None:
    if not _HAS_KERNEL:
        return f"varlen_attn needs torch 2.10 or later, and this is {torch.__version__}"
    if not (torch.backends.cuda.is_flash_attention_available() or backends.is_planned()):
        return "this build of torch has no CUDA flash attention"
    return None


def why_not(request: Request) -> str | None:
    if reason := _fused.why_not(request) or why_missing():
        return reason
    if request.dropout:
        return "varlen_attn has no dropout"
    if request.softcap:
        return "varlen_attn has no soft cap"
    if request.has_sinks and torch.version.hip:
        return "on ROCm varlen_attn has another layout for the log-sum-exp, which sinks need"
    return None


why_slower = _fused.why_slower


def attend(job: Job) -> Tensor:
    kernel = functools.partial(torch_private.flash_varlen, scale=job.request.scale, window=job.request.window_size)
    return _fused.run(kernel, job)
