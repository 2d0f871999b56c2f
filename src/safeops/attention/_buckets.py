"""Sorting sequences into buckets, each of which is one rectangular batch for SDPA."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safeops._core.checks import Array
from safeops.attention._request import MAX_SEQUENCES
from safeops.padding import SequenceLayout
from safeops.padding.internal import RowIndex

_WORTH_A_CALL = 2**16
"""The scores that a further bucket must save to pay for its launches."""
_FREE_SLOTS = 4096
"""Padding that is too little to matter, however few the tokens."""


class Bucket(NamedTuple):
    """Rows of `past + length` keys, of which the last `length` are the queries' own.

    A shorter sequence has padding before its past and after its queries. In cross-attention a past may be negative.
    """

    rows: int
    length: int
    past: int
    pads_queries: bool = False
    pads_past: bool = False

    @property
    def width(self) -> int:
        return self.past + self.length


@dataclass(frozen=True)
class Buckets:
    shapes: list[Bucket]
    slots: tuple[RowIndex, RowIndex] | None
    """Each query's and each key's place in the buckets laid end to end, unless they lie so already."""


def arrange(queries: SequenceLayout, keys: SequenceLayout, calls: int | None) -> Buckets:
    """One bucket for each length or, given `calls`, that many padded ones, and more only to bound the padding."""
    lengths = np.array(queries.lengths)
    sizes = np.stack((lengths, np.array(keys.lengths) - lengths), 1)
    present = np.flatnonzero(sizes.any(1))
    in_place = _runs(present, sizes)
    if calls is None:
        by_length = _runs(present[np.lexsort(sizes[present].T)], sizes)
        # Sorting copies q, k, v and the output, which pays only if it saves many calls.
        groups = in_place if len(in_place) <= 2 * len(by_length) + 8 else by_length
    else:
        groups = in_place if len(in_place) <= calls else _padded(present, sizes, calls)
    parts = [group[start : start + MAX_SEQUENCES] for group in groups for start in range(0, len(group), MAX_SEQUENCES)]
    shapes = [_bucket(sizes[part]) for part in parts]
    return Buckets(shapes, None if groups is in_place else _slots(np.concatenate(parts), shapes, sizes))


def _bucket(sizes: Array) -> Bucket:
    longest = sizes.max(0)
    return Bucket(len(sizes), *longest.tolist(), *(sizes.min(0) < longest).tolist())


def _runs(members: Array, sizes: Array) -> list[Array]:
    return np.split(members, np.flatnonzero(np.diff(sizes[members], axis=0).any(1)) + 1)


def _padded(members: Array, sizes: Array, calls: int) -> list[Array]:
    """Start from one bucket, and make the best cut for as long as it pays."""
    groups, most_slots = [members], 2 * _cost(1, sizes)[1].sum() + _FREE_SLOTS
    while True:
        is_wasteful = bool(sum(_cost(len(group), sizes[group].max(0))[1] for group in groups) > most_slots)
        if len(groups) >= calls and not is_wasteful:
            return groups
        cuts = (
            (saved, n, halves) for n, group in enumerate(groups) for saved, halves in _cuts(group, sizes, is_wasteful)
        )
        saved, n, halves = max(cuts, key=lambda cut: cut[0], default=(0, 0, []))
        if saved < _WORTH_A_CALL and not is_wasteful:
            return groups
        groups[n : n + 1] = halves


def _cost(count: Array | int, sizes: Array) -> tuple[Array, Array]:
    """The scores, and the slots for queries and keys, of buckets with these lengths and pasts."""
    length, width = sizes[..., 0], sizes.sum(-1)
    return count * length * width, count * (length + width)


def _cuts(members: Array, sizes: Array, by_slots: bool) -> Iterator[tuple[int, list[Array]]]:
    """The best cut by length and the best by past, with the scores or slots that each saves."""
    for key in sizes[members].T:
        if key.min() < key.max():
            order, counts = members[key.argsort(kind="stable")], np.arange(1, len(members) + 1)
            heads, tails = (_cost(counts, np.maximum.accumulate(sizes[x]))[by_slots] for x in (order, order[::-1]))
            remaining = heads[:-1] + tails[-2::-1]
            yield int(heads[-1] - remaining.min()), np.split(order, [remaining.argmin() + 1])


def _slots(order: Array, shapes: list[Bucket], sizes: Array) -> tuple[RowIndex, RowIndex]:
    counts = [bucket.rows for bucket in shapes]
    length, past = np.repeat([(bucket.length, bucket.past) for bucket in shapes], counts, 0).T
    found = []
    for room, before, tokens in ((length, 0, sizes[:, 0]), (past + length, past - sizes[order, 1], sizes.sum(1))):
        starts = np.zeros(len(sizes), dtype=np.int64)
        starts[order] = room.cumsum() - room + before
        shifts = np.repeat(starts - (tokens.cumsum() - tokens), tokens)
        found.append(RowIndex(np.arange(len(shifts)) + shifts, int(room.sum())))
    return found[0], found[1]
