"""The Numba kernels. They are serial and release the GIL; each thread takes its own targets."""

import itertools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels._numba import Array, njit
from safeops_kernels.gatv2.problem import Gradients, Problem

_SUMS = ("reassoc", "nsz")  # Reassociation lets sums vectorise.

THREAD_WORK = 2**21
"""The edges x channels that pay for waking a thread, while torch's own still spin."""
MAX_COPIES = 4
"""In the backward each thread adds to its own copy of the sources' gradient."""
_CACHED_BYTES, _LINE, _AHEAD = 2**21, 64, 6


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32, pointer = ir.IntType(32), cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, (builder.inttoptr(args[0], pointer), int32(0), int32(3), int32(1)))

    return numba.void(numba.intp), generate


@njit(inline="always")
def _fetch_ahead(rows: Array, s: int, source: Array, e: int) -> None:
    """Ask for a later edge's row. In a large graph each one would otherwise be a wait for memory."""
    if rows.strides[0] > _CACHED_BYTES and e + _AHEAD < len(source):
        start = np.intp(rows.ctypes.data) + s * rows.strides[0] + source[e + _AHEAD] * rows.strides[1]
        for offset in range(0, min(rows.strides[1], 16 * _LINE), _LINE):
            _prefetch(start + offset)


@njit(*_SUMS, inline="always")
def _target_term(row: Array, dst: Array, s: int, m: int, weight: Array, attr: Array, e: int) -> None:
    """The part of an edge's score input that does not come from its source."""
    for h in range(row.shape[0]):
        for d in range(row.shape[1]):
            row[h, d] = dst[s, m, h, d]
    for f in range(weight.shape[0]):
        value = attr[s % len(attr), e, f]
        for h in range(row.shape[0]):
            for d in range(row.shape[1]):
                row[h, d] += value * weight[f, h, d]


# fmt: off
@njit(*_SUMS)
def _forward(
    low: int, high: int, src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, out: Array,
) -> None:
    # fmt: on
    snapshots, _, heads, size = src.shape
    slope, scale, zero, one = numbers
    step = int(out.shape[2] > 1)
    row, peak, total = np.empty_like(att), np.empty(heads, att.dtype), np.empty(heads, att.dtype)
    for s in range(snapshots):
        masked, t = len(live) > 0, s if len(live) > 1 else 0
        for i in range(low, high):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                peak[h], total[h] = -np.inf, zero
            has_row = False
            for e in range(first, last):
                _fetch_ahead(src, s, source, e)
                if masked and not live[t, e]:
                    continue
                if m >= 0 and not has_row:
                    _target_term(row, dst, s, m, weight, attr, e)
                    has_row = len(weight) == 0
                j = np.uint32(source[e])
                for h in range(heads):
                    score = zero
                    if m >= 0:
                        for d in range(size):
                            z = src[s, j, h, d] + row[h, d]
                            score += att[h, d] * (z if z > zero else slope * z)
                    alpha[s, e, h], peak[h] = score, max(peak[h], score)
            for e in range(first, last):
                dead = masked and not live[t, e]
                for h in range(heads):
                    alpha[s, e, h] = zero if dead else np.exp(alpha[s, e, h] - peak[h])
                    total[h] += alpha[s, e, h]
            for h in range(heads):
                total[h] = one / total[h]
            for h in range(out.shape[2]):
                for d in range(size):
                    out[s, i, h, d] = zero
            for e in range(first, last):
                if masked and not live[t, e]:
                    continue
                j = np.uint32(source[e])
                for h in range(heads):
                    alpha[s, e, h] *= total[h]
                    if len(keep) == 0 or keep[s, e, h]:
                        share, o = alpha[s, e, h] * scale, np.uint32(h * step)
                        for d in range(size):
                            out[s, i, o, d] += share * src[s, j, h, d]


# fmt: off
@njit(*_SUMS)
def _backward(
    low: int, high: int, src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, grad: Array, alpha_grad: Array,
    src_grad: Array, dst_grad: Array, att_grad: Array, weight_grad: Array, attr_grad: Array,
) -> None:
    # fmt: on
    snapshots, _, heads, size = src.shape
    slope, scale, zero, one = numbers
    step = int(grad.shape[2] > 1)
    # For each edge of a node, the gradient of its weight; `mean` is its average under the node's weights.
    pull, mean = np.empty(alpha.shape[1:], att.dtype), np.empty(heads, att.dtype)
    row, push, own_att = np.empty_like(att), np.empty_like(att), np.empty_like(att)
    for s in range(snapshots):
        masked, t = len(live) > 0, s if len(live) > 1 else 0
        src_grad[s], own_att[:] = zero, zero
        attr_row = s if len(attr_grad) > 1 else 0
        for i in range(low, high):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                mean[h] = zero
            for e in range(first, last):
                _fetch_ahead(src, s, source, e)
                _fetch_ahead(src_grad, s, source, e)
                if masked and not live[t, e]:
                    continue
                j = np.uint32(source[e])
                for h in range(heads):
                    dot, o = zero, np.uint32(h * step)
                    if len(keep) == 0 or keep[s, e, h]:
                        share = alpha[s, e, h] * scale
                        for d in range(size):
                            g = grad[s, i, o, d]
                            dot += g * src[s, j, h, d]
                            src_grad[s, j, h, d] += share * g
                    pull[e - first, h] = dot * scale + (alpha_grad[s, e, h] if len(alpha_grad) else zero)
                    mean[h] += alpha[s, e, h] * pull[e - first, h]
            if m < 0:
                continue
            dst_grad[s, m], has_row = zero, False
            for e in range(first, last):
                if masked and not live[t, e]:
                    continue
                if not has_row:
                    _target_term(row, dst, s, m, weight, attr, e)
                    has_row = len(weight) == 0
                j = np.uint32(source[e])
                for h in range(heads):
                    score_grad = alpha[s, e, h] * (pull[e - first, h] - mean[h])
                    for d in range(size):
                        z = src[s, j, h, d] + row[h, d]
                        through = score_grad * (one if z > zero else slope)
                        own_att[h, d] += through * z
                        push[h, d] = through * att[h, d]
                    for d in range(size):
                        src_grad[s, j, h, d] += push[h, d]
                        dst_grad[s, m, h, d] += push[h, d]
                for f in range(len(weight)):
                    value, dot = attr[s % len(attr), e, f], zero
                    for h in range(heads):
                        for d in range(size):
                            weight_grad[f, h, d] += value * push[h, d]
                            dot += weight[f, h, d] * push[h, d]
                    if len(attr_grad):
                        attr_grad[attr_row, e, f] += dot
        att_grad += own_att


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
