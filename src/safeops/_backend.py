"""Kernel or reference: the one place that decides."""

import functools
import importlib.util
import os
import shutil
from typing import Literal

import torch

from safeops.errors import InputError, UnsupportedError

Backend = Literal["auto", "kernel", "reference"]

HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")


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


def kernel_is_default(device: torch.device) -> bool:
    return device.type == "cuda" and why_no_kernel(device) is None


def use_kernel(backend: Backend, device: torch.device, obstacle: str | None = None) -> bool:
    """Whether to launch the kernel. `obstacle` is the operation's own reason that it cannot."""
    if backend == "auto":
        return obstacle is None and kernel_is_default(device)
    if backend == "reference":
        return False
    if backend != "kernel":
        raise InputError(f'backend is {backend!r}. Pass "auto", "kernel" or "reference".')
    if reason := why_no_kernel(device) or obstacle:
        raise UnsupportedError(f'backend="kernel" cannot run: {reason}. Pass backend="auto".')
    return True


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
