"""The arguments that the kernels and the reference take.

S is snapshots, N targets, C = H * D channels and F edge features. All that belongs to edges is in the order of `ends`.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Score = Literal["gatv2", "gat", "dot"]
"""`reference.py` has the formulas."""


class Projected(NamedTuple):
    """[..., nodes, C] features in one dtype. Their leading axes count the snapshots."""

    src: Tensor
    dst: Tensor
    value: Tensor | None = None
    """What the sources send, if that is not `src`."""


class Unprojected(NamedTuple):
    """Nodes that are both sources and targets, with the weights and biases of two linear layers in their dtype."""

    x: Tensor
    """[S, N, features]"""
    src_weight: Tensor
    src_bias: Tensor
    dst_weight: Tensor
    dst_bias: Tensor


class Topology(NamedTuple):
    """An edge list, and the same edges sorted for its device's kernel.

    A CPU sorts them by target. A GPU sorts the flattened `ends`, with the targets numbered after the sources, and so
    has the edges by source and then by target.
    """

    ends: Tensor
    """[2, E] int32: the sources and the targets."""
    order: Tensor
    """int64: where each sorted entry came from."""
    starts: Tensor
    """int64: where each node's sorted entries start, and then their count."""
    nodes: Tensor
    """int32, for each sorted entry: on a CPU its source, and on a GPU the number by which it was sorted."""
    replaced: int
    """Self loops among this many first edges take no part. New ones follow them."""
    has_hubs: bool
    """False if no node has more than `sorting.HUB` edges in one direction, which spares a GPU some launches."""


class Problem(NamedTuple):
    """A leading axis of "S or 1" serves every snapshot if it is 1."""

    graph: Topology
    score: Score
    heads: int
    slope: float
    """Of the leaky ReLU. For "dot", the factor of the product."""
    mean: bool = False
    """Average the heads."""
    with_weights: bool = False
    att: Tensor | None = None
    """[1, H, D] for "gatv2". For "gat" [2, H, D]: the sources' and the targets'."""
    edge_weight: Tensor | None = None
    """[F, C]. This and `edge_attr` have the dtype of the nodes' features, and are not for "gat"."""
    edge_attr: Tensor | None = None
    """[S or 1, E, F]"""
    bias: Tensor | None = None
    """[S, E, H], for "gat"."""
    factor: Tensor | None = None
    """[S, E, H]: multiplies the weights after the softmax, as dropout does."""
    live: Tensor | None = None
    """[S or 1, E] bool: the edges that take part."""

    def part(self, snapshots: slice) -> "Problem":
        by_edge = self.edge_attr, self.bias, self.factor, self.live
        attr, bias, factor, live = (x if x is None or len(x) == 1 else x[snapshots] for x in by_edge)
        return self._replace(edge_attr=attr, bias=bias, factor=factor, live=live)

    def with_edges_in(self, dtype: torch.dtype) -> "Problem":
        if self.edge_weight is None or self.edge_attr is None:
            return self
        return self._replace(edge_weight=self.edge_weight.to(dtype), edge_attr=self.edge_attr.to(dtype))


class Saved(NamedTuple):
    """What a forward kernel leaves for its backward, in float32 or wider."""

    by_edge: Tensor
    """[S, E, H]: on a CPU the weights, in sorted order, and on a GPU the scores."""
    by_target: Tensor
    """On a GPU [S, N, H, 2]: the softmax's largest score and its divisor. A CPU has none."""

    def part(self, snapshots: slice) -> "Saved":
        return Saved(self.by_edge[snapshots], self.by_target[snapshots])
