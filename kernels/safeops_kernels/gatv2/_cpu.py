"""The Numba kernels. They are serial and release the GIL; `_threads` gives each thread its own snapshots."""

from typing import Any

import numpy as np
from torch import Tensor

from safeops_kernels._numba import Array, njit
from safeops_kernels.gatv2.problem import Gradients, Problem

_SUMS = ("reassoc", "nsz")  # Reassociation lets sums vectorise.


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
    src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, out: Array,
) -> None:
    # fmt: on
    snapshots, nodes, heads, size = src.shape
    slope, scale, zero, one = numbers
    step = int(out.shape[2] > 1)
    row, peak, total = np.empty_like(att), np.empty(heads, att.dtype), np.empty(heads, att.dtype)
    for s in range(snapshots):
        masked, t = len(live) > 0, s if len(live) > 1 else 0
        for i in range(nodes):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i]
            for h in range(heads):
                peak[h], total[h] = -np.inf, zero
            for e in range(first, last):
                if masked and not live[t, e]:
                    continue
                if m >= 0 and (masked or e == first or len(weight)):
                    _target_term(row, dst, s, m, weight, attr, e)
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
    src: Array, dst: Array, into: Array, source: Array, slot: Array, att: Array, weight: Array,
    attr: Array, live: Array, keep: Array, numbers: Array, alpha: Array, grad: Array, alpha_grad: Array,
    src_grad: Array, dst_grad: Array, att_grad: Array, weight_grad: Array, attr_grad: Array,
) -> None:
    # fmt: on
    snapshots, nodes, heads, size = src.shape
    slope, scale, zero, one = numbers
    step = int(grad.shape[2] > 1)
    # For each edge, the gradient of its weight; `mean` is its average under the node's weights.
    pull, mean = np.empty(alpha.shape[1:], att.dtype), np.empty(heads, att.dtype)
    row, push, own_att = np.empty_like(att), np.empty_like(att), np.empty_like(att)
    for s in range(snapshots):
        masked, t = len(live) > 0, s if len(live) > 1 else 0
        src_grad[s], dst_grad[s], own_att[:] = zero, zero, zero
        attr_row = s if len(attr_grad) > 1 else 0
        for i in range(nodes):
            first, last, m = np.uint32(into[i]), np.uint32(into[i + 1]), slot[i]
            for h in range(heads):
                mean[h] = zero
            for e in range(first, last):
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
                    pull[e, h] = dot * scale + (alpha_grad[s, e, h] if len(alpha_grad) else zero)
                    mean[h] += alpha[s, e, h] * pull[e, h]
            if m < 0:
                continue
            for e in range(first, last):
                if masked and not live[t, e]:
                    continue
                if masked or e == first or len(weight):
                    _target_term(row, dst, s, m, weight, attr, e)
                j = np.uint32(source[e])
                for h in range(heads):
                    score_grad = alpha[s, e, h] * (pull[e, h] - mean[h])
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
        *(x.numpy() for x in (src, dst, graph.into, graph.source, graph.slot)),
        att,
        _array(problem.edge_weight, 3, att.dtype),
        _array(problem.edge_attr, 3, att.dtype),
        _array(problem.live, 2, bool),
        _array(problem.keep, 3, bool),
        np.array([problem.slope, scale, 0, 1], att.dtype),  # Python's own constants would be float64.
    )


def forward(src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, out: Tensor) -> None:
    _forward(*_arguments(src, dst, problem), alpha.numpy(), out.numpy())


def backward(
    src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, into: Gradients
) -> None:
    dtype = alpha.numpy().dtype
    arrays = (_array(x, 3, dtype) for x in (alpha, grad, alpha_grad, *into))
    _backward(*_arguments(src, dst, problem), *arrays)
