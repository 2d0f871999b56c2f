"""The flash-attn back end: versions 2, 3 and 4, called by keyword since their argument orders differ."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from safeops.attention import _fused
from safeops.attention._request import Request
from safeops.padding import SequenceLayout

# Fastest first where more than one can run; version 4 is a beta and goes last.
_MODULES = {3: "flash_attn_interface", 2: "flash_attn", 4: "flash_attn.cute"}
_INPUTS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_UNUSED = ("seqused_q", "seqused_k")
"""One release of version 3 requires these, and takes None."""
_FIX = "pip install --upgrade flash-attn --no-build-isolation"


class _Release(NamedTuple):
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    why_unusable: str | None


@functools.cache
def _installed() -> dict[int, _Release]:
    found = {}
    for version, name in _MODULES.items():
        try:
            module = importlib.import_module(name)
            function = module.flash_attn_varlen_func
        except (ImportError, AttributeError, OSError):  # Absent, or built for another torch.
            continue
        parameters = inspect.signature(function).parameters
        number = getattr(module, "__version__", "0")
        found[version] = _Release(function, parameters, _why_unusable(version, number, parameters))
    return found


def _why_unusable(version: int, number: str, parameters: Mapping[str, inspect.Parameter]) -> str | None:
    if version == 2 and TorchVersion(number) < "2.6.3":
        # 2.6.0 and 2.6.1 give wrong soft-cap gradients in silence, and earlier ones lack options.
        return f"flash-attn {number} is too old; it must be 2.6.3 or later ({_FIX})"
    if version == 3 and "softcap" not in parameters:  # It has no version number. Before that it had few kernels.
        return "this flash-attn 3 is too old; build it from tag 2.7.4 or later"
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_required and name not in (*_INPUTS, *_UNUSED):
            return f"this flash-attn {version} requires {name}, which safeops does not know"
    return None


def _options(version: int, request: Request) -> dict[str, object]:
    options: dict[str, object] = {"softmax_scale": request.scale, "causal": request.causal}
    if request.window is not None:
        options["window_size"] = request.window_size
    if request.dropout:
        options["dropout_p"] = request.dropout
    if request.softcap:
        options["softcap"] = request.softcap
    if request.has_sinks:  # Not version 4's own option for them, which some of its releases give no gradient.
        options["return_lse" if version == 4 else "return_attn_probs"] = True
    if torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    return options


def _why_not_version(version: int, request: Request) -> str | None:
    release, (major, _) = _installed()[version], _fused.gpu_capability(request.device) or (0, 0)
    if release.why_unusable:
        return release.why_unusable
    if version == 3 and major not in (8, 9):
        return "flash-attn 3 needs an Ampere or Hopper GPU"
    if version == 4 and (major not in (9, 10, 11) or request.head_size > 128):
        return "flash-attn 4 needs a Hopper or data-centre Blackwell GPU and a head size up to 128"
    if version == 3 and request.head_size > 192 and torch.are_deterministic_algorithms_enabled():
        return "flash-attn 3 has no deterministic backward at head sizes above 192"
    if request.softcap and request.dropout:
        return "flash-attn cannot combine a soft cap with dropout"
    if request.has_sinks and request.dropout:
        return "with dropout flash-attn gives the log-sum-exp, which sinks need, only beside all the weights"
    lacking = [name for name in (*_INPUTS, *_options(version, request)) if name not in release.parameters]
    return f"this flash-attn {version} takes no {lacking[0]}" if lacking else None


def _chosen(request: Request) -> int:
    return next(version for version in _installed() if not _why_not_version(version, request))


def why_missing() -> str | None:
    reasons = [release.why_unusable for release in _installed().values()] or [f"flash-attn does not import ({_FIX})"]
    return reasons[0] if all(reasons) else None


def why_not(request: Request) -> str | None:
    if reason := _fused.why_not(request) or why_missing():
        return reason
    reasons = [_why_not_version(version, request) for version in _installed()]
    return "; ".join(filter(None, reasons)) if all(reasons) else None


def why_slower(request: Request) -> str | None:
    return _fused.why_slower(request) if _chosen(request) == 2 else None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    queries: SequenceLayout,
    keys: SequenceLayout,
    request: Request,
) -> Tensor:
    version = _chosen(request)
    release = _installed()[version]
    options = _options(version, request) | {name: None for name in _UNUSED if name in release.parameters}

    def kernel(*inputs: object) -> Any:
        return release.function(**dict(zip(_INPUTS, inputs, strict=True)), **options)

    return _fused.run(kernel, q, k, v, sinks, queries, keys)
