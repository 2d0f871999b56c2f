"""Rotation of queries and keys in one launch. The backward is the same kernel, transposed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._operator import operator


@triton.jit  # type: ignore[untyped-decorator]
def _load_pairs(
    rows: tl.tensor, mask: tl.tensor, R: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> Any:
    if INTERLEAVED:
        # One dense load, split in registers; two loads of stride 2 would not be vectorised.
        column = tl.arange(0, 2 * PAIRS)[None, :]
        both = tl.load(rows + column, mask=mask & (column < R), other=0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (both.shape[0], PAIRS, 2)))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        first = tl.load(rows + pair, mask=mask & (pair < R // 2), other=0.0).to(tl.float32)
        second = tl.load(rows + R // 2 + pair, mask=mask & (pair < R // 2), other=0.0).to(tl.float32)
    return first, second


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def _rotate_tile(
    tile: tl.tensor, x: tl.tensor, out: tl.tensor, x_b: tl.tensor, x_s: tl.tensor, x_h: tl.tensor,
    cos: tl.tensor, cos_b: tl.tensor, cos_s: tl.tensor, sin: tl.tensor, sin_b: tl.tensor, sin_s: tl.tensor,
    tokens: tl.tensor, length: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, R: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
    TAIL: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:
    # A row is one head of one token, so the heads of a token find its angles in the L1 cache.
    row = (tile * ROWS + tl.arange(0, ROWS))[:, None]
    token = row // H
    inside = token < tokens
    b, s = token // length, token % length
    source = x + b * x_b + s * x_s + row % H * x_h
    x1, x2 = _load_pairs(source, inside, R, PAIRS, INTERLEAVED)
    cos1, cos2 = _load_pairs(cos + b * cos_b + s * cos_s, inside, R, PAIRS, INTERLEAVED)
    sin1, sin2 = _load_pairs(sin + b * sin_b + s * sin_s, inside, R, PAIRS, INTERLEAVED)
    if TRANSPOSED:
        y1, y2 = x1 * cos1 + x2 * sin2, x2 * cos2 - x1 * sin1
    else:
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    target = out + row * D
    if INTERLEAVED:
        column = tl.arange(0, 2 * PAIRS)[None, :]
        tl.store(target + column, tl.reshape(tl.join(y1, y2), (ROWS, 2 * PAIRS)), mask=inside & (column < R))
    else:
        pair = tl.arange(0, PAIRS)[None, :]
        tl.store(target + pair, y1, mask=inside & (pair < R // 2))
        tl.store(target + R // 2 + pair, y2, mask=inside & (pair < R // 2))
    if D > R:
        rest = R + tl.arange(0, TAIL)[None, :]
        kept = tl.load(source + rest, mask=inside & (rest < D), other=0.0).to(tl.float32)
        tl.store(target + rest, kept, mask=inside & (rest < D))


@triton.jit(do_not_specialize=["tokens", "length", "q_tiles"])  # type: ignore[untyped-decorator]
def _rotate(
    q: tl.tensor, q_out: tl.tensor, q_b: tl.tensor, q_s: tl.tensor, q_h: tl.tensor,
    k: tl.tensor, k_out: tl.tensor, k_b: tl.tensor, k_s: tl.tensor, k_h: tl.tensor,
    cos: tl.tensor, cos_b: tl.tensor, cos_s: tl.tensor, sin: tl.tensor, sin_b: tl.tensor, sin_s: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, q_tiles: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr, ROWS: tl.constexpr,
    PAIRS: tl.constexpr, TAIL: tl.constexpr, INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    if tile < q_tiles:
        _rotate_tile(tile, q, q_out, q_b, q_s, q_h, cos, cos_b, cos_s, sin, sin_b, sin_s,
                     tokens, length, Q_HEADS, D, R, ROWS, PAIRS, TAIL, INTERLEAVED, TRANSPOSED)
    else:
        _rotate_tile(tile - q_tiles, k, k_out, k_b, k_s, k_h, cos, cos_b, cos_s, sin, sin_b, sin_s,
                     tokens, length, K_HEADS, D, R, ROWS, PAIRS, TAIL, INTERLEAVED, TRANSPOSED)
# fmt: on


@operator("safeops::rotate")
def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, interleaved: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Rotate the first R channels of strided [B, S, H, D] views by [B or 1, S, R] angles, into `dtype`."""
    batch, length, _, head_size = q.shape
    rotary = cos.shape[-1]
    pairs = _launch.next_power_of_2(rotary // 2)
    tail = _launch.next_power_of_2(max(head_size - rotary, 1))
    # Eight pairs a thread: the six fp32 operands then stay in registers.
    rows = max(min(1024 // max(pairs, tail // 2), 128), 1)
    outputs, tiles = [], []
    args: list[object] = []
    for x in map(_launch.unit_stride, (q, k)):
        outputs.append(_launch.allocate(x, *x.shape, dtype=dtype))
        tiles.append(_launch.ceil_div(batch * length * x.shape[2], rows))
        args += [x, outputs[-1], *x.stride()[:3]]
    for angles in map(_launch.unit_stride, (cos, sin)):
        args += [angles, angles.stride(0) if len(angles) > 1 else 0, angles.stride(1)]
    _launch.launch(
        _rotate,
        sum(tiles),
        q.device,
        *(*args, batch * length, length, tiles[0]),
        Q_HEADS=q.shape[2],
        K_HEADS=k.shape[2],
        D=head_size,
        R=rotary,
        ROWS=rows,
        PAIRS=pairs,
        TAIL=tail,
        INTERLEAVED=interleaved,
        TRANSPOSED=transposed,
    )
    return outputs[0], outputs[1]


@rotate.register_fake
def _fake(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, interleaved: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=dtype), k.new_empty(k.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, _, cos, sin, _, interleaved, transposed = inputs
    ctx.options = (q.dtype, interleaved, not transposed)
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *rotate(q_grad, k_grad, *ctx.saved_tensors, *ctx.options), *[None] * 5


rotate.register_autograd(_backward, setup_context=_save)
