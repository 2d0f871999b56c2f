"""The position check."""

import warnings
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.checks import (
    Array,
    fetch,
    first,
    in_range,
    place,
    require_count,
    require_integers,
    upload,
)
from safeops._core.torch_private import never_compiled
from safeops._core.transforms import is_vmapped, map_samples
from safeops.errors import InputError, PositionError
from safeops.padding.internal import MAX_POSITION, MaskReader, require_position_ids

OnInvalid = Literal["raise", "clamp"]


class PositionCheck:
    """One owner's policy for bad ids. It remembers only whether it has warned."""

    def __init__(self, on_invalid: str) -> None:
        if on_invalid not in ("raise", "clamp"):
            raise InputError(f'on_invalid_position is {on_invalid!r}. Pass "raise" or "clamp".')
        self.on_invalid = on_invalid
        self._warned = False

    def __call__(self, ids: Tensor, limit: int | None, mask: Tensor | None = None, table: str = "") -> Tensor:
        """Ids that are safe to look up: `ids` itself if all are in range."""
        bound = MAX_POSITION if limit is None else min(limit, MAX_POSITION)
        if backends.is_compiling():
            checked: Tensor = torch.ops.safeops.check_positions(ids, bound, mask, table, self.on_invalid)
            return checked
        if is_vmapped(ids, mask):
            return map_samples(lambda x: [self(x["ids"], limit, x["mask"], table).clone()], {"ids": ids, "mask": mask})[
                0
            ]
        return self._check(ids, bound, mask, table)

    @never_compiled
    def _check(self, ids: Tensor, limit: int, mask: Tensor | None, table: str) -> Tensor:
        if mask is None:
            if in_range(ids, limit):
                return ids
            values, real = fetch({"ids": ids})["ids"], None
        else:
            length = ids.shape[-1]
            batch, width = mask.shape if isinstance(mask, Tensor) and mask.ndim == 2 else (len(ids), length)
            reader = MaskReader(mask, batch, width, name="mask")
            require_position_ids(ids, batch, min(length, width))
            host = fetch({**reader.wanted, "ids": ids})
            values, real = host["ids"], reader.read(host).keys[:, width - length :]
            if len(values) < batch:
                real = np.asarray(real.any(0, keepdims=True))
        mended = self.on_array(values, real, limit, ids.device, table)
        return ids if mended is values else upload(mended, ids.device).to(ids.dtype)

    def on_array(self, ids: Array, real: Array | None, limit: int, device: torch.device, table: str = "") -> Array:
        """The same for fetched ids. A bad id under padding becomes 0."""
        bad = (ids < 0) | (ids >= limit)
        if not bad.any():
            return ids
        counted = bad if real is None else bad & real
        if counted.any():
            at = first(counted)
            found = f"position_ids has {ids[at]} at {place(at)} on {device}, {_limit_text(limit, table)}."
            if self.on_invalid == "raise":
                raise PositionError(f"{found}\n{_likely_cause(int(ids[at]), limit)}")
            if not self._warned:
                self._warned = True
                count = f"Clamped {counted.sum()} of {ids.size} position ids, which changes the result"
                warnings.warn(f"{count}: {found}", RuntimeWarning, stacklevel=2)
        return np.where(bad & ~counted, 0, ids.astype(np.int64).clip(0, limit - 1))


def _limit_text(limit: int, table: str) -> str:
    if limit == MAX_POSITION:
        reason = "where float32 stops counting"
    else:
        reason = f"the length of {table}" if table else "the given limit"
    return f"but ids must be at least 0 and below {limit}, {reason}"


def _likely_cause(value: int, limit: int) -> str:
    if value == -1:
        return (
            "This is likely cumsum(mask) - 1 on padding. Pass the attention mask too, or set those ids to 0 "
            "with position_ids.masked_fill(mask == 0, 0)."
        )
    if abs(value) >= MAX_POSITION:
        return (
            "This is likely uninitialised memory or a corrupt copy between GPUs (PCIe ACS, IOMMU). "
            "Check the ids where they are made, and try the model on one device."
        )
    if value < 0:
        return "This is likely a padding value such as -100, or a wrong cache offset. Count positions from 0."
    return (
        f"The input, with any cached tokens, is likely longer than {limit}, or the table was cut to the key "
        "length. Shorten the input, or compute the angles from the ids with safeops.rope.RotaryEmbedding."
    )


def require_id_rows(position_ids: object) -> Tensor:
    ids = require_integers("position_ids", position_ids, PositionError)
    if ids.ndim != 2:
        raise PositionError(f"position_ids has shape {tuple(ids.shape)}.\nPass shape (B, S) or (1, S).")
    return ids


def check_position_ids(
    position_ids: Tensor,
    *,
    limit: int | None = None,
    mask: Tensor | None = None,
    on_invalid_position: OnInvalid = "raise",
) -> Tensor:
    """Return ids that are safe to look up, or raise PositionError. Costs one host sync.

    Args:
        position_ids: Integer ids of shape (B, S) or (1, S). They are never modified.
        limit: The first invalid id, such as a table's length. It is never above 2**24.
        mask: The 2-D attention mask, which may also cover cached tokens. Only real tokens count, and a
            bad id under padding is replaced by 0.
        on_invalid_position: "clamp" moves a bad id into range and warns.

    Examples:
        >>> mask = torch.tensor([[0, 1, 1]])
        >>> check_position_ids(mask.cumsum(1) - 1, mask=mask)
        tensor([[0, 0, 1]])
    """
    if limit is not None:
        limit = require_count("limit", limit, 1)
    return PositionCheck(on_invalid_position)(require_id_rows(position_ids), limit, mask)


if backends.HAS_CUSTOM_OPS:
    # As an operator whose result is used, the check stays in a compiled graph without breaking it.
    @torch.library.custom_op("safeops::check_positions", mutates_args=(), **backends.READS_ON_HOST)
    def _check_positions(ids: Tensor, limit: int, mask: Tensor | None, table: str, on_invalid: str) -> Tensor:
        return PositionCheck(on_invalid)._check(ids, limit, mask, table).clone(memory_format=torch.contiguous_format)

    @_check_positions.register_fake
    def _fake(ids: Tensor, limit: int, mask: Tensor | None, table: str, on_invalid: str) -> Tensor:
        return ids.new_empty(ids.shape)
