"""Finding out whether a `compute_metrics` was written for logits, by calling it on a tiny made-up input."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from safeops._core.checks import Array

_WIDTH = 5

Call = Callable[[Array, Array], Any]
"""Takes predictions and labels."""


def reads_logits(call: Call, tokens: Sequence[int], vocabulary: int, answers: Array, labels: Array) -> bool:
    """The made-up rows hold one of the two `tokens` each, so a shift changes nothing.

    `answers` and `labels` are those of the data, as a model that is always right would give them.
    """

    def outcome(predictions: Array, labels: Array) -> Array | None:
        try:
            with np.errstate(all="ignore"):
                return np.array(list(_numbers(call(predictions.copy(), labels.copy()))), float)
        except Exception:  # It is the user's function, on an input that it may not be meant for.
            return None

    def one_hot(ids: Array) -> Array:
        return np.array(ids[..., None] == np.arange(size), np.float32)

    # A function that holds the references itself may take only as many rows as there are.
    for count, size in ((2, vocabulary), (len(labels), max(tokens) + 1)):
        if count * size * _WIDTH > 2**26:
            break
        ids = np.resize(tokens, count)[:, None].repeat(_WIDTH, 1)
        on_logits, on_ids, wrong = outcome(one_hot(ids), ids), outcome(ids, ids), np.full_like(ids, tokens[1])
        if on_logits is None and on_ids is None:
            continue
        if on_logits is None or on_ids is None:
            return on_ids is None
        if not _equal(on_logits, on_ids):
            # A count of ids also runs on logits. A score of logits follows the likeliest token, and ignores an offset.
            follows = not _equal(on_logits, outcome(one_hot(wrong), ids))
            if follows and _equal(on_logits, outcome(one_hot(ids) + 2, ids)):
                return True
        if not on_ids.size or not _equal(on_ids, outcome(wrong, ids)):
            return False
        break
    # No result has told, so see what it does with the ids.
    telling, misused = _telling(answers)
    with contextlib.suppress(Exception):
        call(telling, labels)
    return bool(misused)


def _telling(ids: Array) -> tuple[Array, set[int]]:
    """The ids as objects, which outlast `np.asarray`, and a set of those since ranked or taken for real numbers."""
    misused: set[int] = set()

    class Id(int):
        def __gt__(self, other: int) -> bool:
            if isinstance(other, Id):
                misused.add(self)
            return super().__gt__(other)

        def __float__(self) -> float:
            misused.add(self)
            return super().__float__()

        def exp(self) -> float:
            """What `np.exp` calls."""
            return float(np.exp(float(self)))

    distinct, places = np.unique(ids, return_inverse=True)
    return np.array([Id(token) for token in distinct], object)[places].reshape(ids.shape), misused


def _equal(first: Array, second: Array | None) -> bool:
    return second is not None and first.shape == second.shape and np.allclose(first, second, 1e-4, equal_nan=True)


def _numbers(value: Any) -> Iterator[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value
