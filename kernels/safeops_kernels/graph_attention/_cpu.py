"""Graph attention on a CPU. Each thread takes its own targets."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels._numba import Array
from safeops_kernels.graph_attention import _loops
from safeops_kernels.graph_attention.problem import Problem, Projected, Saved

THREAD_WORK = 2**21
"""The edges x channels that pay for waking a thread, while torch's own still spin."""
MAX_COPIES = 4
"""In the backward each thread adds to its own copy of the sources' gradient."""


def _array(x: Tensor | None, dtype: torch.dtype, rank: int = 3) -> Array:
    return (torch.empty((0,) * rank, dtype=dtype, device="cpu") if x is None else x.detach().to(dtype)).numpy()


def _by_head(features: Any, snapshots: int, size: int) -> list[Array]:
    """[S, nodes, H or 1, D]. The sources stand in for absent values."""
    parts = (features[0] if x is None else x for x in features)
    return [x.detach().numpy().reshape(snapshots, x.shape[-2], x.shape[-1] // size, size) for x in parts]


def _att(features: Projected, problem: Problem) -> Tensor:
    if problem.att is not None:
        return problem.att
    return features.src.new_zeros(1, problem.heads, features.src.shape[-1] // problem.heads)


def _arguments(features: Projected, problem: Problem, saved: Saved, slot: Tensor | None) -> tuple[Any, ...]:
    graph, dtype = problem.graph, features.src.dtype
    att = _array(_att(features, problem), dtype)
    return (
        *(_loops.SCORES.index(problem.score), graph.replaced),
        *_by_head(features, len(saved.by_edge), att.shape[2]),
        *(graph.starts.numpy(), graph.nodes.numpy(), graph.order.numpy(), _array(slot, torch.int32, 1), att),
        _array(problem.edge_weight, dtype, 2),
        *(_array(x, dtype) for x in (problem.edge_attr, problem.bias, problem.factor)),
        _array(problem.live, torch.bool, 2),
        # Python's own constants would be float64.
        np.array([problem.slope, 1 / problem.heads if problem.mean else 1, 0, 1], att.dtype),
        saved.by_edge.detach().numpy(),
    )


def _shares(problem: Problem, saved: Saved, width: int, most: int) -> list[tuple[int, int]]:
    """For each thread a range of targets, with about equal work."""
    starts, features = problem.graph.starts.numpy(), 0 if problem.edge_weight is None else len(problem.edge_weight)
    work = len(saved.by_edge) * int(starts[-1]) * width * (1 + features // 4)
    threads = min(most, _threads.count(), work // THREAD_WORK)
    if threads < 2:
        return [(0, len(starts) - 1)]
    before = starts + np.arange(len(starts))  # A node costs about as much as an edge.
    return list(itertools.pairwise(before.searchsorted(before[-1] * np.arange(threads + 1) // threads).tolist()))


def forward(features: Projected, problem: Problem, out: Tensor, saved: Saved, slot: Tensor | None = None) -> None:
    width = features.src.shape[-1]
    arguments = (
        *_arguments(features, problem, saved, slot),
        *_by_head([out], len(saved.by_edge), width // problem.heads),
    )
    _threads.run(lambda share: _loops.forward(*share, *arguments), _shares(problem, saved, width, out.shape[-2]))


def weights(saved: Saved, problem: Problem) -> Tensor:
    return torch.empty_like(saved.by_edge).index_copy_(1, problem.graph.order, saved.by_edge)


def backward(
    features: Projected,
    problem: Problem,
    saved: Saved,
    upstream: tuple[Tensor, Tensor | None],
    into: Projected,
    needed: set[str],
    slot: Tensor | None = None,
) -> dict[str, Tensor]:
    """Fills `into` from the gradients of the output and the weights, and returns the other gradients by name."""
    src, (snapshots, edges, heads) = features.src, saved.by_edge.shape
    dtype, size, by_edge = src.dtype, src.shape[-1] // heads, ("edge_attr", "bias", "factor")
    grads = {name: src.new_zeros(getattr(problem, name).shape) for name in by_edge if name in needed}
    arguments = *_arguments(features, problem, saved, slot), *_by_head(upstream[:1], snapshots, size)

    def outputs(targets: Projected) -> dict[str, Any]:
        """What a thread cannot share."""
        weight = None if problem.edge_weight is None else src.new_zeros(problem.edge_weight.shape)
        att = src.new_zeros(_att(features, problem).shape)
        return {"src": targets.src, "value": targets.value, "att": att, "edge_weight": weight}

    def work(job: tuple[tuple[int, int], dict[str, Any]]) -> None:
        share, written = job
        _loops.backward(
            *(*share, *arguments, _array(upstream[1], dtype)),
            *_by_head((written["src"], into.dst, written["value"]), snapshots, size),
            *(written["att"].numpy(), _array(written["edge_weight"], dtype, 2)),
            *(_array(grads.get(name), dtype) for name in by_edge),
        )

    # A copy costs about as much as two edges for each source.
    shares = _shares(problem, saved, src.shape[-1], min(MAX_COPIES, 1 + edges // max(2 * src.shape[-2], 1)))
    totals, copies = outputs(into), []
    for _ in shares[1:]:
        value = None if into.value is None else _launch.allocate(src, *src.shape)
        copies.append(outputs(Projected(_launch.allocate(src, *src.shape), into.dst, value)))
    _threads.run(work, list(zip(shares, (totals, *copies), strict=True)))
    for copy, name in itertools.product(copies, totals):
        if totals[name] is not None:
            totals[name].add_(copy[name])
    return grads | {name: totals[name] for name in ("att", "edge_weight") if totals[name] is not None}
