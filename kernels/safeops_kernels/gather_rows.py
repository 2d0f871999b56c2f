"""Row gather. With the inverse index it is also the pad, and each is the other's backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._operator import operator


@triton.jit(do_not_specialize=["source_rows", "out_rows"])  # type: ignore[untyped-decorator]
def _gather_rows(
    source: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    source_rows: tl.tensor,
    out_rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    across = tl.cdiv(width, COLUMNS)
    row = program // across * ROWS + tl.arange(0, ROWS)
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)
    picked = tl.load(index + row, mask=row < out_rows, other=-1)
    found = (picked >= 0) & (picked < source_rows)
    inside = (column < width)[None, :]
    values = tl.load(source + picked[:, None] * stride + column[None, :], mask=found[:, None] & inside, other=0)
    tl.store(out + row[:, None] * width + column[None, :], values, mask=(row < out_rows)[:, None] & inside)


@operator("safeops::gather_rows")
def gather_rows(source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """`source[index]` for [N, C] rows, with zeros where `index` is -1.

    `inverse` says which output row each source row went to, or -1. Both are dense int64.
    """
    source = _launch.unit_stride(source)
    width = source.shape[1]
    out = _launch.allocate(source, len(index), width)
    rows, columns = _launch.copy_tile(width, source.element_size())
    _launch.launch(
        _gather_rows,
        _launch.ceil_div(len(index), rows) * _launch.ceil_div(width, columns),
        source.device,
        *(_launch.bits(source), index, _launch.bits(out), len(source), len(index), width, source.stride(0)),
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@gather_rows.register_fake
def _fake(source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    return source.new_empty(index.shape[0], source.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
    index, inverse = ctx.saved_tensors
    return None if grad is None else gather_rows(grad, inverse, index), None, None


gather_rows.register_autograd(_backward, setup_context=_save)
