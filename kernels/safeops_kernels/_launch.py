"""What the launchers share."""

import contextlib
import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor

from safeops_kernels import _torch_private

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

THREADS = 128
"""In each program. Tiles are sized so that every thread moves 128 bits at a time."""


def launch(kernel: Any, programs: int, device: torch.device, *args: object, **constants: object) -> None:
    """Run a one-axis grid, the only axis that takes more than 65,535 programs."""
    if programs == 0:
        return
    # Triton launches on the current device, whichever device the tensors are on.
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext():
        kernel[(programs,)](*args, **constants, num_warps=THREADS // (64 if torch.version.hip else 32))


def ceil_div(count: int, size: int) -> int:
    """Triton's own, and its `next_power_of_2`, take microseconds on the host."""
    return -(-count // size)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _is_large_host_memory(x: Tensor) -> bool:
    if not (x.is_cpu and hasattr(mmap, "MADV_HUGEPAGE")) or getattr(torch.compiler, "is_compiling", bool)():
        return False
    return type(x) is Tensor and x.numel() * x.element_size() >= 2**22 and _torch_private.has_storage(x)


def allocate(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An output that the caller must fill entirely."""
    out = like.new_empty(shape, dtype=dtype)
    if _is_large_host_memory(out):
        # As NumPy asks for its arrays. Touching fresh memory in small pages takes longer than most kernels.
        start = out.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(out.nbytes), mmap.MADV_HUGEPAGE)
    return out


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with a dense last axis; the kernels take any stride on the others."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def bits(tensor: Tensor) -> Tensor:
    """An integer view, so that one compiled copy kernel serves every dtype of a size."""
    return tensor.view(_BITS[tensor.element_size()])


def copy_tile(width: int, element_size: int) -> tuple[int, int]:
    """Rows and columns of a 16 KiB tile: eight 128-bit loads in flight for each thread."""
    elements = 16384 // element_size
    columns = min(next_power_of_2(width), elements // 8)
    return min(elements // columns, 256), columns


def has_wide_product(factor: Tensor) -> bool:
    """Whether a matmul of such half-precision factors can add to a float32 total."""
    if (planned := getattr(factor, "planned_capability", None)) is not None:  # A tensor of the memory planner's.
        return planned >= (8, 0) and _addmm_takes_wide_total(torch.device("meta"))
    if not factor.is_cuda or torch.version.hip or torch.cuda.get_device_capability(factor.device) < (8, 0):
        return False
    if factor.dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False):
        return False  # cuBLAS then refuses it.
    # FlopCounterMode cannot read such a call.
    return not _torch_private.has_dispatch_mode() and _addmm_takes_wide_total(factor.device)


@functools.cache
def _addmm_takes_wide_total(device: torch.device) -> bool:
    """Asked of torch itself, since the first releases with `out_dtype` want the total in the factors' dtype."""
    total, factor = (torch.empty(8, 8, dtype=dtype, device=device) for dtype in (torch.float32, torch.bfloat16))
    try:
        torch.addmm(total, factor, factor, out_dtype=total.dtype, out=total)
    except (RuntimeError, TypeError):
        return False
    return True


def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool = False) -> None:
    """`total += a @ b`, or `total = a @ b`, where `total` may be wider than the factors."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(not overwrite))
    elif has_wide_product(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(not overwrite), out=total)
    elif overwrite:
        total.copy_(a @ b)
    else:
        total += a @ b
