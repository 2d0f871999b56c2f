"""Attention with a soft cap on its scores, a tile at a time, so that no score reaches memory.

Each query sees one range of the keys, and ranges never move back. That covers sequences, causality and windows.
Every gradient has one writer, so the backward repeats bit for bit. No tile spans two sequences, since a weight of 0
would not keep one's NaN out of the other.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._operator import operator
from safeops_kernels.softmax_tile import _tanh


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def _place(
    first: tl.tensor, end: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> Any:
    """A tile of one head in a [T, HEADS, D] tensor: its 64-bit start, its constant offsets from there, and its mask."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    return (first.to(tl.int64) * HEADS + head) * D, row * (HEADS * D) + channel, (row < end - first) & (channel < D)


@triton.jit  # type: ignore[untyped-decorator]
def _this_tile(tiles: tl.tensor, ranges: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> Any:
    """This program's head, its first row, end and rows, the range that each row meets, and that of all together."""
    program = tl.program_id(0)
    first, count = tl.load(tiles + program // HEADS), tl.load(tiles + program // HEADS + 1)
    rows = first.to(tl.int64) + tl.arange(0, ROWS)
    low = tl.load(ranges + 2 * rows, mask=rows < count, other=0)
    high = tl.load(ranges + 2 * rows + 1, mask=rows < count, other=0)
    start = tl.load(ranges + 2 * first.to(tl.int64))
    return program % HEADS, first, count, rows, low[:, None], high[:, None], start, tl.max(high)


@triton.jit  # type: ignore[untyped-decorator]
def _capped_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, sinks: tl.tensor, out: tl.tensor, log_sum_exp: tl.tensor,
    tiles: tl.tensor, ranges: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    head, first, count, rows, low, high, start, end = _this_tile(tiles, ranges, H, ROWS)
    base, in_tile, is_in_tile = _place(first, count, head, H, D, WIDTH, ROWS)
    queries = tl.load(q + base + in_tile, mask=is_in_tile, other=0.0)
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if HAS_SINKS:
        peak, total = tl.maximum(peak, tl.load(sinks + head).to(tl.float32)), total + 1
    result = tl.zeros(queries.shape, tl.float32)
    while start < end:
        met = start + tl.arange(0, STEP)
        other, at, is_met = _place(start, end, head // GROUP, H // GROUP, D, WIDTH, STEP)
        keys = tl.load(k + other + at, mask=is_met, other=0.0)
        values = tl.load(v + other + at, mask=is_met, other=0.0)
        scores = cap * _tanh(tl.dot(queries, tl.trans(keys)) * (scale / cap))
        scores = tl.where((met[None, :] >= low) & (met[None, :] < high), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        result = tl.dot(weights.to(values.dtype), values, result * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
        start += STEP
    total = tl.where(total == 0, 1.0, total)  # A query with no keys gives zeros.
    tl.store(out + base + in_tile, result / total[:, None], mask=is_in_tile)
    tl.store(log_sum_exp + rows * H + head, peak + tl.log(total), mask=rows < count)


@triton.jit  # type: ignore[untyped-decorator]
def _through_softmax(
    products: tl.tensor, grad_weights: tl.tensor, log_sum_exp: tl.tensor, mean: tl.tensor, seen: tl.tensor,
    scale: tl.tensor, cap: tl.tensor,
) -> Any:
    """The weights, and the gradient of the products of queries and keys."""
    squashed = _tanh(products * (scale / cap))
    weights = tl.exp(tl.where(seen, cap * squashed - log_sum_exp, -float("inf")))
    return weights, weights * (grad_weights - mean) * (1 - squashed * squashed) * scale


@triton.jit  # type: ignore[untyped-decorator]
def _capped_grad_q(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, log_sum_exp: tl.tensor, means: tl.tensor,
    out: tl.tensor, grad_q: tl.tensor, tiles: tl.tensor, ranges: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    head, first, count, rows, low, high, start, end = _this_tile(tiles, ranges, H, ROWS)
    base, in_tile, is_in_tile = _place(first, count, head, H, D, WIDTH, ROWS)
    queries = tl.load(q + base + in_tile, mask=is_in_tile, other=0.0)
    grads = tl.load(grad + base + in_tile, mask=is_in_tile, other=0.0)
    mean = tl.sum(grads.to(tl.float32) * tl.load(out + base + in_tile, mask=is_in_tile, other=0.0).to(tl.float32), 1)
    tl.store(means + rows * H + head, mean, mask=rows < count)
    logs = tl.load(log_sum_exp + rows * H + head, mask=rows < count, other=0.0)
    result = tl.zeros(queries.shape, tl.float32)
    while start < end:
        met = start + tl.arange(0, STEP)
        other, at, is_met = _place(start, end, head // GROUP, H // GROUP, D, WIDTH, STEP)
        keys = tl.load(k + other + at, mask=is_met, other=0.0)
        values = tl.load(v + other + at, mask=is_met, other=0.0)
        products, grad_weights = tl.dot(queries, tl.trans(keys)), tl.dot(grads, tl.trans(values))
        seen = (met[None, :] >= low) & (met[None, :] < high)
        _, grad_products = _through_softmax(products, grad_weights, logs[:, None], mean[:, None], seen, scale, cap)
        result = tl.dot(grad_products.to(keys.dtype), keys, result)
        start += STEP
    tl.store(grad_q + base + in_tile, result, mask=is_in_tile)


@triton.jit  # type: ignore[untyped-decorator]
def _capped_grad_kv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, log_sum_exp: tl.tensor, means: tl.tensor,
    grad_k_or_v: tl.tensor, tiles: tl.tensor, ranges: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> None:
    """The keys' gradient or the values'. The registers do not hold both."""
    shared, first, count, _, low, high, start, end = _this_tile(tiles, ranges, H // GROUP, ROWS)
    base, in_tile, is_in_tile = _place(first, count, shared, H // GROUP, D, WIDTH, ROWS)
    keys = tl.load(k + base + in_tile, mask=is_in_tile, other=0.0)
    values = tl.load(v + base + in_tile, mask=is_in_tile, other=0.0)
    result, member = tl.zeros(keys.shape, tl.float32), 0
    while start < end:  # Each tile of queries, in each head of the group.
        met, head = start + tl.arange(0, STEP), shared * GROUP + member
        other, at, is_met = _place(start, end, head, H, D, WIDTH, STEP)
        queries = tl.load(q + other + at, mask=is_met, other=0.0)
        grads = tl.load(grad + other + at, mask=is_met, other=0.0)
        logs = tl.load(log_sum_exp + met.to(tl.int64) * H + head, mask=met < end, other=0.0)[None, :]
        mean = tl.load(means + met.to(tl.int64) * H + head, mask=met < end, other=0.0)[None, :]
        products, grad_weights = tl.dot(keys, tl.trans(queries)), tl.dot(values, tl.trans(grads))
        seen = (met[None, :] >= low) & (met[None, :] < high)
        weights, grad_products = _through_softmax(products, grad_weights, logs, mean, seen, scale, cap)
        if OF_KEYS:
            result = tl.dot(grad_products.to(queries.dtype), queries, result)
        else:
            result = tl.dot(weights.to(grads.dtype), grads, result)
        member = (member + 1) % GROUP
        start += tl.where(member == 0, STEP, 0)
    tl.store(grad_k_or_v + base + in_tile, result, mask=is_in_tile)
# fmt: on


def tile_rows(size: int) -> int:
    """The most rows in a tile, for heads of this size. More would spill registers in the backward."""
    return 32 if size <= 128 else 16


def _run(
    kernel: Any, tiled: Tensor, tables: list[Tensor], tensors: tuple[Tensor, ...], *numbers: float, **options: object
) -> None:
    """One program for each head and tile of `tiled`, whose two `tables` these are. `tensors` begin with q and k."""
    q, k = tensors[:2]
    programs = (len(tables[0]) - 1) * tiled.shape[1]
    heads, size = q.shape[1:]
    shapes = {
        "H": heads,
        "GROUP": heads // k.shape[1],
        "D": size,
        "WIDTH": _launch.next_power_of_2(max(size, 16)),
        "ROWS": tile_rows(size),
        "STEP": 32 if kernel is _capped_forward else tile_rows(size),
    }
    _launch.launch(kernel, programs, q.device, *tensors, *tables, *numbers, **shapes, **options)


@operator("safeops::capped_attention")
def capped_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tables: list[Tensor], scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The output for [T, H, D] half-precision tensors, and its [T, H] log-sum-exp, which has no gradient.

    The four `tables` are dense int32: the bounds of the tiles of queries; the first key and the end of each query's
    keys; and the same two for the keys.
    """
    q, k, v = (x.contiguous() for x in (q, k, v))
    out, log_sum_exp = _launch.allocate(q, *q.shape), _launch.allocate(q, *q.shape[:2], dtype=torch.float32)
    tensors = q, k, v, q if sinks is None else sinks.contiguous(), out, log_sum_exp
    _run(_capped_forward, q, tables[:2], tensors, scale, cap, HAS_SINKS=sinks is not None)
    return out, log_sum_exp


@operator("safeops::capped_attention_backward")
def _gradients(
    tensors: list[Tensor], tables: list[Tensor], scale: float, cap: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Those of q, k and v, and each output's product with its own gradient."""
    q, k, v, out, log_sum_exp, grad = (x.contiguous() for x in tensors)
    grad_q, grad_k, grad_v, means = (_launch.allocate(x, *x.shape) for x in (q, k, v, log_sum_exp))
    both = q, k, v, grad, log_sum_exp, means
    _run(_capped_grad_q, q, tables[:2], (*both, out, grad_q), scale, cap)
    for result_grad in (grad_k, grad_v):
        _run(_capped_grad_kv, k, tables[2:], (*both, result_grad), scale, cap, OF_KEYS=result_grad is grad_k)
    return grad_q, grad_k, grad_v, means


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, unused: None) -> tuple[Any, ...]:
    if grad is None:
        return *[None] * 4, [None] * 4, None, None
    q, k, v, sinks, out, log_sum_exp, *tables = ctx.saved_tensors
    *grads, means = _gradients([q, k, v, out, log_sum_exp, grad], tables, *ctx.settings)
    grad_sinks = -((sinks - log_sum_exp).exp() * means).sum(0) if ctx.needs_input_grad[3] else None
    return *grads, grad_sinks, [None] * 4, None, None


capped_attention.register_fake(lambda q, *rest: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
_gradients.register_fake(lambda tensors, *rest: tuple(x.new_empty(x.shape) for x in (*tensors[:3], tensors[4])))
capped_attention.register_autograd(_backward, setup_context=_save)
