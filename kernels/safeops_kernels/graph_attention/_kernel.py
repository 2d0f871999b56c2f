"""Triton or Numba."""

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.graph_attention.problem import Problem, Saved


def uses_triton(device: torch.device) -> bool:
    return device.type != "cpu"


@functools.cache
def _module(on_gpu: bool) -> Any:
    return importlib.import_module(f"safeops_kernels.graph_attention.{'_gpu' if on_gpu else '_cpu'}")


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def choose(x: Tensor) -> tuple[Any, torch.dtype, torch.dtype]:
    """The module with `forward`, `weights` and `backward`, the dtype in which it takes `x`, and that of its sums."""
    on_gpu, wide = uses_triton(x.device), _widened(x.dtype)
    return _module(on_gpu), x.dtype if on_gpu else wide, wide  # Numba has no half precision.


def results(targets: Tensor, width: int, problem: Problem) -> tuple[Tensor, Saved]:
    """Room for the output and for what is saved, given [..., N, any] features of the targets and C."""
    *leading, nodes, _ = targets.shape
    snapshots, heads, wide = math.prod(leading), problem.heads, _widened(targets.dtype)
    return _launch.allocate(targets, *leading, nodes, width // heads if problem.mean else width), Saved(
        _launch.allocate(targets, snapshots, problem.graph.ends.shape[1], heads, dtype=wide),
        _launch.allocate(targets, snapshots, nodes if uses_triton(targets.device) else 0, heads, 2, dtype=wide),
    )
