"""The flash-attn back end: versions 2, 3 and 4, called by keyword since their argument orders differ."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops.attention import _request
from safeops.attention._request import Request
from safeops.padding import SequenceLayout

# Fastest first where more than one can run; version 4 is a beta and goes last.
_MODULES = {3: "flash_attn_interface", 2: "flash_attn", 4: "flash_attn.cute"}


@functools.cache
def _installed() -> dict[int, Callable[..., Any]]:
    found = {}
    for version, module in _MODULES.items():
        try:
            function = importlib.import_module(module).flash_attn_varlen_func
        except (ImportError, AttributeError, OSError):  # Absent, or built for another torch.
            continue
        # Releases without windows also align causal masks top-left (before 2.1).
        if "window_size" in _parameters(function):
            found[version] = function
    return found


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def why_missing() -> str | None:
    if _installed():
        return None
    return "flash-attn 2.3 or later does not import (pip install flash-attn --no-build-isolation)"


def _why_not_version(version: int, request: Request) -> str | None:
    major, _ = _request.gpu_capability(request.device) or (0, 0)
    if version == 3 and major not in (8, 9):
        return "flash-attn 3 needs an Ampere or Hopper GPU"
    if version == 4 and (major not in (9, 10, 11) or request.head_size > 128):
        return "flash-attn 4 needs a Hopper or data-centre Blackwell GPU and a head size up to 128"
    if version == 3 and request.head_size > 192 and torch.are_deterministic_algorithms_enabled():
        return "flash-attn 3 has no deterministic backward at head sizes above 192"
    if request.dropout and version != 2:
        return f"flash-attn {version} has no dropout"
    if request.softcap and "softcap" not in _parameters(_installed()[version]):
        return "this flash-attn release has no soft cap"
    if request.softcap and request.dropout:
        return "flash-attn cannot combine a soft cap with dropout"
    return None


def why_not(request: Request) -> str | None:
    if reason := _request.why_not_fused(request) or why_missing():
        return reason
    reasons = [_why_not_version(version, request) for version in _installed()]
    return reasons[0] if all(reasons) else None


def attend(q: Tensor, k: Tensor, v: Tensor, queries: SequenceLayout, keys: SequenceLayout, request: Request) -> Tensor:
    version = next(version for version in _installed() if not _why_not_version(version, request))
    options: dict[str, object] = {}
    if request.window is not None:
        options["window_size"] = request.window_size
    if request.dropout:
        options["dropout_p"] = request.dropout
    if request.softcap:
        options["softcap"] = request.softcap
    if torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    out = _installed()[version](
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=queries._cu_seqlens_on(q.device),
        cu_seqlens_k=keys._cu_seqlens_on(q.device),
        max_seqlen_q=queries.max_seqlen,
        max_seqlen_k=keys.max_seqlen,
        softmax_scale=request.scale,
        causal=request.causal,
        **options,
    )
    # Version 4, and version 3 in its first releases, also return the log-sum-exp.
    result: Tensor = out[0] if isinstance(out, tuple) else out
    return result
