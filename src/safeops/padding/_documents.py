"""Where packed documents begin, from whichever marks the caller gave."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from safeops._core.checks import Array, first, place, require_integers
from safeops.errors import MaskError, PositionError
from safeops.padding._masks import Mask

MAX_TOKENS = 2**31 - 1
"""GPU attention kernels count tokens in int32."""
MAX_POSITION = 2**24
"""From here on, float32 gives neighbouring positions the same angle."""
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")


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


def offsets_wanted(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: require_offsets(name, arguments[name]) for name in _OFFSETS if arguments.get(name) is not None}


def read_given_offsets(host: Mapping[str, Array]) -> Array | None:
    given = [read_offsets(name, host[name]) for name in _OFFSETS if name in host]
    if len(given) == 2 and not np.array_equal(given[0], given[1]):
        raise MaskError("cu_seq_lens_q and cu_seq_lens_k differ.\nPass the same offsets for both.")
    return given[0] if given else None


def find_splits(mask: Mask, length: int, *, offsets: Array | None = None, positions: Array | None = None) -> Array:
    """[B, S] bool: those of the last `length` tokens that begin a document other than their row's first.

    This is the one definition of a document. Position ids mark one only when nothing else does. An id out of range
    marks nothing, and neither does anything beside a 4-D mask that says more than causal plus padding.
    """
    if mask.blocks is not None:
        return mask.blocks
    new = slice(mask.keys.shape[1] - length, None)
    real = mask.keys[:, new]
    restarts, falls = np.zeros(real.shape, dtype=bool), np.zeros(real.shape, dtype=bool)
    if mask.dense is not None or (length == 1 and offsets is None):
        return restarts
    marks = {}
    if offsets is not None:
        marks["cu_seq_lens"] = _changes(real, _numbers_from_offsets(real, offsets))
    if mask.segments is not None:
        marks["the segment mask"] = _changes(real, mask.segments[:, new])
    if len(marks) == 2:
        _refuse_contradiction(np.logical_xor(*marks.values()), "cu_seq_lens and the segment mask")
    if positions is not None and real.size:
        positions = np.broadcast_to(positions, real.shape)
        counted = real & (positions >= 0) & (positions < MAX_POSITION)
        follows, before, now = _neighbours(counted, positions)
        firsts = np.take_along_axis(positions, counted.argmax(1)[:, None], 1)[follows // length, 0]
        restarts.flat[follows], falls.flat[follows] = (now == 0) | ((now < before) & (now <= firsts)), now < before
    if marks:
        name, splits = marks.popitem()
        # Ids that count on across documents are fine; ids that restart inside one are not.
        _refuse_contradiction(restarts & ~splits, f"position_ids and {name}")
        return splits
    if not mask.is_given:  # Then transformers too starts a document wherever ids fall.
        return restarts | falls
    if not mask.is_4d and positions is not None and (unclear := falls & ~restarts).any():
        at = first(unclear)
        raise MaskError(
            f"position_ids fall to {positions[at]} at {place(at)}, but not back to the row's start. That may begin a "
            "document, or a branch that sees the tokens before it.\nMark the documents with cu_seq_lens_q and "
            "cu_seq_lens_k, or say what each token sees with a 4-D mask."
        )
    return restarts


def _neighbours(real: Array, values: Array) -> tuple[Array, Array, Array]:
    """Real tokens with an earlier real token in their row: flat indices, that token's value, their own."""
    tokens = np.flatnonzero(real)
    row = tokens // max(real.shape[1], 1)
    same_row = row[1:] == row[:-1]
    found = np.broadcast_to(values, real.shape)[real]
    return tokens[1:][same_row], found[:-1][same_row], found[1:][same_row]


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
    document = np.searchsorted(offsets, counted, side="right")
    row = tokens // real.shape[1]
    if (crosses := (row[1:] != row[:-1]) & (document[1:] == document[:-1])).any():
        raise MaskError(
            f"cu_seq_lens has a document that runs on into row {row[1:][crosses][0]}.\n"
            f"Count over the flattened batch, with a boundary every {real.shape[1]} positions."
        )
    numbers = np.zeros(real.shape, dtype=np.int64)
    numbers[real] = document
    return numbers


def _refuse_contradiction(bad: Array, names: str) -> None:
    if bad.any():
        raise MaskError(
            f"{names} disagree on whether a document starts at {place(first(bad))}.\n"
            "Build them from the same lengths, or pass only one."
        )
