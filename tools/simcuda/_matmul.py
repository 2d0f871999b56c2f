"""Matrix products with `out_dtype=`, which only CUDA has: half-precision factors and a float32 result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tools.simcuda import _counts
from tools.simcuda._machine import settings
from tools.simcuda._operators import HALF, on_host, register


def _check(tensors: list[Tensor], out_dtype: torch.dtype, out: Tensor | None) -> None:
    *added, left, right = tensors
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, but got {left.dtype} and {right.dtype}")
    if out_dtype != left.dtype and not (out_dtype == torch.float32 and left.dtype in HALF):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if added and added[0].dtype not in (out_dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    if (left.dtype, out_dtype) == (torch.bfloat16, torch.float32) and settings.capability < (8, 0):
        raise RuntimeError("bfloat16 inputs with a float32 output need compute capability 8.0 or higher")


def _product(function: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **factors: float) -> Tensor:
    *tensors, out_dtype = args
    _check(tensors, out_dtype, out)
    _counts.count(f"op {function.__name__}")
    wide = torch.promote_types(out_dtype, torch.float32)
    result = function(*(on_host(tensor).to(wide) for tensor in tensors), **factors)
    if out is None:
        out = tensors[-1].new_empty(result.shape, dtype=out_dtype)
    elif out.shape != result.shape:
        out.resize_(result.shape)
    on_host(out).copy_(result)
    return out


def install() -> None:
    for function in (torch.mm, torch.addmm, torch.bmm, torch.baddbmm):
        for overload in ("dtype", "dtype_out"):
            register(f"{function.__name__}.{overload}", functools.partial(_product, function))
