"""Graph attention on a GPU: three launches for a forward and backward, and three more on a graph with hubs."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._launch import ceil_div
from safeops_kernels.graph_attention import _runs, _triton, sorting
from safeops_kernels.graph_attention.problem import Problem, Projected, Saved

EDGE_TILE = 2**26
"""Elements in the largest tensor of projected edge features."""
JOINED = 64
"""Runs that `_graph_join` reads at once."""

# Left to itself, ptxas spills a few bytes to fit one more block on a multiprocessor.
_REGISTERS = {} if torch.version.hip else {"maxnreg": 255}


@functools.cache
def _tile(heads: int, size: int) -> dict[str, int]:
    """Eight values a thread, and a whole head in each row.

    With fewer rows than threads, Triton loads a row's indices in each thread that needs them, not through shared
    memory. The more of a node's heads share a tile, the fewer nodes wait for the one with the most edges; but each
    tile leaves a row for each of its heads to the gradient of `att`.
    """
    columns = max(_launch.next_power_of_2(size), 4)
    rows = min(max(8 * _launch.THREADS // columns, 1), 64)
    return {"H": heads, "D": size, "GROUP": min(heads & -heads, max(rows // 8, 1)), "ROWS": rows, "COLUMNS": columns}


class _Window(NamedTuple):
    """The edge features that one launch can reach."""

    attr: Tensor
    projected: Tensor
    ids: Tensor | None = None
    """Their edges, unless they are all the edges in order."""
    bounds: tuple[int | None, ...] = (None, None, None)
    """`first`, `stop` and `low`, among the sorted edges."""


class _Pass:
    """A walk over every target's edges, or over every source's."""

    def __init__(self, name: str, features: Projected, problem: Problem, saved: Saved) -> None:
        (src, dst, _), graph, heads = features, problem.graph, problem.heads
        self.name, self.problem, self.device, self.run = name, problem, src.device, sorting.HUB // 2
        self.snapshots, self.edges, _ = saved.by_edge.shape
        self.tile, self.width = _tile(heads, src.shape[-1] // heads), src.shape[-1]
        runs = ceil_div(self.edges, self.run) if graph.has_hubs else 0
        items = self.snapshots * (runs + (src if name == "sources" else dst).shape[-2])
        self.blocks = ceil_div(items * self.tile["GROUP"], self.tile["ROWS"])
        self.carries: list[Tensor | None] = [None, None]
        if runs:
            self.carries = [
                _launch.allocate(saved.by_edge, self.snapshots, runs, 2 * numbers) for numbers in (self.width, heads)
            ]
        self.layout = graph.starts, graph.nodes, self.snapshots, src.shape[-2], dst.shape[-2], self.edges
        scoring = problem.att, problem.bias, problem.factor, problem.slope
        self.inputs = graph.order, graph.ends, *features, *scoring, saved.by_edge

    def windows(self) -> Iterator[_Window | None]:
        """One for each launch. Without edge features there is one launch, and no window."""
        attr, weight, edges = self.problem.edge_attr, self.problem.edge_weight, self.edges
        if attr is None or weight is None:
            yield None
            return
        length, order = max(EDGE_TILE // (self.snapshots * max(weight.shape)), 1), self.problem.graph.order
        if edges <= length:
            yield _Window(attr, attr @ weight)
            return
        order = order[:edges] if self.name == "sources" else order[edges:] - edges
        for first in range(0, edges, length):
            # Nodes with no edges may begin at the very end.
            stop, low = first + length if first + length < edges else edges + 1, max(first - self.run, 0)
            ids = order[low : stop + 2 * self.run]
            window_attr = attr.index_select(1, ids)
            yield _Window(window_attr, window_attr @ weight, ids, (first, stop, low))

    def walk(self, kernel: Any, outputs: tuple[Any, Any], window: _Window | None, *args: Any, **flags: bool) -> None:
        features: tuple[Any, ...] = None, None, None, None, 0
        if window is not None:
            features = window.projected, *window.bounds, window.attr.shape[1] * (len(window.attr) > 1)
        programs = self.blocks * self.problem.heads // self.tile["GROUP"]
        arguments = *outputs, *self.carries, *self.layout, *self.inputs, *features, *args
        constants: dict[str, Any] = {"SCORE": self.problem.score, **self.tile, "RUN": self.run, **flags, **_REGISTERS}
        _launch.launch(kernel, programs, self.device, *arguments, **constants)

    def join(self, outputs: tuple[Any, Any]) -> None:
        if self.carries[0] is None:
            return
        heads, size, columns = self.tile["H"], self.tile["D"], min(self.tile["COLUMNS"], 32)
        programs = self.snapshots * ceil_div(self.edges, 2 * self.run) * heads * ceil_div(size, columns)
        arguments, tile = (*outputs, *self.carries, *self.layout), {"ROWS": JOINED, "COLUMNS": columns}
        constants: dict[str, Any] = {"PASS": self.name, "H": heads, "D": size, **tile, "RUN": self.run, **_REGISTERS}
        _launch.launch(_runs._graph_join, programs, self.device, *arguments, **constants)

    def run_all(self, kernel: Any, outputs: tuple[Any, Any], *args: Any, **flags: bool) -> None:
        for window in self.windows():
            self.walk(kernel, outputs, window, *args, **flags)
            del window  # Before the next one is made.
        self.join(outputs)


def forward(features: Projected, problem: Problem, out: Tensor, saved: Saved) -> None:
    by_head = _launch.allocate(out, *features.dst.shape) if problem.mean and problem.heads > 1 else out
    live = problem.live
    mask = (None, None) if live is None else (_launch.bits(live), live.shape[1] * (len(live) > 1))
    walk = _Pass("forward", features, problem, saved)
    walk.run_all(_triton._graph_forward, (by_head, saved.by_target), problem.graph.replaced, *mask)
    if by_head is not out:
        torch.mean(by_head.unflatten(-1, (problem.heads, out.shape[-1])), -2, out=out)


def weights(saved: Saved, problem: Problem) -> Tensor:
    peak, divisor = saved.by_target.index_select(1, problem.graph.ends[1]).unbind(-1)
    return (saved.by_edge - peak).exp_().div_(divisor)


def _add_feature_grads(
    attr: Tensor, ids: Tensor | None, grad: Tensor, problem: Any, needed: set[str], grads: dict[str, Tensor]
) -> None:
    """From the gradient of a window's projected features."""
    grad = grad if len(grad) == len(attr) else grad.sum(0, keepdim=True)
    if is_first := "edge_weight" not in grads:
        grads["edge_weight"] = _launch.allocate(grad, *problem.edge_weight.shape, dtype=torch.float32)
    _launch.add_product(grads["edge_weight"], attr.flatten(0, 1).T, grad.flatten(0, 1), overwrite=is_first)
    if "edge_attr" in needed and ids is None:
        grads["edge_attr"] = grad @ problem.edge_weight.T
    elif "edge_attr" in needed and ids is not None:  # No id comes twice in a window, so the sums have a fixed order.
        total = torch.zeros_like(problem.edge_attr) if is_first else grads["edge_attr"]
        grads["edge_attr"] = total.index_add_(1, ids, grad @ problem.edge_weight.T)


def backward(
    features: Projected,
    problem: Problem,
    saved: Saved,
    upstream: tuple[Tensor, Tensor | None],
    into: Projected,
    needed: set[str],
) -> dict[str, Tensor]:
    """Fills `into` from the gradients of the output and the weights, and returns the other gradients by name."""
    scores, att = saved.by_edge, problem.att
    means, common = _launch.allocate(scores, *saved.by_target.shape[:3]), (saved.by_target, *upstream)
    _Pass("targets", features, problem, saved).run_all(
        _triton._graph_targets, (into.dst, means), *common, MEAN=problem.mean
    )

    grads = {name: _launch.allocate(scores, *scores.shape) for name in needed & {"bias", "factor"}}
    walk, outputs = _Pass("sources", features, problem, saved), (into.src, into.value)
    parts = None if att is None else _launch.allocate(scores, att.shape[0], walk.blocks, *att.shape[1:])
    for window in walk.windows():
        edges, edge_grad = None if window is None else window.attr.shape[1], None
        if window is not None:
            edge_grad = _launch.allocate(into.src, walk.snapshots, window.attr.shape[1], walk.width)
            edge_grad = edge_grad if window.ids is None else edge_grad.zero_()  # Windows overlap.
        rest = means, parts, grads.get("bias"), grads.get("factor"), edge_grad, edges
        walk.walk(_triton._graph_sources, outputs, window, *common, *rest, MEAN=problem.mean)
        if parts is not None:
            grads["att"] = parts.sum(1) + grads["att"] if "att" in grads else parts.sum(1)
        if window is not None and edge_grad is not None:
            _add_feature_grads(window.attr, window.ids, edge_grad, problem, needed, grads)
        del window, edge_grad, rest
    walk.join(outputs)
    return grads
