"""The Numba kernels. They are serial and release the GIL; each thread takes its own targets."""

import itertools
from typing import Any

import numpy as np
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels._numba import Array, njit
from safeops_kernels.gatv2._rows import (
    add_scaled,
    add_scaled_backward,
    at,
    exponentiate,
    fill,
    multiply,
    prefetch,
    score,
    score_backward,
)
from safeops_kernels.gatv2.problem import Gradients, Problem

THREAD_WORK = 2**21
"""The edges x channels that pay for waking a thread, while torch's own still spin."""
MAX_COPIES = 4
"""In the backward each thread adds to its own copy of the sources' gradient."""

# In a graph too large for the cache each source's row is a wait for memory, so it is asked for some edges ahead.
_CACHED_BYTES, _AHEAD, _LINE = 2**21, 6, 64


# fmt: off
@njit()
def _forward(
    low: int, high: int, src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, out: Array,
) -> None:
    # fmt: on
    snapshots, _, heads, size = src.shape
    slope, scale, zero, one = numbers
    width, step, masked = heads * size, int(out.shape[2] > 1), len(live) > 0
    fetched = min(src.strides[1], 16 * _LINE) if src.strides[0] > _CACHED_BYTES else 0
    row, peak, total = np.empty_like(att), np.empty(heads, att.dtype), np.empty(heads, att.dtype)
    for s in range(snapshots):
        live_row, attr_row = s if len(live) > 1 else 0, s if len(attr) > 1 else 0
        for i in range(low, high):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                peak[h], total[h] = -np.inf, zero
            for e in range(first, last):
                for offset in range(0, fetched, _LINE):
                    prefetch(at(src, (s, source[min(e + _AHEAD, len(source) - 1)])), offset)
                if masked and not live[live_row, e]:
                    continue
                if m >= 0 and len(weight):
                    fill(width, (at(row, (0,)), at(dst, (s, m))))
                    for f in range(len(weight)):
                        add_scaled(width, (at(row, (0,)), at(weight, (f,)), attr[attr_row, e, f]))
                j = source[e]
                for h in range(heads):
                    value = zero
                    if m >= 0:
                        rest = at(row, (h,)) if len(weight) else at(dst, (s, m, h))
                        value = score(size, (at(src, (s, j, h)), rest, at(att, (h,)), slope))
                    alpha[s, e, h], peak[h] = value, value if value > peak[h] else peak[h]
            for e in range(first, last):
                if masked and not live[live_row, e]:
                    fill(heads, (at(alpha, (s, e)), zero))
                else:
                    exponentiate(heads, (at(alpha, (s, e)), at(peak, (0,)), at(total, (0,))))
            for h in range(heads):
                total[h] = one / total[h]
            fill(out.shape[2] * size, (at(out, (s, i)), zero))
            for e in range(first, last):
                if masked and not live[live_row, e]:
                    continue
                j = source[e]
                multiply(heads, (at(alpha, (s, e)), at(total, (0,))))
                for h in range(heads):
                    if len(keep) == 0 or keep[s, e, h]:
                        add_scaled(size, (at(out, (s, i, h * step)), at(src, (s, j, h)), alpha[s, e, h] * scale))


# fmt: off
@njit()
def _backward(
    low: int, high: int, src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, grad: Array, alpha_grad: Array,
    src_grad: Array, dst_grad: Array, att_grad: Array, weight_grad: Array, attr_grad: Array,
) -> None:
    # fmt: on
    snapshots, sources, heads, size = src.shape
    slope, scale, zero, one = numbers
    width, step, masked = heads * size, int(grad.shape[2] > 1), len(live) > 0
    fetched = min(src.strides[1], 16 * _LINE) if src.strides[0] > _CACHED_BYTES else 0
    # For each edge of a node, the gradient of its weight; `mean` is its average under the node's weights.
    pull, mean = np.empty(alpha.shape[1:], att.dtype), np.empty(heads, att.dtype)
    row, row_grad, own_att = np.empty_like(att), np.empty_like(att), np.zeros_like(att)
    for s in range(snapshots):
        live_row, attr_row = s if len(live) > 1 else 0, s if len(attr) > 1 else 0
        fill(sources * width, (at(src_grad, (s,)), zero))
        for i in range(low, high):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                mean[h] = zero
            for e in range(first, last):
                for offset in range(0, fetched, _LINE):
                    later = source[min(e + _AHEAD, len(source) - 1)]
                    prefetch(at(src, (s, later)), offset)
                    prefetch(at(src_grad, (s, later)), offset)
                if masked and not live[live_row, e]:
                    continue
                j = source[e]
                for h in range(heads):
                    dot, own, share = zero, (s, j, h), alpha[s, e, h] * scale
                    if len(keep) == 0 or keep[s, e, h]:
                        out_grad = at(grad, (s, i, h * step))
                        dot = add_scaled_backward(size, (out_grad, at(src, own), share, at(src_grad, own)))
                    pull[e - first, h] = dot * scale + (alpha_grad[s, e, h] if len(alpha_grad) else zero)
                    mean[h] += alpha[s, e, h] * pull[e - first, h]
            if i % 256 == 0:  # A sum of two levels rounds far less than one long one.
                add_scaled(width, (at(att_grad, (0,)), at(own_att, (0,)), one))
                fill(width, (at(own_att, (0,)), zero))
            if m < 0:
                continue
            fill(width, (at(dst_grad, (s, m)), zero))
            for e in range(first, last):
                if masked and not live[live_row, e]:
                    continue
                if len(weight):
                    fill(width, (at(row, (0,)), at(dst, (s, m))))
                    fill(width, (at(row_grad, (0,)), zero))
                    for f in range(len(weight)):
                        add_scaled(width, (at(row, (0,)), at(weight, (f,)), attr[attr_row, e, f]))
                j = source[e]
                for h in range(heads):
                    own, score_grad = (s, j, h), alpha[s, e, h] * (pull[e - first, h] - mean[h])
                    rest = at(row, (h,)) if len(weight) else at(dst, (s, m, h))
                    rest_grad = at(row_grad, (h,)) if len(weight) else at(dst_grad, (s, m, h))
                    grads = at(src_grad, own), rest_grad, at(own_att, (h,))
                    score_backward(size, (at(src, own), rest, at(att, (h,)), slope, score_grad, *grads))
                if len(weight):
                    add_scaled(width, (at(dst_grad, (s, m)), at(row_grad, (0,)), one))
                for f in range(len(weight)):
                    feature = at(weight, (f,)), attr[attr_row, e, f], at(weight_grad, (f,))
                    dot = add_scaled_backward(width, (at(row_grad, (0,)), *feature))
                    if len(attr_grad):
                        attr_grad[attr_row, e, f] += dot
    add_scaled(width, (at(att_grad, (0,)), at(own_att, (0,)), one))


def _array(x: Tensor | None, rank: int, dtype: Any) -> Array:
    """An absent tensor becomes an empty one, so that one compiled kernel serves every option."""
    return np.empty((0,) * rank, dtype) if x is None else x.numpy()


def _arguments(src: Tensor, dst: Tensor, problem: Problem) -> tuple[Array, ...]:
    att, graph = problem.att.numpy(), problem.graph
    scale = problem.keep_scale / (len(att) if problem.mean else 1)
    return (
        *(x.numpy() for x in (src, dst, graph.into, graph.source)),
        _array(graph.slot, 1, np.int32),
        att,
        _array(problem.edge_weight, 3, att.dtype),
        _array(problem.edge_attr, 3, att.dtype),
        _array(problem.live, 2, bool),
        _array(problem.keep, 3, bool),
        np.array([problem.slope, scale, 0, 1], att.dtype),  # Python's own constants would be float64.
    )


def _shares(problem: Problem, snapshots: int, most: int) -> list[tuple[int, int]]:
    """For each thread a range of targets, with about equal work."""
    graph, features = problem.graph, 0 if problem.edge_weight is None else len(problem.edge_weight)
    work = snapshots * len(graph.source) * problem.att.numel() * (1 + features // 4)
    threads = min(most, _threads.count(), work // THREAD_WORK)
    if threads < 2:
        return [(0, graph.targets)]
    before = graph.into.numpy() + np.arange(graph.targets + 1)  # A node costs about as much as an edge.
    return list(itertools.pairwise(before.searchsorted(before[-1] * np.arange(threads + 1) // threads).tolist()))


def forward(src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, out: Tensor) -> None:
    arguments = *_arguments(src, dst, problem), alpha.numpy(), out.numpy()
    _threads.run(lambda share: _forward(*share, *arguments), _shares(problem, len(src), problem.graph.targets))


def backward(
    src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, into: Gradients
) -> None:
    dtype = alpha.numpy().dtype
    arguments = *_arguments(src, dst, problem), *(_array(x, 3, dtype) for x in (alpha, grad, alpha_grad))
    # A copy costs about as much as two edges for each source.
    shares = _shares(problem, len(src), min(MAX_COPIES, 1 + len(problem.graph.source) // max(2 * src.shape[1], 1)))
    copies = [
        into._replace(
            src=_launch.allocate(src, *src.shape),
            att=into.att.new_zeros(into.att.shape),
            edge_weight=None if into.edge_weight is None else into.edge_weight.new_zeros(into.edge_weight.shape),
        )
        for _ in shares[1:]
    ]
    outputs = [[_array(x, 3, dtype) for x in own] for own in (into, *copies)]
    jobs = [(*share, *arguments, *own) for share, own in zip(shares, outputs, strict=True)]
    _threads.run(lambda job: _backward(*job), jobs)
    for copy in copies:
        for total, part in zip(into, copy, strict=True):
            if total is not part and total is not None and part is not None:
                total.add_(part)
