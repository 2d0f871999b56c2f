"""Attention sinks on a fused kernel that knows nothing of them.

A sink scales each output by `share = sigmoid(log_sum_exp - sink)`. The kernels pass no gradient through their
log-sum-exp, but their backward makes that very term if it finds the scaled output where it saved its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from safeops.errors import UnsupportedError

_NO_SINKS = 'This attention kernel cannot be given sinks.\nPass backend="sdpa".'


def attend(kernel: Callable[[], Any], sinks: Tensor) -> Tensor:
    """`kernel` first gives the [T, H, D] output and the [H, T] log-sum-exp, without sinks."""
    saved: dict[int, Tensor] = {}

    def pack(x: Tensor) -> int:
        saved[len(saved)] = x.detach()
        return len(saved) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, saved.pop):
        results = kernel()
    if isinstance(results, Tensor):
        raise UnsupportedError(_NO_SINKS)
    out, log_sum_exp = results[:2]
    scaled: Tensor = _Scale.apply(out, sinks, log_sum_exp.detach(), saved)
    return scaled


class _Scale(torch.autograd.Function):
    """Takes over what the kernel saved, so that checkpointing and offloading see it, and returns it in the backward."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, sinks: Tensor, log_sum_exp: Tensor, saved: dict[int, Tensor]) -> Tensor:
        share = torch.sigmoid(log_sum_exp.T - sinks.float())[..., None]
        scaled = torch.mul(out, share, out=torch.empty_like(out))
        kept = [scaled if x.data_ptr() == out.data_ptr() and x.shape == out.shape else x for x in saved.values()]
        if kept and not any(x is scaled for x in kept):
            raise UnsupportedError(_NO_SINKS)
        ctx.save_for_backward(share, scaled, *kept)
        ctx.kernel_saved = saved
        saved.clear()
        return scaled

    @staticmethod
    @once_differentiable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        share, scaled, *kept = ctx.saved_tensors
        ctx.kernel_saved.update(enumerate(kept))
        grad_sinks = ((share - 1) * grad * scaled).sum((0, 2)) if ctx.needs_input_grad[1] else None
        return torch.mul(grad, share, out=torch.empty_like(scaled)), grad_sinks, None, None
