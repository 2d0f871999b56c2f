"""Batches under a token budget that shrinks when memory runs out, and grows back."""

import ctypes
import gc
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from safeops.errors import InsufficientMemoryError

Result = TypeVar("Result")

WINDOW = 4096
"""Rows that are sorted together, so that a long run finishes its rows roughly in order."""

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "std::bad_alloc")


@dataclass(frozen=True, kw_only=True)
class Task(Generic[Result]):
    name: str
    rows: Sequence[int]
    compute: Callable[[list[int], bool], Sequence[Result | None]]
    """Told that another batch follows, it may give None for a few slow rows, which then start again with that."""
    cost: Callable[[int], int]
    """A row's tokens. A batch costs its longest row's, times its rows."""
    kind: Callable[[int], Hashable]
    """Only rows of one kind share a batch."""
    budget: int


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY)


def _release_free_memory() -> None:
    """glibc keeps the holes that a growing cache leaves, so a long run's peak would creep up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def batches(task: Task[Result], rank: int, ranks: int) -> Iterator[dict[int, Result]]:
    """The results of this rank's share of the rows, one batch at a time."""
    budget, successes = task.budget, 0
    for start in range(0, len(task.rows), WINDOW * ranks):
        groups: dict[Hashable, list[int]] = {}
        for row in sorted(task.rows[start : start + WINDOW * ranks], key=task.cost)[rank::ranks]:
            groups.setdefault(task.kind(row), []).append(row)
        for waiting in groups.values():
            while waiting:
                size = 1
                while size < len(waiting) and (size + 1) * task.cost(waiting[size]) <= budget:
                    size += 1
                results, failure = _attempt(task, waiting[:size], size < len(waiting))
                if results is not None:
                    done = {row: own for row, own in zip(waiting[:size], results, strict=True) if own is not None}
                    waiting[:size] = [row for row in waiting[:size] if row not in done]
                    _release_free_memory()
                    yield done
                    successes += 1
                    if successes % 4 == 0:
                        budget = min(budget * 3 // 2 + 1, task.budget)
                    continue
                # The failed attempt's tensors went with its traceback; now give their memory back.
                gc.collect()
                torch.cuda.empty_cache()
                if size == 1:
                    raise InsufficientMemoryError(
                        f"Row {waiting[0]} does not fit in memory even alone ({failure}).\n"
                        "Shorten it, lower max_new_tokens or num_beams, use a smaller dtype, or free memory."
                    )
                budget, successes = size // 2 * task.cost(waiting[size // 2 - 1]), 0


def _attempt(task: Task[Result], rows: list[int], more: bool) -> tuple[Sequence[Result | None] | None, str]:
    try:
        return task.compute(rows, more), ""
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        return None, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
