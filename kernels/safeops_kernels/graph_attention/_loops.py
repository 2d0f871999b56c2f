"""The Numba kernels, over a range of targets. They are serial and release the GIL.

`_score` and `_score_backward` are all that differs between the layers. An absent tensor is an empty one, so that one
compiled kernel serves every option. `slot` gives each target's row of `dst`, or -1 if it has one edge and needs none.
"""

from typing import Any

import numpy as np

from safeops_kernels._numba import Array, njit
from safeops_kernels.graph_attention._rows import (
    add_scaled,
    add_scaled_backward,
    at,
    dot,
    dot_backward,
    exponentiate,
    fill,
    gatv2,
    gatv2_backward,
    multiply,
    prefetch,
    two_dots,
)

SCORES = "gatv2", "gat", "dot"
_GATV2, _GAT, _DOT = range(3)

# In a graph too large for the cache each source's row is a wait for memory, so it is asked for some edges ahead.
_CACHED_BYTES, _AHEAD, _LINE = 2**21, 6, 64


@njit(inline="always")
def _tilt(z: Any, slope: Any) -> Any:
    """The leaky ReLU's slope at `z`. A branch would go the wrong way half the time."""
    is_positive = np.float32(z > 0)
    return is_positive + slope * (np.float32(1) - is_positive)


@njit(inline="always")
def _score(kind: int, size: int, rows: Any, bias: Any, slope: Any) -> Any:
    key, query, att, dst_att = rows
    if kind == _GATV2:
        return gatv2(size, (key, query, att, slope))
    if kind == _DOT:
        return slope * dot(size, (key, query))
    z = two_dots(size, (key, att, query, dst_att)) + bias
    return _tilt(z, slope) * z


@njit(inline="always")
def _score_backward(kind: int, size: int, rows: Any, bias: Any, slope: Any, grad: Any, grads: Any) -> Any:
    """Adds to the gradients of `rows`, and returns that of `bias`."""
    key, query, att, dst_att = rows
    key_grad, query_grad, att_grad, dst_att_grad = grads
    if kind == _GATV2:
        gatv2_backward(size, (key, query, att, slope, grad, key_grad, query_grad, att_grad))
    elif kind == _DOT:
        dot_backward(size, (key, query, slope * grad, key_grad, query_grad))
    else:
        grad = grad * _tilt(two_dots(size, (key, att, query, dst_att)) + bias, slope)
        dot_backward(size, (key, att, grad, key_grad, att_grad))
        dot_backward(size, (query, dst_att, grad, query_grad, dst_att_grad))
    return grad


@njit(inline="always")
def _add_edge(width: int, row: Any, source: Any, weight: Array, attr: Array, s: int, e: int) -> None:
    """`row` becomes the source's row and the edge's projected features."""
    fill(width, (row, source))
    for f in range(len(weight)):
        add_scaled(width, (row, at(weight, (f,)), attr[s if len(attr) > 1 else 0, e, f]))


# fmt: off
@njit()
def forward(
    low: int, high: int, kind: int, replaced: int, src: Array, dst: Array, value: Array, starts: Array, source: Array,
    order: Array, slot: Array, att: Array, weight: Array, attr: Array, bias: Array, factor: Array, live: Array,
    numbers: Array, alpha: Array, out: Array,
) -> None:
    # fmt: on
    snapshots, _, heads, size = src.shape
    slope, scale, zero, one = numbers
    width, step, sends_edge = heads * size, int(out.shape[2] > 1), len(weight) > 0 and kind == _DOT
    fetched = min(src.strides[1], 16 * _LINE) if src.strides[0] > _CACHED_BYTES else 0
    row, peak, total = np.empty_like(att[0]), np.empty(heads, att.dtype), np.empty(heads, att.dtype)
    on = np.empty(len(source), np.bool_)
    for s in range(snapshots):
        for i in range(low, high):
            first, last, m = np.uint32(starts[i]), np.uint32(starts[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                peak[h], total[h] = -np.inf, zero
            for p in range(first, last):
                for offset in range(0, fetched, _LINE):
                    later = source[min(p + _AHEAD, len(source) - 1)]
                    prefetch(at(src, (s, later)), offset)
                    if kind == _DOT:
                        prefetch(at(value, (s, later)), offset)
                j, e = source[p], order[p]
                on[p - first] = (j != i or e >= replaced) and (len(live) == 0 or live[s if len(live) > 1 else 0, e])
                if not on[p - first]:
                    continue
                if m >= 0 and len(weight):
                    _add_edge(width, at(row, (0,)), at(src, (s, j)), weight, attr, s, e)
                for h in range(heads):
                    score = zero
                    if m >= 0:
                        key = at(row, (h,)) if len(weight) else at(src, (s, j, h))
                        rows = key, at(dst, (s, m, h)), at(att, (0, h)), at(att, (len(att) - 1, h))
                        score = _score(kind, size, rows, bias[s, e, h] if len(bias) else zero, slope)
                    alpha[s, p, h], peak[h] = score, score if score > peak[h] else peak[h]
            for p in range(first, last):
                if on[p - first]:
                    exponentiate(heads, (at(alpha, (s, p)), at(peak, (0,)), at(total, (0,))))
                else:
                    fill(heads, (at(alpha, (s, p)), zero))
            for h in range(heads):
                total[h] = one / total[h]
            fill(out.shape[2] * size, (at(out, (s, i)), zero))
            for p in range(first, last):
                if not on[p - first]:
                    continue
                j, e = source[p], order[p]
                multiply(heads, (at(alpha, (s, p)), at(total, (0,))))
                if sends_edge:
                    _add_edge(width, at(row, (0,)), at(value, (s, j)), weight, attr, s, e)
                for h in range(heads):
                    share = alpha[s, p, h] * (scale * factor[s, e, h] if len(factor) else scale)
                    message = at(row, (h,)) if sends_edge else at(value, (s, j, h))
                    add_scaled(size, (at(out, (s, i, h * step)), message, share))


# fmt: off
@njit()
def backward(
    low: int, high: int, kind: int, replaced: int, src: Array, dst: Array, value: Array, starts: Array, source: Array,
    order: Array, slot: Array, att: Array, weight: Array, attr: Array, bias: Array, factor: Array, live: Array,
    numbers: Array, alpha: Array, grad: Array, alpha_grad: Array, src_grad: Array, dst_grad: Array, value_grad: Array,
    att_grad: Array, weight_grad: Array, attr_grad: Array, bias_grad: Array, factor_grad: Array,
) -> None:
    # fmt: on
    """Overwrites the gradients of the nodes' rows. The others must start as zeros."""
    snapshots, sources, heads, size = src.shape
    slope, scale, zero, one = numbers
    width, step, sends_edge = heads * size, int(grad.shape[2] > 1), len(weight) > 0 and kind == _DOT
    fetched = min(src.strides[1], 16 * _LINE) if src.strides[0] > _CACHED_BYTES else 0
    # For each edge of a node, the gradient of its weight; `mean` is its average under the node's weights.
    pull, mean, on = np.empty(alpha.shape[1:], att.dtype), np.empty(heads, att.dtype), np.empty(len(source), np.bool_)
    row, row_grad, att_sum = np.empty_like(att[0]), np.empty_like(att[0]), np.zeros_like(att)
    for s in range(snapshots):
        fill(sources * width, (at(src_grad, (s,)), zero))
        if kind == _DOT:
            fill(sources * width, (at(value_grad, (s,)), zero))
        for i in range(low, high):
            first, last, m = np.uint32(starts[i]), np.uint32(starts[i + 1]), slot[i] if len(slot) else i
            for h in range(heads):
                mean[h] = zero
            for p in range(first, last):
                for offset in range(0, fetched, _LINE):
                    later = source[min(p + _AHEAD, len(source) - 1)]
                    prefetch(at(value, (s, later)), offset)
                    prefetch(at(value_grad, (s, later)), offset)
                j, e = source[p], order[p]
                on[p - first] = (j != i or e >= replaced) and (len(live) == 0 or live[s if len(live) > 1 else 0, e])
                if not on[p - first]:
                    continue
                if sends_edge:
                    _add_edge(width, at(row, (0,)), at(value, (s, j)), weight, attr, s, e)
                for h in range(heads):
                    kept = scale * factor[s, e, h] if len(factor) else scale
                    message = at(row, (h,)) if sends_edge else at(value, (s, j, h))
                    sent = message, alpha[s, p, h] * kept, at(value_grad, (s, j, h))
                    product = add_scaled_backward(size, (at(grad, (s, i, h * step)), *sent))
                    if len(factor_grad):
                        factor_grad[s, e, h] = product * scale * alpha[s, p, h]
                    pull[p - first, h] = product * kept + (alpha_grad[s, e, h] if len(alpha_grad) else zero)
                    mean[h] += alpha[s, p, h] * pull[p - first, h]
            if i % 256 == 0:  # A sum of two levels rounds far less than one long one.
                add_scaled(att.size, (at(att_grad, (0,)), at(att_sum, (0,)), one))
                fill(att.size, (at(att_sum, (0,)), zero))
            if m < 0:
                continue
            fill(width, (at(dst_grad, (s, m)), zero))
            for p in range(first, last):
                for offset in range(0, fetched if kind == _DOT else 0, _LINE):
                    later = source[min(p + _AHEAD, len(source) - 1)]
                    prefetch(at(src, (s, later)), offset)
                    prefetch(at(src_grad, (s, later)), offset)
                if not on[p - first]:
                    continue
                j, e = source[p], order[p]
                if len(weight):
                    _add_edge(width, at(row, (0,)), at(src, (s, j)), weight, attr, s, e)
                    fill(width, (at(row_grad, (0,)), zero))
                for h in range(heads):
                    key = at(row, (h,)) if len(weight) else at(src, (s, j, h))
                    key_grad = at(row_grad, (h,)) if len(weight) else at(src_grad, (s, j, h))
                    rows = key, at(dst, (s, m, h)), at(att, (0, h)), at(att, (len(att) - 1, h))
                    grads = key_grad, at(dst_grad, (s, m, h)), at(att_sum, (0, h)), at(att_sum, (len(att) - 1, h))
                    edge_bias = bias[s, e, h] if len(bias) else zero
                    score_grad = alpha[s, p, h] * (pull[p - first, h] - mean[h])
                    edge_bias_grad = _score_backward(kind, size, rows, edge_bias, slope, score_grad, grads)
                    if len(bias_grad):
                        bias_grad[s, e, h] = edge_bias_grad
                if len(weight) == 0:
                    continue
                add_scaled(width, (at(src_grad, (s, j)), at(row_grad, (0,)), one))
                for h in range(heads if sends_edge else 0):
                    share = alpha[s, p, h] * (scale * factor[s, e, h] if len(factor) else scale)
                    add_scaled(size, (at(row_grad, (h,)), at(grad, (s, i, h * step)), share))
                attr_row = s if len(attr) > 1 else 0
                for f in range(len(weight)):
                    feature = at(weight, (f,)), attr[attr_row, e, f], at(weight_grad, (f,))
                    product = add_scaled_backward(width, (at(row_grad, (0,)), *feature))
                    if len(attr_grad):
                        attr_grad[attr_row, e, f] += product
    add_scaled(att.size, (at(att_grad, (0,)), at(att_sum, (0,)), one))
