"""Kernel or reference: the one place that decides."""

import contextlib
import functools
import importlib.util
import inspect
import os
import shutil
import sysconfig
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch.torch_version import TorchVersion

from safeops._core import torch_private
from safeops.errors import InputError, UnsupportedError

Backend = Literal["auto", "kernel", "reference"]

HAS_CUSTOM_OPS = hasattr(torch.library, "custom_op")

READS_ON_HOST: dict[str, Any] = {}
"""For `custom_op`: keeps an operator out of CUDA graphs, which would replay what it read at their capture."""
if HAS_CUSTOM_OPS and "tags" in inspect.signature(torch.library.custom_op).parameters:
    READS_ON_HOST["tags"] = (torch.Tag.cudagraph_unsafe,)

_INCLUDE_PATHS = ("CPATH", "C_INCLUDE_PATH")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def while_tracing(function: _Function) -> _Function:
    """Have `torch.compile` call `function` once, as it traces, and take the result for a constant."""
    return cast(_Function, torch.compiler.assume_constant_result(function)) if HAS_CUSTOM_OPS else function


class Gpu(NamedTuple):
    capability: tuple[int, int]
    total_memory: int
    processors: int
    traced_bytes: Callable[[], int] = lambda: 0
    """What the memory planner's tensors would hold on it now."""


PLANNED_GPU: ContextVar[Gpu | None] = ContextVar("safeops_planned_gpu", default=None)
"""Set while the memory planner traces for that GPU. Its tensors say that they are on the CPU."""


@while_tracing
def is_planned() -> bool:
    return PLANNED_GPU.get() is not None


def kind_of(device: torch.device) -> str:
    """The type of device to choose for."""
    return "cuda" if device.type == "cpu" and is_planned() else device.type


def capability_of(device: torch.device) -> tuple[int, int] | None:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    return gpu_of(device).capability if is_planned() else None


def gpu_of(device: torch.device) -> Gpu:
    if planned := PLANNED_GPU.get():
        return planned
    card = torch.cuda.get_device_properties(device)
    return Gpu((card.major, card.minor), card.total_memory, card.multi_processor_count)


def total_memory(device: torch.device) -> int:
    return gpu_of(device).total_memory


@functools.cache
def _why_no_triton() -> str | None:
    if not HAS_CUSTOM_OPS:
        return f"kernels need torch 2.4 or later, and this is {torch.__version__}"
    return "Triton is not installed" if importlib.util.find_spec("triton") is None else None


@functools.cache
def _why_no_launcher() -> str | None:
    """Triton builds a Python extension at a kernel's first launch."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and there is no {' or '.join(map(repr, compilers))} on PATH"
    # Debian's own scheme names a folder under /usr/local, which Triton does not use either.
    folders = [sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))]
    folders += filter(None, os.pathsep.join(os.getenv(name, "") for name in _INCLUDE_PATHS).split(os.pathsep))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return f"Triton needs Python.h, which is not in {folders[0]}; install Python's headers (python3-dev)"
    return None


def _triton_version() -> TorchVersion:
    return TorchVersion(importlib.import_module("triton").__version__)


def why_no_kernel(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """What keeps a Triton kernel that computes on `dtypes` from running on `device`, or None."""
    if reason := _why_no_triton():
        return reason
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if (capability := capability_of(device)) is None:
        return f"kernels need a CUDA device, and the input is on {device}"
    if capability < (7, 5):
        return "Triton needs compute capability 7.5 or later"
    if capability < (8, 0) and torch.bfloat16 in dtypes and _triton_version() < "3.3.1":
        return f"bfloat16 on a GPU before Ampere needs Triton 3.3.1 or later, and this is {_triton_version()}"
    return None if is_planned() else _why_no_launcher()


def why_not(device: torch.device, has_cpu_kernel: bool, *dtypes: torch.dtype) -> str | None:
    """The same for an operation that may also have a Numba kernel."""
    return None if has_cpu_kernel and device.type == "cpu" and HAS_CUSTOM_OPS else why_no_kernel(device, *dtypes)


@while_tracing
def kernel_is_default(device: torch.device, *dtypes: torch.dtype) -> bool:
    return kind_of(device) == "cuda" and why_no_kernel(device, *dtypes) is None


HOST_SECONDS = 2.5e-3
"""What the host takes to launch one decoder layer, forward and backward. Measured beside an H100."""


def waits_for_host(device: torch.device, dtype: torch.dtype, tokens: int, hidden_size: int) -> bool:
    """Whether a GPU would finish a decoder layer before the host has launched it, so that only host time counts."""
    if kind_of(device) != "cuda":
        return False
    gpu, is_half = gpu_of(device), compute_dtype(device, dtype) in (torch.float16, torch.bfloat16)
    speed = gpu.processors * {9: 4e12, 10: 8e12}.get(gpu.capability[0], 1.5e12) / (1 if is_half else 8)
    operations = 72 * tokens * hidden_size * (hidden_size + 750)  # The second term stands for its memory traffic.
    return operations / speed < HOST_SECONDS


def require_backend(backend: Backend) -> Backend:
    if backend not in ("auto", "kernel", "reference"):
        raise InputError(f'backend is {backend!r}. Pass "auto", "kernel" or "reference".')
    return backend


@while_tracing
def is_transformed() -> bool:
    return torch_private.is_transformed()


@while_tracing
def use_kernel(
    backend: Backend,
    device: torch.device,
    *dtypes: torch.dtype,
    obstacle: str | None = None,
    has_cpu_kernel: bool = False,
) -> bool:
    """Whether to launch a kernel that computes on `dtypes`. `obstacle` is the operation's own reason not to."""
    if is_transformed():  # A kernel's forward derivative would silently be 0.
        obstacle = "kernels serve neither torch.func nor forward-mode derivatives"
    on_cpu = has_cpu_kernel and device.type == "cpu" and why_not(device, has_cpu_kernel) is None
    if require_backend(backend) == "auto":
        return obstacle is None and (on_cpu or kernel_is_default(device, *dtypes))
    if backend == "kernel" and (reason := why_not(device, has_cpu_kernel, *dtypes) or obstacle):
        raise UnsupportedError(f'backend="kernel" cannot run: {reason}. Pass backend="auto".')
    return backend == "kernel"


@while_tracing
def _has_autocast(kind: str) -> bool:
    if HAS_CUSTOM_OPS:  # The same release gave the autocast queries a device argument.
        return bool(torch.amp.is_autocast_available(kind))
    return kind in ("cpu", "cuda") or hasattr(getattr(torch, kind, None), f"is_autocast_{kind}_enabled")


def compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a matmul on such a tensor runs, autocast included."""
    kind = device.type
    if dtype == torch.float64 or not (kind in ("cpu", "cuda") or _has_autocast(kind)):
        return dtype
    if HAS_CUSTOM_OPS:
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    if kind == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else dtype
    owner = torch if kind == "cpu" else getattr(torch, kind)
    is_on = getattr(owner, f"is_autocast_{kind}_enabled")()
    return cast(torch.dtype, getattr(owner, f"get_autocast_{kind}_dtype")()) if is_on else dtype


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _has_autocast(device.type) else contextlib.nullcontext()


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing, on a torch whose graphs can hold our operators."""
    return HAS_CUSTOM_OPS and torch.compiler.is_compiling()


class WithoutCudnnAttention:
    """cuDNN is slow to plan each new shape. The switch is process-wide, so the last thread to leave restores it."""

    _lock, _inside = threading.Lock(), 0

    def __init__(self, device: torch.device) -> None:
        self._applies = device.type == "cuda" and hasattr(torch.backends.cuda, "enable_cudnn_sdp")

    def __enter__(self) -> None:
        flags, cls = torch.backends.cuda, type(self)
        with self._lock:
            is_on = self._applies and (cls._inside > 0 or flags.cudnn_sdp_enabled())
            self._applies = is_on and flags.mem_efficient_sdp_enabled()
            if self._applies:
                cls._inside += 1
                flags.enable_cudnn_sdp(False)

    def __exit__(self, *error: object) -> None:
        if self._applies:
            with self._lock:
                type(self)._inside -= 1
                torch.backends.cuda.enable_cudnn_sdp(self._inside == 0)


@functools.cache
def prefers_onednn() -> bool:
    """Whether this torch has both MKL and oneDNN, whose float32 matmuls are then the faster."""
    return torch.backends.mkl.is_available() and torch_private.has_onednn_linear()
