"""Queries, keys and values gathered in one launch from strided [B, S, H, D] views."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._operator import operator


@triton.jit  # type: ignore[untyped-decorator]
def _gather_tile(
    tile: tl.tensor,
    source: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    source_rows: tl.tensor,
    out_rows: tl.tensor,
    length: tl.tensor,
    stride_b: tl.tensor,
    stride_s: tl.tensor,
    stride_h: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = (H * D + COLUMNS - 1) // COLUMNS
    row = tile // across * ROWS + tl.arange(0, ROWS)
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    picked = tl.load(index + row, mask=row < out_rows, other=-1)
    found = (picked >= 0) & (picked < source_rows)
    inside = (column < H * D)[None, :]
    token = picked // length * stride_b + picked % length * stride_s
    channel = column // D * stride_h + column % D
    values = tl.load(source + token[:, None] + channel[None, :], mask=found[:, None] & inside, other=0)
    tl.store(out + row[:, None] * (H * D) + column[None, :], values, mask=(row < out_rows)[:, None] & inside)


# fmt: off
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["q_rows", "q_out_rows", "q_length", "q_tiles", "k_rows", "k_out_rows", "k_length", "k_tiles"]
)
def _gather_qkv(
    q: tl.tensor, q_out: tl.tensor, q_b: tl.tensor, q_s: tl.tensor, q_h: tl.tensor,
    k: tl.tensor, k_out: tl.tensor, k_b: tl.tensor, k_s: tl.tensor, k_h: tl.tensor,
    v: tl.tensor, v_out: tl.tensor, v_b: tl.tensor, v_s: tl.tensor, v_h: tl.tensor,
    q_index: tl.tensor, q_rows: tl.tensor, q_out_rows: tl.tensor, q_length: tl.tensor, q_tiles: tl.tensor,
    k_index: tl.tensor, k_rows: tl.tensor, k_out_rows: tl.tensor, k_length: tl.tensor, k_tiles: tl.tensor,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, D: tl.constexpr, V_D: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    if tile < q_tiles:
        _gather_tile(tile, q, q_index, q_out, q_rows, q_out_rows, q_length,
                     q_b, q_s, q_h, Q_HEADS, D, ROWS, COLUMNS)
    elif tile < q_tiles + k_tiles:
        _gather_tile(tile - q_tiles, k, k_index, k_out, k_rows, k_out_rows, k_length,
                     k_b, k_s, k_h, K_HEADS, D, ROWS, COLUMNS)
    else:
        _gather_tile(tile - q_tiles - k_tiles, v, k_index, v_out, k_rows, k_out_rows, k_length,
                     v_b, v_s, v_h, K_HEADS, V_D, ROWS, COLUMNS)
# fmt: on


@operator("safeops::gather_qkv")
def gather_qkv(
    q: Tensor, k: Tensor, v: Tensor, q_index: Tensor, q_inverse: Tensor, k_index: Tensor, k_inverse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """[T, H, D] rows of each input; v may have another D. The indices count flattened tokens, as in `gather_rows`."""
    q_heads, k_heads, head_size = q.shape[2], k.shape[2], q.shape[3]
    rows, columns = _launch.copy_tile(k_heads * head_size, q.element_size())
    outputs = []
    args: list[object] = []
    for source, index in ((q, q_index), (k, k_index), (v, k_index)):
        source = _launch.unit_stride(source)
        outputs.append(_launch.allocate(source, len(index), *source.shape[2:]))
        args += [_launch.bits(source), _launch.bits(outputs[-1]), *source.stride()[:3]]
    tiles = []
    for source, index in ((q, q_index), (k, k_index)):
        batch, length, heads, _ = source.shape
        tiles.append(_launch.ceil_div(len(index), rows) * _launch.ceil_div(heads * head_size, columns))
        args += [index, batch * length, len(index), max(length, 1), tiles[-1]]
    _launch.launch(
        _gather_qkv,
        sum(tiles) + _launch.ceil_div(len(k_index), rows) * _launch.ceil_div(k_heads * v.shape[3], columns),
        q.device,
        *args,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        D=head_size,
        V_D=v.shape[3],
        ROWS=rows,
        COLUMNS=columns,
    )
    return outputs[0], outputs[1], outputs[2]


@gather_qkv.register_fake
def _fake(
    q: Tensor, k: Tensor, v: Tensor, q_index: Tensor, q_inverse: Tensor, k_index: Tensor, k_inverse: Tensor
) -> tuple[Tensor, ...]:
    pairs = ((q, q_index), (k, k_index), (v, k_index))
    return tuple(source.new_empty(index.shape[0], *source.shape[2:]) for source, index in pairs)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.shapes = [source.shape for source in inputs[:3]]
    ctx.save_for_backward(*inputs[3:])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    q_index, q_inverse, k_index, k_inverse = ctx.saved_tensors
    padded = gather_qkv(*(grad[None] for grad in grads), q_inverse, q_index, k_inverse, k_index)
    return *(grad.view(shape) for grad, shape in zip(padded, ctx.shapes, strict=True)), *[None] * 4


gather_qkv.register_autograd(_backward, setup_context=_save)
