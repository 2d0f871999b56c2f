"""The projection and its loss, tile by tile. The backward makes each tile's logits again: a fourth matmul."""

from collections.abc import Iterator

import torch
from torch import Tensor

from safeops.loss._softmax import Objective, spans, tile_elements
from safeops.loss._strips import Needs
from safeops_kernels._launch import add_product, allocate


class _Tiles:
    """Tiles in class-major order, so that each part of the weight is read and cast once."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.x, self.weight, self.bias = x, weight, bias
        budget = tile_elements(x.device)
        # Equal row tiles, near to square; class tiles are multiples of 128, which matmul kernels prefer.
        count = max(-(-len(x) // int(budget**0.5)), 1)
        height = max(-(-len(x) // count), 1)
        width = min(max(budget // max(height, x.shape[1]) // 128 * 128, 128), len(weight))
        self.rows, self.classes = spans(len(x), height), spans(len(weight), width)
        self._buffer = x.new_empty(height * width)

    def across(self, classes: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each row tile: its rows, this part of the weight, and logits that last until the next."""
        if not self.rows:
            return
        weight = self.weight[classes].to(self.x.dtype)
        bias = None if self.bias is None else self.bias[classes].to(self.x.dtype)
        for rows in self.rows:
            x = self.x[rows]
            out = self._buffer[: len(x) * len(weight)].view(len(x), -1)
            yield (
                rows,
                weight,
                torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out),
            )


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, objective: Objective) -> Tensor:
    """The objective's sums. The matmuls run in the dtype of `x`."""
    tiles, sums = _Tiles(x, weight, bias), objective.new_sums()
    for classes in tiles.classes:
        for rows, _, logits in tiles.across(classes):
            objective.accumulate(logits, sums, rows, classes)
    return sums


def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, objective: Objective, factors: Tensor, needs: Needs
) -> tuple[Tensor | None, ...]:
    """The gradients of x and the bias in the dtype of `factors`, and that of the weight in its own."""
    x_grad = factors.new_zeros(x.shape) if needs.x else None
    weight_grad = allocate(weight, *weight.shape) if needs.weight else None
    bias_grad = factors.new_zeros(len(weight)) if needs.bias else None
    if len(x) == 0:
        return x_grad, None if weight_grad is None else weight_grad.zero_(), bias_grad
    tiles = _Tiles(x, weight, bias)
    for classes in tiles.classes:
        # In float32 this is the gradient's own memory; in half precision, wider room for one part.
        part = None if weight_grad is None else weight_grad[classes]
        if part is not None and part.dtype != factors.dtype:
            part = factors.new_empty(part.shape)
        for rows, tile_weight, logits in tiles.across(classes):
            tile = objective.gradient(logits, factors[rows], rows, classes)
            if x_grad is not None:
                add_product(x_grad[rows], tile, tile_weight)
            if part is not None:
                add_product(part, tile.T, x[rows], overwrite=rows.start == 0)
            if bias_grad is not None:
                bias_grad[classes] += tile.sum(0, dtype=factors.dtype)
        if weight_grad is not None and part is not None:
            weight_grad[classes] = part
    return x_grad, weight_grad, bias_grad
