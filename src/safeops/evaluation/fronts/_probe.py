"""Finding out whether a `compute_metrics` was written for logits, by calling it on a tiny made-up input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from safeops._core.checks import Array

_WIDTH = 5


def reads_logits(call: Callable[[Array, Array], Any], tokens: Sequence[int], vocabulary: int, rows: int) -> bool:
    """`call` takes predictions and labels. Those are rows of one of the two `tokens`, so a shift changes nothing."""

    def outcome(predictions: Array) -> Array | None:
        try:
            with np.errstate(all="ignore"):
                return np.array(list(_numbers(call(predictions.copy(), ids.copy()))), float)
        except Exception:  # It is the user's function, on an input that it may not be meant for.
            return None

    def one_hot(ids: Array) -> Array:
        return np.array(ids[..., None] == np.arange(size), np.float32)

    # A function that holds the references itself may take only as many rows as there are.
    for count, size in ((2, vocabulary), (rows, max(tokens) + 1)):
        if count * size * _WIDTH > 2**26:
            break
        ids = np.resize(tokens, count)[:, None].repeat(_WIDTH, 1)
        on_logits, on_ids = outcome(one_hot(ids)), outcome(ids)
        if on_logits is None and on_ids is None:
            continue
        if on_logits is None or on_ids is None or _equal(on_logits, on_ids):
            return on_ids is None
        # A count of ids also runs on logits. A score of logits follows the likeliest token, and ignores an offset.
        wrong = np.full_like(ids, tokens[1])
        return not _equal(on_logits, outcome(one_hot(wrong))) and _equal(on_logits, outcome(one_hot(ids) + 2))
    return False


def _equal(first: Array, second: Array | None) -> bool:
    return second is not None and first.shape == second.shape and np.allclose(first, second, 1e-4, equal_nan=True)


def _numbers(value: Any) -> Iterator[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value
