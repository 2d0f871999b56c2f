"""GATv2 on a GPU. Triton does what has edges x channels; torch does the matmuls, and what has only edges x heads."""

import functools
from collections.abc import Iterator
from typing import Any

import triton
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.gatv2 import _runs, _triton, sorting
from safeops_kernels.gatv2.problem import Gradients, Problem

EDGE_TILE = 2**26
"""Elements in the largest tensor of edges x channels: 4,096 programs' worth of runs."""


class _Pass:
    """The steps of a forward or backward pass over one tile of snapshots."""

    def __init__(self, src: Tensor, dst: Tensor, problem: Problem) -> None:
        self.src, self.dst, self.problem, self.graph = src, dst, problem, problem.graph
        self.snapshots, self.sources, self.heads, self.size = src.shape
        self.nodes, self.edges = self.graph.targets, len(self.graph.source)
        self.weight = None if problem.edge_weight is None else problem.edge_weight.flatten(1)
        slot, target = self.graph.slot, self.graph.target
        self.slots = target if slot is None else slot.index_select(0, target)

    def tiles(self, projected: bool) -> Iterator[range]:
        """Ranges of edges. Projected features take a row for each edge; without them only each run takes one."""
        width = self.heads * self.size
        if projected and self.weight is not None:
            return _runs.split(self.edges, EDGE_TILE // (self.snapshots * max(width, len(self.weight))))
        return _runs.split(self.edges, EDGE_TILE * _runs.RUN // (self.snapshots * width))

    def project(self, edges: range, order: Tensor | None = None) -> Tensor | None:
        """[S or 1, edges, H * D]"""
        attr, own = self.problem.edge_attr, slice(edges.start, edges.stop)
        if attr is None or self.weight is None:
            return None
        return (attr[:, own] if order is None else attr.index_select(1, order[own])) @ self.weight

    def optional(self, x: Tensor | None) -> tuple[Tensor, int]:
        """A pointer for a [S or 1, edges, ...] tensor that may be absent, and the edges between its snapshots."""
        return (self.problem.att, 0) if x is None else (x, x.shape[1] * (len(x) > 1))

    def for_each_edge(self, kernel: Any, out: Tensor, edges: range, *args: object, **constants: object) -> None:
        programs = triton.cdiv(self.snapshots * len(edges), _runs.tile(self.size)[0])
        sizes = self.snapshots, self.heads, edges.start, edges.stop
        _runs.launch(kernel, programs, self.size, out, *sizes, *args, **constants)

    def score_inputs(self, projected: Tensor | None) -> tuple[object, ...]:
        tensors = self.src, self.dst, self.problem.att, self.graph.source, self.slots
        sizes = self.sources, self.dst.shape[1], self.edges
        return *tensors, *sizes, float(self.problem.slope), *self.optional(projected)

    def over_neighbours(self, values: Tensor, maximum: bool = False) -> Tensor:
        """For each edge of [S, E, H] `values`, their sum or maximum over all the edges into its target."""
        by_node = _launch.allocate(values, self.snapshots, self.nodes, self.heads)
        return _runs.reduce(values, self.graph.target, by_node, maximum).index_select(1, self.graph.target)

    def shares(self, alpha: Tensor) -> Tensor:
        """What each source's row is multiplied by on its way to the output."""
        problem = self.problem
        shares = alpha * (problem.keep_scale / (self.heads if problem.mean else 1))
        return shares if problem.keep is None else shares.mul_(problem.keep)

    def score(self, edges: range, scores: Tensor) -> None:
        live = None if self.problem.live is None else _launch.bits(self.problem.live)
        arguments = *self.optional(live), *self.score_inputs(self.project(edges))
        flags = {"FEATURES": self.weight is not None, "MASKED": live is not None}
        self.for_each_edge(_triton._gatv2_score, scores, edges, *arguments, **flags)

    def send(self, edges: range, shares: Tensor, out: Tensor) -> None:
        arguments = shares, self.src, self.graph.source, self.sources, self.edges
        _runs.walk(_triton._gatv2_send, out, self.graph.target, edges, *arguments, GROUP=self.heads // out.shape[2])

    def pull(self, edges: range, shares: Tensor, grad: Tensor, pulls: Tensor) -> None:
        tensors = shares, grad, grad.shape[2], self.src, self.graph.source, self.graph.target
        self.for_each_edge(_triton._gatv2_pull, pulls, edges, *tensors, self.sources, self.nodes, self.edges)

    def target_grad(self, edges: range, score_grad: Tensor, into: Gradients) -> None:
        att_grad = _launch.allocate(score_grad, _runs.blocks(self.snapshots, edges, self.size), self.heads, self.size)
        projected = grad = self.project(edges)  # Its gradient overwrites it, if it has the room.
        if projected is not None and len(projected) < self.snapshots:
            grad = _launch.allocate(projected, self.snapshots, *projected.shape[1:])
        arguments = score_grad, att_grad, self.optional(grad)[0], *self.score_inputs(projected)
        _runs.walk(_triton._gatv2_target_grad, into.dst, self.slots, edges, *arguments, FEATURES=grad is not None)
        into.att.add_(att_grad.sum(0))
        if grad is not None:
            self.feature_grads(edges, grad if grad is projected else grad.sum(0, keepdim=True), into)

    def feature_grads(self, edges: range, grad: Tensor, into: Gradients) -> None:
        attr, own = self.problem.edge_attr, slice(edges.start, edges.stop)
        if attr is None or self.weight is None or into.edge_weight is None:
            return
        _launch.add_product(into.edge_weight.flatten(1), attr[:, own].flatten(0, 1).T, grad.flatten(0, 1))
        if into.edge_attr is not None and len(grad) == 1:
            _launch.add_product(into.edge_attr[0, own], grad[0], self.weight.T)
        elif into.edge_attr is not None:
            into.edge_attr[:, own].baddbmm_(grad, self.weight.T.expand(len(grad), -1, -1))

    @functools.cached_property
    def by_source(self) -> tuple[Any, Any]:
        """`sorted_source` and `outgoing`, as in `Topology`."""
        graph = sorting.with_outgoing(self.graph) if self.graph.outgoing is None else self.graph
        return graph.sorted_source, graph.outgoing

    def source_grad(self, edges: range, score_grad: Tensor, shares: Tensor, grad: Tensor, out: Tensor) -> None:
        graph, (sorted_source, outgoing) = self.graph, self.by_source
        _runs.walk(
            _triton._gatv2_source_grad,
            *(out, sorted_source, edges),
            *(outgoing, score_grad, shares, grad, grad.shape[2], graph.target, self.nodes),
            *(self.src, self.dst, self.problem.att, self.slots, self.dst.shape[1], self.edges),
            *(float(self.problem.slope), *self.optional(self.project(edges, outgoing))),
            FEATURES=self.weight is not None,
        )


def forward(src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, out: Tensor) -> None:
    own = _Pass(src, dst, problem)
    for edges in own.tiles(projected=True):
        own.score(edges, alpha)
    alpha.sub_(own.over_neighbours(alpha, maximum=True)).exp_()
    alpha.div_(own.over_neighbours(alpha).clamp_(min=1))  # Below 1 only where every edge is masked.
    shares = own.shares(alpha)
    out.zero_()
    for edges in own.tiles(projected=False):
        own.send(edges, shares, out)


def backward(
    src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, into: Gradients
) -> None:
    own = _Pass(src, dst, problem)
    shares, score_grad = own.shares(alpha), _launch.allocate(alpha, *alpha.shape)
    for edges in own.tiles(projected=False):
        own.pull(edges, shares, grad, score_grad)
    if alpha_grad is not None:
        score_grad.addcmul_(alpha, alpha_grad if problem.live is None else alpha_grad.where(problem.live[..., None], 0))
    score_grad.addcmul_(alpha, own.over_neighbours(score_grad), value=-1)
    into.src.zero_()
    into.dst.zero_()
    for edges in own.tiles(projected=True):
        own.target_grad(edges, score_grad, into)
        own.source_grad(edges, score_grad, shares, grad, into.src)
