"""The loss for autograd: by strips where memory allows, and otherwise by tiles."""

from typing import Any

import torch
from torch import Tensor

from safeops._core.backends import without_autocast
from safeops.errors import UnsupportedError
from safeops.loss import _strips, _tiles
from safeops.loss._softmax import Objective


class TiledLoss(torch.autograd.Function):
    """[T, C] rows to [T] losses, or to their sum. The matmuls run in `dtype`, and every sum in at least float32."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        objective: Objective,
        dtype: torch.dtype,
        is_summed: bool,
        is_grad_enabled: bool,
    ) -> Tensor:
        ctx.objective, ctx.needs, ctx.ready = objective, _strips.Needs(*ctx.needs_input_grad[:3]), None
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        with without_autocast(x.device):
            x = x.to(dtype)
            if is_summed and is_grad_enabled:
                ctx.ready = _strips.run(x, weight, bias, objective, ctx.needs)
            sums = _tiles.forward(x, weight, bias, objective) if ctx.ready is None else ctx.ready.sums
            ctx.save_for_backward(x, weight, bias, sums)
            losses = objective.losses(sums)
            return losses.sum() if is_summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "The tiled loss has no second derivative. For create_graph=True, use F.cross_entropy."
            )
        ready, ctx.ready = ctx.ready, None  # They are scaled in place, so a second backward goes by tiles.
        with without_autocast(grad.device):
            if ready is None:
                x, weight, bias, sums = ctx.saved_tensors
                parts = _tiles.backward(x, weight, bias, ctx.objective, ctx.objective.factors(sums, grad), ctx.needs)
            else:
                factor = grad / ready.scale
                parts = tuple(None if part is None else part.mul_(factor) for part in ready.parts)
        pairs = zip(parts, ctx.dtypes, strict=True)
        return *(None if part is None else part.to(dtype) for part, dtype in pairs), *[None] * 4
