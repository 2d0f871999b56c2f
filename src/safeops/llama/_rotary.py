"""A patched model's rotary embedding, and its way to our rotation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from safeops import _backend
from safeops._checks import on_host, upload
from safeops.errors import SafeOpsError
from safeops.llama import _compat, _legacy
from safeops.llama._state import State
from safeops.rope import RotaryEmbedding
from safeops.rope._rotation import rotate

_SIGNED = "_safeops_signed"
"""On our sines: the same with the rotation's sign, made once for all layers."""


class PatchedRotary(nn.Module):
    """Takes the place of `rotary_emb`. The stock module stays as its child, and so follows moves and loads."""

    def __init__(self, state: State, stock: nn.Module, rope: RotaryEmbedding) -> None:
        super().__init__()
        self.state, self.stock, self.rope = state, stock, rope
        # Plain attributes, which users edit as they do the stock module's.
        self.inv_freq, self.attention_scaling = rope.inv_freq, rope.attention_scaling

    @on_host
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        call = self.state.flight.call
        self.rope._check = self.state.positions
        self.rope._frequencies.adopt(self.inv_freq, self.attention_scaling)
        if call is None or not (call.is_stock or position_ids is call.position_ids):
            fits = call is not None and x.shape[:2] == call.batch.real.shape and not call.batch.real.all()
            return self.rope.forward(x, position_ids, mask=upload(call.batch.real, x.device) if call and fits else None)
        lengths = None if call.plan.rope_lengths is None else upload(call.plan.rope_lengths, x.device)
        cos, sin = self.rope._angles(position_ids.to(x.device), lengths, x.dtype)
        if call.is_stock and not self.state.has_own_rotation and _route(self.state.family.module):
            if _backend.kernel_is_default(x.device, x.dtype):
                return cos[:, None], sin[:, None]
            first, second = sin.chunk(2, -1)
            setattr(sin, _SIGNED, torch.cat((-first, second), -1)[:, None])
        return cos, sin


def depends_on_length(base: Any) -> bool:
    """Whether we compute this model's angles, under a scaling that follows the sequence's length."""
    if _compat.IS_LEGACY:
        rope = _legacy.computed_rope(getattr(base.layers[0].self_attn, "rotary_emb", None))
    else:
        rope = rotary.rope if isinstance(rotary := getattr(base, "rotary_emb", None), PatchedRotary) else None
    return rope is not None and rope._frequencies.depends_on_length


def replacement(state: State, base: Any) -> PatchedRotary | None:
    """Our module, unless the model's own computes something other than its config says."""
    stock: Any = getattr(base, "rotary_emb", None)
    if type(stock) is not state.family.cls("RotaryEmbedding") or not _compat.has_stock_forward(stock):
        return None
    try:
        rope = RotaryEmbedding.from_config(stock.config)
    except SafeOpsError:
        return None
    theirs = stock.original_inv_freq if rope._frequencies.depends_on_length else stock.inv_freq
    if theirs.shape != rope.inv_freq.shape or abs(stock.attention_scaling - rope.attention_scaling) > 1e-6:
        return None
    # A model that was ever cast to half precision has rounded its frequencies.
    if not theirs.is_meta and not torch.allclose(theirs.float().cpu(), rope.inv_freq, rtol=2**-8, atol=2**-24):
        return None
    return PatchedRotary(state, stock, rope)


def _route(modeling: Any) -> bool:
    """Wrap the function with which the stock attention rotates, unless someone else has replaced it.

    There is no hook between its projections and its cache. The wrapper serves only the angles that
    `PatchedRotary` makes, and hands every other call on untouched.
    """
    owner, name = modeling, "apply_rotary_pos_emb"
    if isinstance(getattr(owner, name), nn.Module):  # As the `kernels` package makes it. Unpickling looks it up.
        owner, name = getattr(owner, name), "forward"
    current: Callable[..., Any] = getattr(owner, name)
    if getattr(current, "__module__", None) == __name__ and not hasattr(current, "__wrapped__"):
        return True
    if not _compat.is_upstream(current):
        return False

    def router(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs) and cos.ndim == 4:
            q, k = rotate(q.transpose(1, 2), k.transpose(1, 2), cos[:, 0], sin[:, 0], dtype=q.dtype)
            return q.transpose(1, 2), k.transpose(1, 2)
        signed = None if args or kwargs or _backend.is_compiling() else getattr(sin, _SIGNED, None)
        if signed is None or cos.shape[-1] != q.shape[-1]:
            return current(q, k, cos, sin, *args, **kwargs)
        # Seven operations in place of sixteen, which pays for the checks of a decode step.
        cos, half = cos[:, None], cos.shape[-1] // 2
        return (q * cos).addcmul(q.roll(half, -1), signed), (k * cos).addcmul(k.roll(half, -1), signed)

    setattr(owner, name, router)
    return True
