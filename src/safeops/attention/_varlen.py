"""The back end built into torch 2.10 and later: `torch.nn.attention.varlen.varlen_attn`."""

import functools
import importlib
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from safeops.attention import _fused
from safeops.attention._request import Request
from safeops.padding import SequenceLayout

_MODULE = "torch.nn.attention.varlen"


@functools.cache
def _function() -> Callable[..., Tensor] | None:
    try:
        function: Callable[..., Tensor] = importlib.import_module(_MODULE).varlen_attn
    except ImportError:
        return None
    return function


@functools.cache
def _takes(parameter: str) -> bool:
    function = _function()
    return function is not None and parameter in inspect.signature(function).parameters


def why_missing() -> str | None:
    if _function() is None:
        return f"varlen_attn needs torch 2.10 or later, and this is {torch.__version__}"
    if not torch.backends.cuda.is_flash_attention_available():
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
    if request.window is not None and not _takes("window_size"):
        return "varlen_attn has windows from torch 2.11"
    if request.scale is not None and not _takes("scale"):
        return "varlen_attn takes a scale from torch 2.11"
    return None


def why_slower(request: Request) -> str | None:
    return _fused.why_slower(request)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    queries: SequenceLayout,
    keys: SequenceLayout,
    request: Request,
) -> Tensor:
    function = _function()
    assert function is not None
    options: dict[str, object] = (
        {"window_size": request.window_size} if _takes("window_size") else {"is_causal": request.causal}
    )
    if request.scale is not None:
        options["scale"] = request.scale
    if q.shape[1] != k.shape[1] and _takes("enable_gqa"):  # Before that option, the kernel took groups unasked.
        options["enable_gqa"] = True
    if sinks is not None:
        options["return_aux"] = importlib.import_module(_MODULE).AuxRequest(lse=True)
    return _fused.run(functools.partial(function, **options), q, k, v, sinks, queries, keys)
