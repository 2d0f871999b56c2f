"""A patched model's rotary embedding, and its way to our rotation."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core import backends
from safeops._core.checks import Array, fetch, upload
from safeops._core.torch_private import child, never_compiled
from safeops._hf import ERA, call_rotary, equivalent_rope, installer, origin, scaled_from
from safeops.llama._state import Patch
from safeops.llama.call.values import ModelPlan, current_base
from safeops.llama.families import parts
from safeops.llama.families.family import Family
from safeops.padding.internal import MAX_POSITION, require_position_ids
from safeops.rope import RotaryEmbedding
from safeops.rope.internal import rotate


class PatchedRotary(nn.Module):
    """Takes the place of a base model's rotary module, which stays as its child and so follows moves and loads."""

    def __init__(self, patch: Patch, stock: nn.Module, rope: RotaryEmbedding) -> None:
        super().__init__()
        self.patch, self.stock, self.rope = patch, stock, rope
        # Plain attributes, which users edit as they do the stock module's.
        self.inv_freq, self.attention_scaling = rope.inv_freq, rope.attention_scaling

    @never_compiled
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        call = current_base(self.patch)
        self.rope._check = self.patch.positions
        self.rope._frequencies.adopt(self.inv_freq, self.attention_scaling)
        # Continuous batching may be inside a CUDA graph, where nothing can be checked.
        is_left_to_stock = call is not None and call.route.path == "stock"
        if is_left_to_stock or origin.unknown_hook(self.stock) or not origin.has_stock_forward(self.stock):
            return self.stock(x, position_ids)  # type: ignore[no-any-return]
        plan = call.plan if call else None
        if call is None or plan is None or not (plan.replaces_mask or position_ids is call.position_ids):
            fits = plan is not None and x.shape[:2] == plan.real.shape and not plan.real.all()
            return self.rope.forward(x, position_ids, mask=upload(plan.real, x.device) if plan and fits else None)
        lengths = None if plan.document_lengths is None else upload(plan.document_lengths, x.device)
        cos, sin = self.rope._angles(position_ids.to(x.device), lengths, x.dtype)
        if not call.rotates_fast:
            return cos, sin
        # A Triton launch costs the host more than torch's operations do.
        is_small = x.shape[1] == 1 or backends.waits_for_host(x.device, x.dtype, x.shape[:2].numel(), x.shape[2])
        if not is_small and backends.kernel_is_default(x.device, x.dtype):
            return cos, sin[None, :, None]
        return cos, sin[:, None] * _signs(sin.shape[-1], sin.device, sin.dtype)


@functools.cache
def _signs(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[2, 1, 1, 1, D]: ones, and then the sign of each channel's partner."""
    with torch.inference_mode(False):
        return upload(np.repeat([[1, 1], [-1, 1]], width // 2, 1).reshape(2, 1, 1, 1, width), device).to(dtype)


class RotaryByLength(nn.Module):
    """Stands around a model's own rotary module whose scaling follows the highest id of a call.

    It calls that module once for each document length past the trained one, so that batch mates change nothing.
    """

    def __init__(self, patch: Patch, stock: nn.Module, trained_length: int) -> None:
        super().__init__()
        self.patch, self.stock, self.trained_length = patch, stock, trained_length

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "stock":
                raise
            return getattr(self.stock, name)

    @never_compiled
    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = current_base(self.patch)
        lengths = call.plan.document_lengths if call and call.plan else None
        if lengths is None or lengths.shape[1] != position_ids.shape[-1]:
            return self.stock(x, position_ids, *args, **kwargs)

        def angles_of(module: nn.Module, tokens: Array) -> tuple[Tensor, Any]:
            chosen = upload(tokens, position_ids.device)
            return chosen[..., None], module(x, position_ids * chosen, *args, **kwargs)

        _, angles = angles_of(self.stock, lengths < self.trained_length)
        for length in np.unique(lengths[lengths >= self.trained_length]):
            # A copy, since a dynamic module remembers its longest call.
            fresh = copy.deepcopy(self.stock, {id(self.stock.config): self.stock.config})
            chosen, scaled = angles_of(fresh, lengths == length)
            if isinstance(scaled, Tensor):
                angles = scaled.where(chosen, angles)
            else:
                angles = tuple(part.where(chosen, other) for part, other in zip(scaled, angles, strict=True))
        return angles


def _rotate(
    stock: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Serves only `PatchedRotary`'s sines. They are [1 or 2, B, 1, S, D], where a signed copy may follow them."""
    if sin.ndim != 5:
        return stock(q, k, cos, sin, *args, **kwargs)
    if sin.shape[0] == 1:
        q, k = rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin[0, :, 0], dtype=q.dtype)
        return q.transpose(1, 2), k.transpose(1, 2)
    if cos.shape[-1] != q.shape[-1] or backends.is_compiling():
        return stock(q, k, cos, sin[0, :, 0], *args, **kwargs)
    # Seven operations in place of sixteen, which pays for the checks of a decode step.
    cos, signed = cos.unsqueeze(1), sin[1]
    return (q * cos).addcmul_(_partners(q), signed), (k * cos).addcmul_(_partners(k), signed)


def _partners(x: Tensor) -> Tensor:
    """With the halves of each head swapped. For one token, a gather costs the host half of what a roll does."""
    shape = x.shape
    return x.gather(3, _partner_index(shape, x.device)) if shape[2] == 1 else x.roll(shape[3] // 2, 3)


@functools.lru_cache(maxsize=64)
def _partner_index(shape: torch.Size, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload(np.roll(np.arange(shape[3]), shape[3] // 2), device).expand(shape)


def _rotation_function(family: Family) -> tuple[Any, str]:
    function = family.module.apply_rotary_pos_emb
    # The `kernels` package makes it a module, which unpickling looks up by name and so must stay.
    return (function, "forward") if isinstance(function, nn.Module) else (family.module, "apply_rotary_pos_emb")


def route(family: Family) -> None:
    """Wrap the function with which stock attention rotates, unless it is someone else's. No hook reaches it."""
    if not family.plain_rope:
        return
    owner, name = _rotation_function(family)
    if ERA.calls_rotation_function and origin.is_upstream(stock := getattr(owner, name)):
        installer.replace(owner, name, lambda _: installer.wrapper(stock, _rotate))


def unknown_rotation(family: Family) -> str | None:
    """A replacement of the family's rotation that may rely on the padded layout."""
    function = getattr(family.module, "apply_rotary_pos_emb", None)
    if function is None or isinstance(function, nn.Module) or parts.is_tokenwise(function):
        return None
    return "apply_rotary_pos_emb has been replaced"


def is_routed(family: Family) -> bool:
    return installer.is_ours(getattr(*_rotation_function(family))) and origin.is_upstream(family.module.rotate_half)


def attach(patch: Patch, base: nn.Module) -> None:
    """Put our module in where the family declares it equal, and the model's own computes what its config says."""
    module = child(base, patch.family.rotary)
    if isinstance(module, PatchedRotary | RotaryByLength):
        module.patch = patch
    elif module is None:
        return
    elif patch.family.plain_rope and (rope := equivalent_rope(module, shared=False)) is not None:
        setattr(base, patch.family.rotary, PatchedRotary(patch, module, rope))
    elif (length := scaled_from(module)) is not None:
        setattr(base, patch.family.rotary, RotaryByLength(patch, module, length))


def detach(family: Family, base: nn.Module) -> None:
    if isinstance(module := child(base, family.rotary), PatchedRotary | RotaryByLength):
        setattr(base, family.rotary, module.stock)


def depends_on_length(family: Family, base: Any) -> bool:
    """Whether this model's rotary scaling follows the sequence's length, and we keep that to each document."""
    if (module := child(base, family.rotary)) is not None:
        is_ours = isinstance(module, PatchedRotary)
        return bool(module.rope.depends_on_length) if is_ours else isinstance(module, RotaryByLength)
    attention = getattr(getattr(base, family.layers)[0], family.attention, None)
    rope = equivalent_rope(getattr(attention, family.rotary, None))
    return rope is not None and rope.depends_on_length


def document_lengths(real: Array, splits: Array, positions: Array) -> Array:
    """[B, S]: for each token, one more than the highest position in its document."""
    starts = splits.copy()
    starts[:, 0] = True
    ends = np.maximum.reduceat(np.where(real, positions, 0).ravel(), np.flatnonzero(starts)) + 1
    per_token: Array = ends[starts.cumsum() - 1].reshape(starts.shape)
    return per_token


def layer_angles(
    patch: Patch, module: nn.Module, plan: ModelPlan, x: Tensor, position_ids: Tensor | None, past: int, as_table: bool
) -> tuple[Tensor, ...]:
    """The cosines and sines of a layer that has a rotary module of its own, from checked ids.

    `as_table` asks for that module's table, long enough for those ids, and then the ids.
    """
    if plan.positions is None:  # They come from a custom loop or a hook, and have not been checked.
        ids = np.broadcast_to(np.arange(plan.real.shape[1]) + past, plan.real.shape)
        if position_ids is not None:
            given = fetch({"ids": require_position_ids(position_ids, *plan.real.shape)})["ids"]
            ids = patch.positions.on_array(
                np.broadcast_to(given, ids.shape), plan.real, MAX_POSITION, position_ids.device
            )
        plan.positions = ids.astype(np.int64)
        plan.document_lengths = document_lengths(plan.real, plan.splits, plan.positions)
    if as_table or (rope := equivalent_rope(module)) is None:
        positions, rows = upload(plan.positions, x.device), max(int(plan.positions.max()) + 1, plan.mask.keys.shape[1])
        return (*module(x, seq_len=rows), positions) if as_table else call_rotary(module, x, positions, rows)
    key, plan.angles = (rope, x.device, backends.compute_dtype(x.device, x.dtype)), plan.angles or {}
    if key not in plan.angles:
        lengths = None if plan.document_lengths is None else upload(plan.document_lengths, x.device)
        plan.angles[key] = rope._angles(upload(plan.positions, x.device), lengths, key[2])
    return plan.angles[key]
