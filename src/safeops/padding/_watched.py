"""A padded copy that joins the backward only if someone looks at its gradient."""

import weakref
from typing import Any

import torch
from torch import Tensor

from safeops._core import backends, torch_private
from safeops.padding._layout import SequenceLayout


class _ThroughIfWatched(torch.autograd.Function):
    """The rows as they are. Padding their gradient and unpadding it again would cost two passes at every step."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, padded: Tensor, layout: SequenceLayout) -> Tensor:
        # Hooks outlive their tensor, and so does this dict of them.
        handle = padded.register_hook(lambda grad: None)
        ctx.hooks, ctx.padded, ctx.layout = handle.hooks_dict_ref(), weakref.ref(padded), layout
        handle.remove()
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        is_watched = ctx.hooks or getattr(ctx.padded(), "retains_grad", False)
        if is_watched or not torch_private.is_whole_backward():
            return None, ctx.layout.pad(grad), None
        return grad, None, None


def pad_and_watch(layout: SequenceLayout, rows: Tensor) -> tuple[Tensor, Tensor]:
    """`layout.pad(rows)`, and the rows as if they had been taken from that."""
    padded = layout.pad(rows)
    if rows.grad_fn is None or backends.is_transformed():
        return padded, rows
    return padded, _ThroughIfWatched.apply(rows, padded, layout)
