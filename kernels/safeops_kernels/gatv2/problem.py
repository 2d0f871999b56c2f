"""The arguments that both GATv2 kernels take. S is snapshots, F edge features; edges are sorted by target."""

from typing import NamedTuple

from torch import Tensor


class Topology(NamedTuple):
    """Dense int32 tensors."""

    into: Tensor
    """[N + 1]: where each node's incoming edges start."""
    source: Tensor
    """[E]"""
    target: Tensor
    """[E]"""
    outgoing: Tensor
    """[E]: the edges, sorted by source."""
    sorted_source: Tensor
    """[E]: the source of each edge of `outgoing`."""
    scored: Tensor
    """[M]: the nodes with several incoming edges. A single edge has weight 1 whatever its score."""
    slot: Tensor
    """[N]: each node's place in `scored`, or -1."""


class Problem(NamedTuple):
    """Dense tensors. A leading axis of 1 serves every snapshot."""

    graph: Topology
    att: Tensor
    """[H, D]"""
    edge_weight: Tensor | None
    """[F, H, D]"""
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


class Gradients(NamedTuple):
    """Where a backward kernel writes. It overwrites `src` and `dst`, and adds to the others."""

    src: Tensor
    dst: Tensor
    att: Tensor
    edge_weight: Tensor | None
    edge_attr: Tensor | None
    """[S or 1, E, F], as the features are."""
