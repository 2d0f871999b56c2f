"""The arguments that both GATv2 kernels take.

S is snapshots, N targets and F edge features. Edges are sorted by target.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Projected(NamedTuple):
    """The sources' and the targets' own features, in one dtype."""

    src: Tensor
    """[S, sources, H, D]"""
    dst: Tensor
    """[S, N, H, D]"""


class Unprojected(NamedTuple):
    """Nodes that are both sources and targets, with [H * D, C] weights and [H * D] biases in their dtype."""

    x: Tensor
    """[S, N, C]"""
    src_weight: Tensor
    src_bias: Tensor
    dst_weight: Tensor
    dst_bias: Tensor


class Topology(NamedTuple):
    """Dense int32 tensors. The optional ones save work on a graph that is used again."""

    into: Tensor
    """[N + 1]: where each target's edges start."""
    source: Tensor
    """[E]"""
    target: Tensor
    """[E]"""
    outgoing: Tensor | None = None
    """[E]: the edges, sorted by source. The GPU's backward needs them, and sorts if they are absent."""
    sorted_source: Tensor | None = None
    """[E]: the source of each edge of `outgoing`."""
    scored: Tensor | None = None
    """[M]: the targets with several edges. A single edge has weight 1 whatever its score."""
    slot: Tensor | None = None
    """[N]: each target's place in `scored`, or -1."""

    @property
    def targets(self) -> int:
        return self.into.shape[0] - 1


class Problem(NamedTuple):
    """Dense tensors. A leading axis of 1 serves every snapshot."""

    graph: Topology
    att: Tensor
    """[H, D], in float32 or wider."""
    edge_weight: Tensor | None
    """[F, H, D]. This and `edge_attr` have the dtype of the nodes' features."""
    edge_attr: Tensor | None
    """[S or 1, E, F]"""
    live: Tensor | None
    """[S or 1, E] bool: the edges that take part."""
    keep: Tensor | None
    """[S, E, H] bool: the weights that dropout keeps."""
    keep_scale: float
    slope: float
    mean: bool

    def part(self, snapshots: slice) -> "Problem":
        attr, live, keep = (
            x if x is None or len(x) == 1 else x[snapshots] for x in (self.edge_attr, self.live, self.keep)
        )
        return self._replace(edge_attr=attr, live=live, keep=keep)

    def with_edges_in(self, dtype: torch.dtype) -> "Problem":
        if self.edge_weight is None or self.edge_attr is None:
            return self
        return self._replace(edge_weight=self.edge_weight.to(dtype), edge_attr=self.edge_attr.to(dtype))


class Gradients(NamedTuple):
    """Where a backward kernel writes. It overwrites `src` and `dst`, and adds to the others."""

    src: Tensor
    dst: Tensor
    att: Tensor
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    """[S or 1, E, F], as the features are."""
