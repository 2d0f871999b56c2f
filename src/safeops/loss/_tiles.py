"""The projection and its loss, tile by tile. The backward makes each tile's logits again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from safeops.errors import UnsupportedError
from safeops.loss._softmax import Objective, spans, tile_elements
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


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if device.type in ("cpu", "cuda", "xpu") else nullcontext()


class TiledLoss(torch.autograd.Function):
    """[T, C] rows to [T] losses. The matmuls run in `dtype`, and every sum in at least float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, objective: Objective, dtype: torch.dtype
    ) -> Tensor:
        with _without_autocast(x.device):
            tiles, sums = _Tiles(x.to(dtype), weight, bias), objective.new_sums()
            for classes in tiles.classes:
                for rows, _, logits in tiles.across(classes):
                    objective.accumulate(logits, sums, rows, classes)
            ctx.objective, ctx.input_dtype = objective, x.dtype
            ctx.save_for_backward(tiles.x, weight, bias, sums)
            return objective.losses(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "The tiled loss has no second derivative. For create_graph=True, use F.cross_entropy."
            )
        objective, (x, weight, bias, sums) = ctx.objective, ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_grad = sums.new_zeros(x.shape) if needs_x else None
        weight_grad = allocate(weight, *weight.shape) if needs_weight else None
        bias_grad = sums.new_zeros(len(weight)) if needs_bias else None
        with _without_autocast(x.device):
            tiles, factors = _Tiles(x, weight, bias), objective.factors(sums, grad)
            for classes in tiles.classes:
                # In float32 this is the gradient's own memory; in half precision, a wider copy of one part.
                part = None if weight_grad is None else weight_grad[classes].zero_().to(sums.dtype)
                for rows, own_weight, logits in tiles.across(classes):
                    tile = objective.gradient(logits, factors, rows, classes)
                    if x_grad is not None:
                        add_product(x_grad[rows], tile, own_weight)
                    if part is not None:
                        add_product(part, tile.T, x[rows])
                    if bias_grad is not None:
                        bias_grad[classes] += tile.sum(0, dtype=sums.dtype)
                if weight_grad is not None and part is not None:
                    weight_grad[classes] = part
        return (
            None if x_grad is None else x_grad.to(ctx.input_dtype),
            weight_grad,
            None if bias_grad is None else bias_grad.to(bias.dtype),
            None,
            None,
        )
