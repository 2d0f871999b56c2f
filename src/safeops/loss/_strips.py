"""A summed loss and its gradients in one pass, over strips of rows that hold every class.

The gradient of a sum is known up to one factor, so no logits are made twice: three matmuls, as in the plain form.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from safeops._core import backends, torch_private
from safeops.loss._softmax import Objective, row_tiles, spans
from safeops_kernels._launch import add_product, allocate, ceil_div, has_wide_product

WORKING_BYTES = 96 * 2**20
"""For a strip and for the copies of the weight that it needs. A GPU may take more."""
_SHARE_OF_A_GPU = 1 / 16
"""Of its total memory. With its free memory, the rounding would change from run to run."""
_ENOUGH_ROWS = 4096
"""A GPU gains nothing from a taller strip."""


class Needs(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    weight: bool
    bias: bool


class Gradients:
    """Of x, the weight and the bias, times `scale`. They wait here for the backward."""

    def __init__(self, parts: tuple[Tensor | None, ...], scale: Tensor, sums: Tensor) -> None:
        self.parts, self.scale, self.sums = parts, scale, sums


_WAITING: weakref.WeakValueDictionary[tuple[torch.device, torch.Size], Gradients] = weakref.WeakValueDictionary()


def fewest_rows(device: torch.device) -> int:
    """Each strip reads the whole weight and its gradient. With fewer rows that costs more than a fourth matmul."""
    return 128 if backends.kind_of(device) == "cpu" else 256


def _may_be_one_product(x: Tensor, weight: Tensor) -> bool:
    """Whether a strip that holds every row would spare the weight's gradient its sum in float32."""
    return x.dtype == weight.dtype == torch.bfloat16


def height(x: Tensor, weight: Tensor, needs: Needs) -> int | None:
    """The rows in a strip, or None if the gradients should wait for the backward."""
    size = x.element_size()
    is_wide = size < 4 and has_wide_product(x)
    if not (any(needs) and len(x)) or (x.dtype == torch.float16 and not is_wide):
        return None
    if needs.weight and (weight.device, weight.shape) in _WAITING:
        return None  # A loss for each time step would otherwise hold a gradient for each.
    copies = size * (weight.dtype != x.dtype)
    if needs.weight and size < 4:  # Sums over strips in float32 and, without a wide product, each strip's own.
        copies += 4 * (weight.element_size() < 4) + size * (not is_wide)
    copy_bytes, row_bytes, budget = copies * weight.numel(), size * len(weight), WORKING_BYTES
    if backends.kind_of(x.device) == "cuda":
        share = int(_SHARE_OF_A_GPU * backends.total_memory(x.device))
        budget = max(budget, min(share, copy_bytes + _ENOUGH_ROWS * row_bytes))
    if _may_be_one_product(x, weight) and len(x) * row_bytes <= budget:
        return len(x)
    fitting = (budget - copy_bytes) // row_bytes
    if fitting < min(len(x), fewest_rows(x.device)):
        return None
    return ceil_div(len(x), ceil_div(len(x), fitting))


def run(x: Tensor, weight: Tensor, bias: Tensor | None, objective: Objective, needs: Needs) -> Gradients | None:
    """None if no strip fits. The matmuls run in the dtype of `x`."""
    rows = height(x, weight, needs)
    while rows:
        try:
            return _run(x, weight, bias, objective, needs, rows)
        except torch.cuda.OutOfMemoryError:  # It has changed nothing but its own tensors.
            rows = ceil_div(rows, 2) if rows >= 2 * fewest_rows(x.device) else None
    return None


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, objective: Objective, needs: Needs, rows: int) -> Gradients:
    sums = objective.new_sums()
    like = weight if _may_be_one_product(x, weight) and rows == len(x) else sums
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    x_grad = allocate(sums, *x.shape) if needs.x else None
    weight_grad = allocate(like, *weight.shape) if needs.weight else None
    bias_grad = sums.new_zeros(len(weight)) if needs.bias else None
    scale = sums.new_ones(())
    if x.dtype == torch.float16:  # A GradScaler's factor comes too late to keep small gradients from underflow.
        scale = 2**14 / objective.mass().abs().amax().clamp(min=2**-60)
    is_cpu = backends.kind_of(x.device) == "cpu"
    by_onednn = is_cpu and x.dtype == torch.float32 and weight.is_contiguous() and backends.prefers_onednn()
    buffer = None if by_onednn else allocate(x, rows, len(weight))
    for strip in spans(len(x), rows):
        strip_x = x[strip]
        if buffer is None:
            tile = torch_private.onednn_linear(strip_x, weight, None if bias is None else bias.contiguous())
        else:
            tile = buffer[: len(strip_x)]
            torch.mm(strip_x, weight.T, out=tile) if bias is None else torch.addmm(bias, strip_x, weight.T, out=tile)
        objective.finish(tile, sums, strip, scale)
        if x_grad is not None and by_onednn:
            x_grad[strip] = torch_private.onednn_linear(tile, weight.T, None)
        elif x_grad is not None:
            add_product(x_grad[strip], tile, weight, overwrite=True)
        if weight_grad is not None:
            add_product(weight_grad, tile.T, strip_x, overwrite=strip.start == 0)
        if bias_grad is not None:
            for part in row_tiles(tile):  # A CPU would copy the whole strip to sum it in float32.
                bias_grad += tile[part].sum(0, dtype=sums.dtype)
        del tile  # Before oneDNN makes the next.
    gradients = Gradients((x_grad, weight_grad, bias_grad), scale, sums)
    if needs.weight:
        _WAITING[weight.device, weight.shape] = gradients
    return gradients
