"""Reading an attention mask in any of its spellings."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import INTEGERS, Array, first, place, require_tensor
from safeops.errors import MaskError


@dataclass(frozen=True, kw_only=True)
class Mask:
    """What a mask means, on the host."""

    keys: Array
    """[B, cached + S] bool: the real tokens."""
    segments: Array | None = None
    """Document numbers, if the mask gave them."""
    blocks: Array | None = None
    """[B, S] bool: where a block-diagonal 4-D mask begins each block after a row's first."""
    dense: Tensor | None = None
    """The 4-D mask itself, if it says more than that, or than causal plus padding."""
    is_4d: bool = False
    """Whether the mask spelt out each query's keys, which leaves no room for a sliding window."""
    is_binary: bool = True
    """Whether a cast to bool keeps its meaning."""
    is_given: bool = True


class MaskReader:
    """Checks a mask's shape at once, and its values once `wanted` has been fetched.

    The two steps let a caller fetch the mask together with its other small tensors.
    `capacity` is the width of a preallocated cache, which a mask may have instead of `past + length`.
    `heads` admits 4-D masks, and `finds_blocks` reads a square, block-diagonal one as documents.
    """

    def __init__(
        self,
        mask: object,
        batch: int,
        length: int,
        *,
        past: int = 0,
        capacity: int | None = None,
        heads: int | None = None,
        finds_blocks: bool = False,
        name: str = "attention_mask",
    ) -> None:
        self.name, self.batch, self.length, self.past = name, batch, length, past
        self.mask = None if mask is None else require_tensor(name, mask, MaskError)
        self.wanted: dict[str, Tensor] = {}
        if self.mask is None:
            return
        self._check_shape(tuple(self.mask.shape), capacity, heads)
        spellings = (torch.bool, *INTEGERS) if self.mask.ndim == 2 else (torch.bool,)
        if not (self.mask.is_floating_point() or self.mask.dtype in spellings):
            raise MaskError(
                f"{name} is {self.mask.ndim}-D with dtype {self.mask.dtype}.\n"
                "Pass a bool mask in which True means attend, or an additive float mask."
            )
        if self.mask.ndim == 2:
            self.wanted[name] = self.mask
        else:
            self.wanted = _summarize_4d(self.mask, length, past, finds_blocks and self.mask.shape[-1] == length)

    def _check_shape(self, shape: tuple[int, ...], capacity: int | None, heads: int | None) -> None:
        total = self.past + self.length
        came = f"{self.name} has shape {shape}"
        if len(shape) == 2:
            if shape[0] == self.batch and shape[1] in (total, capacity):
                return
            cached = f", after {self.past} in the cache" if self.past else ""
            raise MaskError(
                f"{came} but the input has {self.batch} rows of {self.length} tokens{cached}.\n"
                f"Pass one entry for each token, cached tokens included: shape {(self.batch, total)}."
            )
        if len(shape) != 4 or heads is None:
            hint = " A 4-D mask would select rows in the square of the length." if len(shape) == 4 else ""
            raise MaskError(
                f"{came} but must be 2-D.{hint}\n"
                f"Pass the tokenizer's padding mask, 1 for a token and 0 for padding: shape {(self.batch, total)}."
            )
        allowed = ((1, self.batch), (1, heads), (1, self.length), (total, capacity))
        if not all(size in sizes for size, sizes in zip(shape, allowed, strict=True)):
            raise MaskError(
                f"{came} but the input has {self.batch} rows of {self.length} queries and {total} keys.\n"
                f"Pass shape {(self.batch, 1, self.length, total)}, or the 2-D padding mask."
            )

    def read(self, host: dict[str, Array]) -> Mask:
        if self.mask is None:
            return Mask(keys=np.ones((self.batch, self.past + self.length), dtype=bool), is_given=False)
        if self.mask.ndim == 4:
            return self._read_4d(self.mask, host)
        values = host[self.name][:, : self.past + self.length]
        if values.dtype == bool or values.size == 0:
            return Mask(keys=values.astype(bool, copy=False))
        if self.mask.is_floating_point():
            return self._read_floats(values, torch.finfo(self.mask.dtype).min)
        return self._read_integers(values)

    def _read_integers(self, values: Array) -> Mask:
        keys = values != 0
        if values.min() >= 0 and values.max() <= 1:
            return Mask(keys=keys)
        step = values - np.pad(np.maximum.accumulate(values.astype(np.int64), axis=1)[:, :-1], ((0, 0), (1, 0)))
        self._refuse(
            values,
            keys & ((step < 0) | (step > 1)),
            "Use 1 for a token and 0 for padding, or number each row's documents from 1: (1, 1, 2, 2, 2, 0).",
        )
        return Mask(keys=keys, segments=values, is_binary=False)

    def _read_floats(self, values: Array, lowest: float) -> Mask:
        zero, blocked = values == 0, values <= lowest
        if zero.all():
            raise MaskError(
                f"{self.name} is a float mask of all 0, which is all padding if it is 0/1 and no padding if "
                "it is additive.\nPass a bool or integer mask."
            )
        additive = bool(blocked.any())
        self._refuse(
            values,
            ~(zero | (blocked if additive else values == 1)),
            "A float mask holds 1 for a token and 0 for padding, or, if additive, 0 for a token and -inf or "
            "the dtype's minimum for padding. Document numbers need an integer dtype.",
        )
        return Mask(keys=zero if additive else ~zero, is_binary=not additive)

    def _read_4d(self, mask: Tensor, host: dict[str, Array]) -> Mask:
        has_nan, zeros_and_ones, is_plain = host["mask_flags"]
        if has_nan:
            values = mask.detach().float().numpy(force=True)
            self._refuse(values, ~(values < np.inf), "An additive mask holds finite values and -inf.")
        if zeros_and_ones:
            raise MaskError(
                f"{self.name} is a 4-D float mask of 0 and 1, which would be added to the scores and hide "
                "nothing.\nPass mask.bool() if 1 means attend."
            )
        keys = np.broadcast_to(host["mask_keys" if is_plain else "mask_used"], (self.batch, self.past + self.length))
        blocks = None
        if is_plain and "mask_blocks" in host:
            starts = np.broadcast_to(host["mask_blocks"], keys.shape)
            blocks = starts & (starts.cumsum(1) > 1)
        blocks = blocks if blocks is not None and blocks.any() else None
        return Mask(keys=keys, blocks=blocks, dense=None if is_plain else mask, is_4d=True)

    def _refuse(self, values: Array, bad: Array, fix: str) -> None:
        if bad.any():
            at = first(bad)
            raise MaskError(f"{self.name} has {values[at]} at {place(at)}.\n{fix}")


def as_tensor(mask: Any) -> Any:
    """A flex attention `BlockMask` as the 4-D bool mask that it stands for. Anything else passes as it is."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is None or not isinstance(mask, flex.BlockMask):
        return mask
    *_, length, width = mask.shape
    device = mask.kv_indices.device
    rows, columns = (
        torch.arange(n, device=device) // size for n, size in zip((length, width), mask.BLOCK_SIZE, strict=True)
    )

    def spread(counts: Tensor, blocks: Tensor) -> Tensor:
        listed: Tensor = flex.BlockMask.from_kv_blocks(counts, blocks).to_dense().bool()
        return listed[..., rows[:, None], columns]

    # Only the partial blocks ask the mask's function.
    sees = spread(mask.kv_num_blocks, mask.kv_indices) & flex.create_mask(mask.mask_mod, *mask.shape, device=device)
    return sees if mask.full_kv_indices is None else sees | spread(mask.full_kv_num_blocks, mask.full_kv_indices)


def visible(mask: Tensor) -> Tensor:
    """Where a bool or additive mask lets a query see a key."""
    # Masks are also filled with -1e4, -1e9 or another dtype's minimum; all leave a weight of exactly 0.
    return mask if mask.dtype == torch.bool else mask > -9900


def _summarize_4d(mask: Tensor, length: int, past: int, finds_blocks: bool) -> dict[str, Tensor]:
    """Reduce a 4-D mask on its device, since it is too large to fetch."""
    sees = visible(mask)
    has_nan = zeros_and_ones = has_bias = sees.new_zeros(())
    if mask.is_floating_point():
        zero, one = mask == 0, mask == 1
        has_nan = ~(mask < torch.inf).all()
        zeros_and_ones = one.any() & (zero | one).all()
        has_bias = sees.new_ones(()) if mask.requires_grad else (sees & ~zero).any()
    total, width = past + length, mask.shape[-1]
    sees = sees.expand(-1, -1, length, -1)
    column = torch.arange(width, device=mask.device)
    causal = column <= column[past:total, None]
    # Mask builders treat a padded query in three ways: like any other, as seeing nothing, or, to keep
    # its softmax finite, as seeing everything.
    sees_nothing = ~sees.any(-1)
    opened = sees.all(-1) & ~causal.all(-1)
    keys = (sees & ~opened[..., None]).any(2).any(1)
    expected, blocks = causal & keys[:, None, None], {}
    if finds_blocks:  # One begins at each real token that sees none before itself.
        starts = blocks["mask_blocks"] = keys & (sees[:, 0].byte().argmax(-1) == column)
        numbers = starts.cumsum(1)[:, None]
        expected &= numbers[..., None] == numbers[:, :, None]
    as_causal = (sees == expected).all(-1)
    padded = ~keys[:, None, past:total]
    is_plain = (as_causal | (padded & (sees_nothing | opened))).all() & ~has_bias
    # Under any other mask, padding is a token that sees nothing and that nothing sees.
    used = sees.any(2).any(1)[:, :total]
    used[:, past:] |= sees.any(-1).any(1)
    flags = torch.stack((has_nan, zeros_and_ones, is_plain))
    return {"mask_flags": flags, "mask_keys": keys[:, :total], "mask_used": used, **blocks}
