"""Where packed documents begin, from whichever marks the caller gave."""

import numpy as np
from torch import Tensor

from safeops._core.checks import Array, first, place, require_integers
from safeops.errors import MaskError, PositionError

MAX_TOKENS = 2**31 - 1
"""GPU attention kernels count tokens in int32."""


def require_position_ids(position_ids: object, batch: int, length: int) -> Tensor:
    ids = require_integers("position_ids", position_ids, PositionError)
    if ids.shape not in ((batch, length), (1, length)):
        raise PositionError(
            f"position_ids has shape {tuple(ids.shape)} but the input has {batch} rows of {length} tokens.\n"
            f"Pass one id for each new token: shape {(batch, length)} or {(1, length)}."
        )
    return ids


def require_offsets(name: str, cu_seqlens: object) -> Tensor:
    offsets = require_integers(name, cu_seqlens, MaskError)
    if offsets.ndim != 1 or len(offsets) == 0:
        raise MaskError(f"{name} has shape {tuple(offsets.shape)}.\nPass 1-D offsets, such as (0, 3, 8).")
    return offsets


def read_offsets(name: str, offsets: Array) -> Array:
    """Cumulative lengths as int64, checked to start at 0 and never fall."""
    offsets = offsets.astype(np.int64)
    bad = np.append(offsets[0] != 0, offsets[1:] < offsets[:-1]) | (offsets > MAX_TOKENS)
    if bad.any():
        at = first(bad)
        raise MaskError(
            f"{name} has {offsets[at]} at {place(at)}.\n"
            f"Pass cumulative lengths that start at 0, never fall and stay within {MAX_TOKENS}: "
            "(0, 3, 8) for sequences of 3 and 5 tokens."
        )
    return offsets


def find_splits(
    real: Array,
    *,
    segments: Array | None = None,
    offsets: Array | None = None,
    positions: Array | None = None,
    trusted: Array | None = None,
) -> Array:
    """[B, S] bool: the real tokens that begin a document other than their row's first.

    Position ids mark documents only when nothing else does, and only where they are `trusted`.
    """
    marks = {}
    if offsets is not None:
        marks["cu_seq_lens"] = _changes(real, _numbers_from_offsets(real, offsets))
    if segments is not None:
        marks["the segment mask"] = _changes(real, segments)
    if len(marks) == 2:
        _refuse_contradiction(np.logical_xor(*marks.values()), "cu_seq_lens and the segment mask")
    restarts = np.zeros(real.shape, dtype=bool)
    if positions is not None:
        follows, before, now = _neighbours(real if trusted is None else real & trusted, positions)
        restarts.flat[follows] = (now < before) | (now == 0)
    if not marks:
        return restarts
    name, splits = marks.popitem()
    # Ids that count on across documents are fine; ids that restart inside one are not.
    _refuse_contradiction(restarts & ~splits, f"position_ids and {name}")
    return splits


def _neighbours(real: Array, values: Array) -> tuple[Array, Array, Array]:
    """Real tokens with an earlier real token in their row: flat indices, that token's value, their own."""
    tokens = np.flatnonzero(real)
    row = tokens // max(real.shape[1], 1)
    same_row = row[1:] == row[:-1]
    own = np.broadcast_to(values, real.shape)[real]
    return tokens[1:][same_row], own[:-1][same_row], own[1:][same_row]


def _changes(real: Array, numbers: Array) -> Array:
    follows, before, now = _neighbours(real, numbers)
    changes = np.zeros(real.shape, dtype=bool)
    changes.flat[follows] = now != before
    return changes


def _numbers_from_offsets(real: Array, offsets: Array) -> Array:
    tokens = np.flatnonzero(real)
    end = offsets[-1]
    if end == len(tokens):  # As flash-attn counts: real tokens only.
        counted = np.arange(len(tokens))
    elif tokens.max(initial=-1) < end <= real.size:
        counted = tokens
    else:
        raise MaskError(
            f"cu_seq_lens ends at {end} but the batch has {real.size} positions, {len(tokens)} of them real.\n"
            f"Count over the flattened batch, so that it ends at {real.size}."
        )
    own = np.searchsorted(offsets, counted, side="right")
    row = tokens // real.shape[1]
    if (crosses := (row[1:] != row[:-1]) & (own[1:] == own[:-1])).any():
        raise MaskError(
            f"cu_seq_lens has a document that runs on into row {row[1:][crosses][0]}.\n"
            f"Count over the flattened batch, with a boundary every {real.shape[1]} positions."
        )
    numbers = np.zeros(real.shape, dtype=np.int64)
    numbers[real] = own
    return numbers


def _refuse_contradiction(bad: Array, names: str) -> None:
    if bad.any():
        raise MaskError(
            f"{names} disagree on whether a document starts at {place(first(bad))}.\n"
            "Build them from the same lengths, or pass only one."
        )
