"""Triton or Numba."""

import importlib
from typing import Any

import torch
from torch import Tensor


def uses_triton(device: torch.device) -> bool:
    return device.type != "cpu"


def choose(x: Tensor) -> tuple[Any, torch.dtype, torch.dtype]:
    """The module with `forward` and `backward`, the dtype in which it takes features like `x`, and that of its sums."""
    wide = torch.promote_types(x.dtype, torch.float32)
    name, dtype = ("_gpu", x.dtype) if uses_triton(x.device) else ("_cpu", wide)  # Numba has no half precision.
    return importlib.import_module(f"safeops_kernels.gatv2.{name}"), dtype, wide
