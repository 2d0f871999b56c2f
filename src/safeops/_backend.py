"""Kernel or reference: the one place that decides."""

import functools
import importlib.util
import inspect
import os
import shutil
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from safeops.errors import InputError, UnsupportedError

Backend = Literal["auto", "kernel", "reference"]

HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")

READS_ON_HOST: dict[str, Any] = {}
"""For `custom_op`: keeps an operator out of CUDA graphs, which would replay what it read at their capture."""
if HAS_CUSTOM_OPS and "tags" in inspect.signature(torch.library.custom_op).parameters:
    READS_ON_HOST["tags"] = (torch.Tag.cudagraph_unsafe,)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def while_tracing(function: _Function) -> _Function:
    """Have `torch.compile` call `function` once, as it traces, and take the result for a constant."""
    return cast(_Function, torch.compiler.assume_constant_result(function)) if HAS_CUSTOM_OPS else function


@functools.cache
def why_no_kernel(device: torch.device) -> str | None:
    """What keeps Triton kernels from running on `device`, or None."""
    if not HAS_CUSTOM_OPS:
        return f"kernels need torch 2.4 or later, and this is {torch.__version__}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return f"kernels need a CUDA device, and the input is on {device}"
    if torch.cuda.get_device_capability(device) < (7, 5):
        return "Triton needs compute capability 7.5 or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on PATH"
    return None


def why_not(device: torch.device, has_cpu_kernel: bool) -> str | None:
    """The same for an operation that may also have a Numba kernel."""
    return None if has_cpu_kernel and device.type == "cpu" and HAS_CUSTOM_OPS else why_no_kernel(device)


def kernel_is_default(device: torch.device) -> bool:
    return device.type == "cuda" and why_no_kernel(device) is None


def require_backend(backend: Backend) -> Backend:
    if backend not in ("auto", "kernel", "reference"):
        raise InputError(f'backend is {backend!r}. Pass "auto", "kernel" or "reference".')
    return backend


@while_tracing
def is_transformed() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is in progress."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0


@while_tracing
def use_kernel(
    backend: Backend, device: torch.device, obstacle: str | None = None, has_cpu_kernel: bool = False
) -> bool:
    """Whether to launch the kernel. `obstacle` is the operation's own reason that it cannot."""
    if is_transformed():  # A kernel's forward derivative would silently be 0.
        obstacle = "kernels serve neither torch.func nor forward-mode derivatives"
    on_cpu = has_cpu_kernel and device.type == "cpu" and why_not(device, has_cpu_kernel) is None
    if require_backend(backend) == "auto":
        return obstacle is None and (on_cpu or kernel_is_default(device))
    if backend == "kernel" and (reason := why_not(device, has_cpu_kernel) or obstacle):
        raise UnsupportedError(f'backend="kernel" cannot run: {reason}. Pass backend="auto".')
    return backend == "kernel"


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a matmul on such a tensor runs, autocast included."""
    if dtype == torch.float64 or device.type not in ("cpu", "cuda"):
        return dtype
    if HAS_CUSTOM_OPS:  # The same release gave the autocast queries a device argument.
        return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype
    if device.type == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else dtype
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else dtype


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing, on a torch whose graphs can hold our operators."""
    return HAS_CUSTOM_OPS and torch.compiler.is_compiling()
