"""Sums of edge values by target, as a torch operator for a GPU.

There `index_add` adds in no fixed order, and `index_put` adds all of a node's edges in one thread.
"""

from typing import Any

import torch
from torch import Tensor

from safeops_kernels.gatv2 import _runs


@torch.library.custom_op("safeops::node_sums", mutates_args=())
def node_sums(values: Tensor, target: Tensor, nodes: int) -> Tensor:
    """[S, E, C] to float32 [S, N, C]. `target` is sorted."""
    sums = values.new_zeros(len(values), nodes, values.shape[2], dtype=torch.float32)
    return _runs.reduce(values.contiguous(), target, sums)


@node_sums.register_fake
def _fake(values: Tensor, target: Tensor, nodes: int) -> Tensor:
    return values.new_empty(values.shape[0], nodes, values.shape[2], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad.to(ctx.dtype).index_select(1, ctx.saved_tensors[0]), None, None


node_sums.register_autograd(_backward, setup_context=_save)
