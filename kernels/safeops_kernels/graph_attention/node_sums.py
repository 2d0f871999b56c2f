"""Sums of edge values by target, as a torch operator for a GPU.

There `index_add` adds in no fixed order, and `index_put` adds all of a node's edges in one thread.
"""

import math
from typing import Any

import torch
from torch import Tensor

from safeops_kernels._operator import operator


@operator("safeops::node_sums")
def node_sums(values: Tensor, target: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """[E, C] to float32 [N, C]. `order` sorts the edges by `target`, and [N + 1] `starts` has each node's first."""
    edges = len(order)
    if values.numel() == 0:
        return values.new_zeros(len(starts) - 1, values.shape[1], dtype=torch.float32)
    # Pieces, and then each node's pieces: neither level has a thread that adds more than the root of E.
    cuts = torch.cat((starts, torch.arange(0, edges, math.isqrt(edges), device=starts.device))).sort().values
    pieces = torch.segment_reduce(values.index_select(0, order).float(), "sum", offsets=cuts, unsafe=True)
    return torch.segment_reduce(pieces, "sum", offsets=torch.searchsorted(cuts, starts), unsafe=True)


@node_sums.register_fake
def _fake(values: Tensor, target: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    return values.new_empty(starts.shape[0] - 1, values.shape[1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return grad.to(ctx.dtype).index_select(0, ctx.saved_tensors[0]), None, None, None


node_sums.register_autograd(_backward, setup_context=_save)
