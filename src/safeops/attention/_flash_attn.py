"""The flash-attn back end: the kernel that a model came with, or else an installed version 2, 3 or 4.

All are called by keyword, since their argument orders differ.
"""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from safeops._core.backends import capability_of
from safeops.attention import _fused
from safeops.attention._request import Job, Request

# Fastest first where more than one can run; version 4 is a beta and goes last.
_MODULES = {3: "flash_attn_interface", 2: "flash_attn", 4: "flash_attn.cute"}
_INPUTS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_UNUSED = ("seqused_q", "seqused_k")
"""One release of version 3 requires these, and takes None."""
_FIX = "pip install --upgrade flash-attn --no-build-isolation"

Function = Callable[..., Any]


class _Kernel(NamedTuple):
    name: str
    version: int | None
    """None for one that is no installed flash-attn, of which only its parameters are known."""
    function: Function
    parameters: Mapping[str, inspect.Parameter]
    why_unusable: str | None

    def first_taken(self, *names: str) -> str | None:
        return next((name for name in names if name in self.parameters), None)


def _examine(name: str, function: Function, version: int | None = None, number: str = "0") -> _Kernel:
    parameters = inspect.signature(function).parameters
    reason = _why_too_old(version, number, parameters)
    for parameter in parameters.values():
        is_required = parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD
        if is_required and parameter.name not in (*_INPUTS, *_UNUSED):
            reason = reason or f"this {name} requires {parameter.name}, which safeops does not know"
    return _Kernel(name, version, function, parameters, reason)


def _why_too_old(version: int | None, number: str, parameters: Mapping[str, inspect.Parameter]) -> str | None:
    if version == 2 and TorchVersion(number) < "2.6.3":
        # 2.6.0 and 2.6.1 give wrong soft-cap gradients in silence, and earlier ones lack options.
        return f"flash-attn {number} is too old; it must be 2.6.3 or later ({_FIX})"
    if version == 3 and "softcap" not in parameters:  # It has no version number. Before that it had few kernels.
        return "this flash-attn 3 is too old; build it from tag 2.7.4 or later"
    if version == 4 and TorchVersion(number := _number_of_version_4()) < "4.0.0b24":
        # Earlier betas take every option, and then assert in the backward: on Hopper, or under a soft cap.
        return f"flash-attn-4 {number} is too old; it must be 4.0.0b24 or later (pip install -U --pre flash-attn-4)"
    return None


def _number_of_version_4() -> str:
    """Its own `__version__` is 0.0.0 in every beta."""
    try:
        return importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:  # The early copy that came inside flash-attn 2.8.
        return "0"


@functools.cache
def _installed() -> list[_Kernel]:
    found = []
    for version, name in _MODULES.items():
        try:
            module = importlib.import_module(name)
            function = module.flash_attn_varlen_func
        except (ImportError, AttributeError, OSError):  # Absent, or built for another torch.
            continue
        found.append(_examine(f"flash-attn {version}", function, version, getattr(module, "__version__", "0")))
    return found


_OF_MODELS: dict[str, Callable[[], list[_Kernel]]] = {}


def add_model_kernel(name: str, load: Callable[[], Function | None]) -> None:
    """Let requests name this kernel. `load` gives its varlen function, and runs only once a GPU could use it."""

    @functools.cache
    def kernels() -> list[_Kernel]:
        if (function := load()) is None:
            return []
        return [kernel for kernel in _installed() if kernel.function is function] or [_examine(name, function)]

    _OF_MODELS[name] = kernels


def _kernels(request: Request) -> list[_Kernel]:
    first = _OF_MODELS[request.model_kernel]() if request.model_kernel else []
    return [*first, *(kernel for kernel in _installed() if kernel not in first)]


def _sinks_option(kernel: _Kernel, request: Request) -> str | None:
    """The kernel's own option for sinks, which some give no gradient."""
    return None if request.needs_grad or not request.has_sinks else kernel.first_taken("s_aux", "learnable_sink")


def _options(kernel: _Kernel, request: Request) -> dict[str, object]:
    options: dict[str, object] = {"softmax_scale": request.scale, "causal": request.causal}
    if request.window is not None:
        options["window_size"] = request.window_size
    if request.dropout:
        options["dropout_p"] = request.dropout
    if request.softcap:
        options["softcap"] = request.softcap
    if request.has_sinks and not _sinks_option(kernel, request):
        options[kernel.first_taken("return_lse") or "return_attn_probs"] = True
    if torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    return options


def _why_not_kernel(kernel: _Kernel, request: Request) -> str | None:
    version, (major, _) = kernel.version, capability_of(request.device) or (0, 0)
    if kernel.why_unusable:
        return kernel.why_unusable
    if version == 3 and major not in (8, 9):
        return "flash-attn 3 needs an Ampere or Hopper GPU"
    if version == 4 and (major not in (9, 10, 11) or request.head_size > (256 if major == 9 else 128)):
        return "flash-attn 4 needs a Hopper GPU, or a data-centre Blackwell and a head size up to 128"
    if version == 3 and request.head_size > 192 and torch.are_deterministic_algorithms_enabled():
        return "flash-attn 3 has no deterministic backward at head sizes above 192"
    if request.softcap and request.dropout:
        return "flash-attn cannot combine a soft cap with dropout"
    if request.has_sinks and request.dropout:
        return "with dropout flash-attn gives the log-sum-exp, which sinks need, only beside all the weights"
    lacking = [name for name in (*_INPUTS, *_options(kernel, request)) if name not in kernel.parameters]
    return f"this {kernel.name} takes no {lacking[0]}" if lacking else None


def _chosen(request: Request) -> _Kernel:
    return next(kernel for kernel in _kernels(request) if not _why_not_kernel(kernel, request))


def _why_none(reasons: list[str | None]) -> str | None:
    return "; ".join(filter(None, reasons)) or f"flash-attn does not import ({_FIX})" if all(reasons) else None


def why_missing() -> str | None:
    return _why_none([kernel.why_unusable for kernel in _installed()])


def why_not(request: Request) -> str | None:
    return _fused.why_not(request) or _why_none([_why_not_kernel(kernel, request) for kernel in _kernels(request)])


def why_slower(request: Request) -> str | None:
    return _fused.why_slower(request) if _chosen(request).version == 2 else None


def attend(job: Job) -> Tensor:
    kernel = _chosen(job.request)
    options = _options(kernel, job.request) | {name: None for name in _UNUSED if name in kernel.parameters}
    if job.sinks is not None and (name := _sinks_option(kernel, job.request)):
        options[name], job = job.sinks.to(job.q.dtype), job._replace(sinks=None)

    def launch(*inputs: object) -> Any:
        return kernel.function(**dict(zip(_INPUTS, inputs, strict=True)), **options)

    return _fused.run(launch, job)
