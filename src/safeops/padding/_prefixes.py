"""Sequences that begin alike: which of their tokens are distinct, and which are copies of those."""

import functools
import itertools

import numpy as np

from safeops._core.checks import Array
from safeops.padding._layout import SequenceLayout
from safeops.padding._rows import RepeatedRows


class SharedPrefixes:
    """The first `shared[n]` tokens of sequence n are those of the sequence before it in `order`.

    Its others are distinct, and keep the order that they have in the batch.
    """

    def __init__(self, given: SequenceLayout, order: Array, shared: Array) -> None:
        self.given, self.order, self.shared = given, order, shared
        self._lengths = np.diff(given._offsets).astype(np.int64)
        self._has_new_tokens = shared < self._lengths

    @classmethod
    def find(cls, given: SequenceLayout, ids: Array, positions: Array) -> "SharedPrefixes":
        """From [B, S] ids and positions, which must fit int32 at real tokens."""
        real = np.ones(given.shape, dtype=bool) if given._real is None else given._real
        marks = [ids[real], np.broadcast_to(positions, real.shape)[real]]
        if given._has_holes:  # A window counts them, whatever the positions say.
            columns = given._rows.rows
            marks.append(columns - np.repeat(columns.take(given._offsets[:-1], mode="clip"), given.lengths))
        words = np.stack(marks, 1, dtype=np.int32, casting="unsafe").ravel()
        bounds = given._offsets.astype(np.int64) * len(marks)
        # Sorted as strings, a sequence shares no more with any earlier one than with its neighbour.
        texts = [words[start:end].tobytes() for start, end in itertools.pairwise(bounds.tolist())]
        order = np.array(sorted(range(len(texts)), key=texts.__getitem__), dtype=np.int64)
        starts, sizes, shared = bounds[order], np.diff(bounds)[order], np.zeros_like(order)
        shared[order[1:]] = _common(words, starts[:-1], starts[1:], np.minimum(sizes[:-1], sizes[1:])) // len(marks)
        return cls(given, order, shared)

    def work(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The tokens, and the scores of causal attention: as given, and with each prefix computed once."""
        (tokens, scores), saved = ((int(n.sum()), int((n * (n + 1)).sum()) // 2) for n in (self._lengths, self.shared))
        return (tokens, scores), (tokens - saved[0], scores - saved[1])

    @functools.cached_property
    def queries(self) -> SequenceLayout:
        """The distinct tokens. A sequence that has none is left out, here and in `keys`."""
        return self._layout(self._lengths - self.shared, self._is_distinct)

    @functools.cached_property
    def keys(self) -> SequenceLayout:
        return self._layout(self._lengths, np.repeat(self._has_new_tokens, self._lengths))

    @functools.cached_property
    def key_rows(self) -> RepeatedRows:
        """From the distinct tokens to those of `keys`."""
        return RepeatedRows(self.sources[np.repeat(self._has_new_tokens, self._lengths)], self.queries.num_tokens)

    @functools.cached_property
    def sources(self) -> Array:
        """For each given token, the number of the distinct one that stands for it."""
        sources: Array = self._is_distinct.cumsum() - 1
        starts, counts = self.given._offsets[self.order].tolist(), self.shared[self.order].tolist()
        for before, start, count in zip(starts, starts[1:], counts[1:], strict=False):
            sources[start : start + count] = sources[before : before + count]
        return sources

    @functools.cached_property
    def _is_distinct(self) -> Array:
        runs = np.stack((self.shared, self._lengths - self.shared), 1)
        return np.repeat(np.tile([False, True], len(runs)), runs.ravel())

    def _layout(self, lengths: Array, chosen: Array) -> SequenceLayout:
        real = np.zeros(self.given.shape, dtype=bool)
        real.ravel()[self.given._rows.rows] = chosen
        return SequenceLayout(lengths[self._has_new_tokens], real, self.given._device)


def _common(words: Array, first: Array, second: Array, limit: Array) -> Array:
    """For how many words, up to `limit`, each pair of starts agrees. It reads about twice as far as they do."""
    common, open_pairs, done, step = limit.copy(), np.flatnonzero(limit), 0, 16
    while len(open_pairs):
        ahead = np.arange(done, done + step)
        ours, theirs = (words.take(starts[open_pairs, None] + ahead, mode="clip") for starts in (first, second))
        differs = ours != theirs
        has_ended = differs.any(1)
        common[open_pairs[has_ended]] = done + differs[has_ended].argmax(1)
        done, step = done + step, 2 * step
        open_pairs = open_pairs[~has_ended & (limit[open_pairs] > done)]
    return np.minimum(common, limit)
