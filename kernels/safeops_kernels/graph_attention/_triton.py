"""The Triton kernels: one forward pass, and two for the backward. Each reads an edge's rows once.

`_score` is all that differs between the layers. `projected` holds projected edge features, with `stride` edges between
snapshots: those of all edges, or given `low`, those of a window of the sorted edges that starts there. A masked edge
has a score of -inf, and its rows are not read, so that it passes on no NaN.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

from safeops_kernels.graph_attention import _runs
from safeops_kernels.graph_attention._runs import LOWEST, hand_in, load_row, place, raised

_T: TypeAlias = tl.tensor
_VARYING = [*_runs.VARYING, "first", "stop", "low", "stride"]


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def _score(key: _T, query: _T, att: _T, dst_att: _T, bias: _T, slope: _T, SCORE: tl.constexpr) -> Any:
    """The score, and its derivatives by the first five arguments. One that it does not use gets any value."""
    if SCORE == "gatv2":
        z = key + query
        tilt = tl.where(z > 0, 1.0, slope)
        score = tl.sum(att * tilt * z, 1)[:, None]
        by_key, by_query, by_att, by_dst_att, by_bias = att * tilt, att * tilt, tilt * z, z, bias
    elif SCORE == "gat":
        z = tl.sum(att * key + dst_att * query, 1)[:, None] + bias
        tilt = tl.where(z > 0, 1.0, slope)
        score = tilt * z
        by_key, by_query, by_att, by_dst_att, by_bias = tilt * att, tilt * dst_att, tilt * key, tilt * query, tilt
    else:
        score = slope * tl.sum(key * query, 1)[:, None]
        by_key, by_query, by_att, by_dst_att, by_bias = slope * query, slope * key, key, key, bias
    return score, by_key, by_query, by_att, by_dst_att, by_bias


@triton.jit  # type: ignore[untyped-decorator]
def _att(att: _T, h: _T, d: _T, on: _T, like: _T, SCORE: tl.constexpr, H: tl.constexpr, D: tl.constexpr) -> Any:
    """The score's vectors, in every row: a single row would pass through shared memory."""
    src_att, other = like, like
    if SCORE != "dot":
        src_att = load_row(att, h, d, on, D)
    if SCORE == "gat":
        other = load_row(att, H + h, d, on, D)
    return src_att, other


@triton.jit  # type: ignore[untyped-decorator]
def _number(x: _T, at: _T, on: _T, ABSENT: tl.constexpr) -> Any:
    number = tl.full(at.shape, ABSENT, tl.float32)
    if x is not None:
        number = tl.load(x + at, mask=on, other=0.0).to(tl.float32)
    return number


@triton.jit  # type: ignore[untyped-decorator]
def _sent(src: _T, value: _T, row: _T, d: _T, on: _T, D: tl.constexpr) -> Any:
    """A source's key and message."""
    key = load_row(src, row, d, on, D)
    message = key
    if value is not None:
        message = load_row(value, row, d, on, D)
    return key, message


@triton.jit  # type: ignore[untyped-decorator]
def _edge_row(s: _T, e: _T, sorted_place: _T, low: _T, stride: _T, h: _T, H: tl.constexpr) -> Any:
    edge_place = e
    if low is not None:
        edge_place = sorted_place - low
    return (s * stride + edge_place) * H + h


@triton.jit  # type: ignore[untyped-decorator]
def _with_edge(
    key: _T, message: _T, projected: _T, row: _T, d: _T, on: _T, SCORE: tl.constexpr, D: tl.constexpr
) -> Any:
    if projected is not None:
        edge = load_row(projected, row, d, on, D)
        key += edge
        if SCORE == "dot":
            message += edge
    return key, message


@triton.jit  # type: ignore[untyped-decorator]
def _softmax(stats: _T, row: _T, on: _T) -> Any:
    """A target's largest score, and the reciprocal of its divisor."""
    return tl.load(stats + 2 * row, mask=on, other=0.0), 1 / tl.load(stats + 2 * row + 1, mask=on, other=1.0)


@triton.jit  # type: ignore[untyped-decorator]
def _upstream(grad: _T, row: _T, d: _T, on: _T, H: tl.constexpr, D: tl.constexpr, MEAN: tl.constexpr) -> Any:
    """The gradient of one head's sum of messages."""
    return load_row(grad, row // H, d, on, D) * (1 / H) if MEAN else load_row(grad, row, d, on, D)


@triton.jit(do_not_specialize=[*_VARYING, "replaced", "live_stride"])  # type: ignore[untyped-decorator]
def _graph_forward(
    out: _T, stats: _T, carry: _T, carried: _T, starts: _T, nodes: _T, snapshots: _T, sources: _T, targets: _T,
    edges: _T, order: _T, ends: _T, src: _T, dst: _T, value: _T, att: _T, bias: _T, factor: _T, slope: _T, scores: _T,
    projected: _T, first: _T, stop: _T, low: _T, stride: _T, replaced: _T, live: _T, live_stride: _T,
    SCORE: tl.constexpr, H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr,
) -> None:
    s, i, h, start, count, works, run = place(
        starts, nodes, carry, snapshots, sources, targets, edges, first, stop, "forward", H, GROUP, ROWS, RUN
    )
    row, d = (s * targets + i) * H + h, tl.arange(0, COLUMNS)[None, :]
    query = load_row(dst, row, d, works, D)
    src_att, dst_att = _att(att, h, d, works, query, SCORE, H, D)
    received = tl.zeros((ROWS, COLUMNS), tl.float32)
    peak, total = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    step, steps = 0, tl.max(count)
    while step < steps:
        inside = step < count
        e = tl.load(order + edges + start + step, mask=inside, other=0) - edges
        j, at = tl.load(ends + e, mask=inside, other=0), (s * edges + e) * H + h
        on = inside & ((j != i) | (e >= replaced))
        if live is not None:
            on = on & (tl.load(live + s * live_stride + e, mask=inside, other=0) != 0)
        key, message = _sent(src, value, (s * sources + j) * H + h, d, on, D)
        edge_row = _edge_row(s, e, start + step, low, stride, h, H)
        key, message = _with_edge(key, message, projected, edge_row, d, on, SCORE, D)
        score = _score(key, query, src_att, dst_att, _number(bias, at, on, 0.0), slope, SCORE)[0]
        score = tl.where(on, score, -float("inf"))
        tl.store(scores + at, score, mask=inside)
        peak, old, new = raised(peak, score)
        received, total = received * old + new * _number(factor, at, on, 1.0) * message, total * old + new
        step += 1
    hand_in(out, stats, carry, carried, row, run, d, works, received, received, peak, total, "forward", D)


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _graph_targets(
    dst_grad: _T, means: _T, carry: _T, carried: _T, starts: _T, nodes: _T, snapshots: _T, sources: _T, targets: _T,
    edges: _T, order: _T, ends: _T, src: _T, dst: _T, value: _T, att: _T, bias: _T, factor: _T, slope: _T, scores: _T,
    projected: _T, first: _T, stop: _T, low: _T, stride: _T, stats: _T, grad: _T, weights_grad: _T,
    SCORE: tl.constexpr, H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, MEAN: tl.constexpr,
) -> None:
    """The gradient of `dst`, and each target's mean of `pull`, the gradient of a weight, under its weights.

    A score's gradient is alpha * (pull - mean). The mean is known only at the end, so its two terms are summed apart.
    """
    s, i, h, start, count, works, run = place(
        starts, nodes, carry, snapshots, sources, targets, edges, first, stop, "targets", H, GROUP, ROWS, RUN
    )
    row, d = (s * targets + i) * H + h, tl.arange(0, COLUMNS)[None, :]
    query, upstream = load_row(dst, row, d, works, D), _upstream(grad, row, d, works, H, D, MEAN)
    src_att, dst_att = _att(att, h, d, works, query, SCORE, H, D)
    peak, scale = _softmax(stats, row, works)
    pulled, plain = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    mean, step, steps = tl.zeros((ROWS, 1), tl.float32), 0, tl.max(count)
    while step < steps:
        inside = step < count
        e = tl.load(order + edges + start + step, mask=inside, other=0) - edges
        j, at = tl.load(ends + e, mask=inside, other=0), (s * edges + e) * H + h
        score = tl.load(scores + at, mask=inside, other=-float("inf"))
        on, alpha = score != -float("inf"), tl.exp(score - peak) * scale
        key, message = _sent(src, value, (s * sources + j) * H + h, d, on, D)
        edge_row = _edge_row(s, e, start + step, low, stride, h, H)
        key, message = _with_edge(key, message, projected, edge_row, d, on, SCORE, D)
        by_query = _score(key, query, src_att, dst_att, _number(bias, at, on, 0.0), slope, SCORE)[2]
        pull = tl.sum(upstream * message, 1)[:, None] * _number(factor, at, on, 1.0)
        term = tl.where(on, alpha * (pull + _number(weights_grad, at, on, 0.0)), 0.0)
        pulled, plain, mean = pulled + term * by_query, plain + alpha * by_query, mean + term
        step += 1
    hand_in(dst_grad, means, carry, carried, row, run, d, works, pulled, plain, mean, mean, "targets", D)


@triton.jit  # type: ignore[untyped-decorator]
def _store_by_head(
    out: _T, x: _T, H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """The sum of a tile's rows for each head, as this program's part of a [programs * GROUP / H, H, D] tensor."""
    row, d = tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP)[:, None], tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row * D + d, tl.sum(tl.reshape(x, (ROWS // GROUP, GROUP, COLUMNS)), 0), mask=d < D)


@triton.jit(do_not_specialize=[*_VARYING, "window"])  # type: ignore[untyped-decorator]
def _graph_sources(
    src_grad: _T, value_grad: _T, carry: _T, carried: _T, starts: _T, nodes: _T, snapshots: _T, sources: _T,
    targets: _T, edges: _T, order: _T, ends: _T, src: _T, dst: _T, value: _T, att: _T, bias: _T, factor: _T, slope: _T,
    scores: _T, projected: _T, first: _T, stop: _T, low: _T, stride: _T, stats: _T, grad: _T, weights_grad: _T,
    means: _T, att_grad: _T, bias_grad: _T, factor_grad: _T, projected_grad: _T, window: _T, SCORE: tl.constexpr,
    H: tl.constexpr, D: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RUN: tl.constexpr, MEAN: tl.constexpr,
) -> None:
    """All the other gradients. That of `projected` has `window` edges for each snapshot."""
    s, j, h, start, count, works, run = place(
        starts, nodes, carry, snapshots, sources, targets, edges, first, stop, "sources", H, GROUP, ROWS, RUN
    )
    row, d = (s * sources + j) * H + h, tl.arange(0, COLUMNS)[None, :]
    sent_key, sent_message = _sent(src, value, row, d, works, D)
    src_att, dst_att = _att(att, h, d, works, sent_key, SCORE, H, D)
    key_sum, message_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    att_sum, dst_att_sum = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    step, steps = 0, tl.max(count)
    while step < steps:
        inside = step < count
        e = tl.load(order + start + step, mask=inside, other=0)
        other, at = (s * targets + tl.load(ends + edges + e, mask=inside, other=0)) * H + h, (s * edges + e) * H + h
        score = tl.load(scores + at, mask=inside, other=-float("inf"))
        on = score != -float("inf")
        peak, scale = _softmax(stats, other, on)
        query, upstream = load_row(dst, other, d, on, D), _upstream(grad, other, d, on, H, D, MEAN)
        key, message = tl.where(on, sent_key, 0.0), tl.where(on, sent_message, 0.0)
        edge_row = _edge_row(s, e, start + step, low, stride, h, H)
        key, message = _with_edge(key, message, projected, edge_row, d, on, SCORE, D)
        alpha, kept = tl.exp(score - peak) * scale, _number(factor, at, on, 1.0)
        product = tl.sum(upstream * message, 1)[:, None]
        score_grad = alpha * (product * kept + _number(weights_grad, at, on, 0.0) - _number(means, other, on, 0.0))
        _, by_key, _, by_att, by_dst_att, by_bias = _score(
            key, query, src_att, dst_att, _number(bias, at, on, 0.0), slope, SCORE
        )
        key_term, message_term = score_grad * by_key, alpha * kept * upstream
        if value is None:
            key_sum += key_term + message_term
        else:
            key_sum, message_sum = key_sum + key_term, message_sum + message_term
        att_sum, dst_att_sum = att_sum + score_grad * by_att, dst_att_sum + score_grad * by_dst_att
        if bias_grad is not None:
            tl.store(bias_grad + at, score_grad * by_bias, mask=inside)
        if factor_grad is not None:
            tl.store(factor_grad + at, alpha * product, mask=inside)
        if projected_grad is not None:
            pointer = projected_grad + _edge_row(s, e, start + step, low, window, h, H) * D + d
            tl.store(pointer, key_term + message_term if SCORE == "dot" else key_term, mask=inside & (d < D))
        step += 1
    none = tl.zeros((ROWS, 1), tl.float32)
    hand_in(src_grad, value_grad, carry, carried, row, run, d, works, key_sum, message_sum, none, none, "sources", D)
    if SCORE != "dot":
        _store_by_head(att_grad, att_sum, H, D, GROUP, ROWS, COLUMNS)
    if SCORE == "gat":
        second = att_grad + tl.num_programs(0).to(tl.int64) * GROUP * D
        _store_by_head(second, dst_att_sum, H, D, GROUP, ROWS, COLUMNS)
# fmt: on
