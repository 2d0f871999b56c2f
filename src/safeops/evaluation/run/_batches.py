"""Batches under a token budget that shrinks when memory runs out, and grows back."""

import ctypes
import gc
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from safeops.errors import InsufficientMemoryError
from safeops.evaluation._queue import Queue

Result = TypeVar("Result")

WINDOW = 4096
"""Rows that are sorted together, so that a long run finishes its rows roughly in order."""

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed", "std::bad_alloc")


@dataclass(frozen=True, kw_only=True)
class Task(Generic[Result]):
    name: str
    rows: Sequence[int]
    compute: Callable[[Queue], Iterator[dict[int, Result]]]
    """Runs one batch, which takes rows from the queue, and gives results as they come."""
    cost: Callable[[int], int]
    """A row's tokens."""
    kind: Callable[[int], Hashable]
    """Only rows of one kind share a batch."""
    budget: int
    arrange: Callable[[list[int]], list[int]] = list
    """Puts rows of one kind, sorted by cost, in the order in which they are to run."""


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
        for rows in groups.values():
            queue = Queue(task.arrange(rows), task.cost, budget)
            while queue.waiting:
                try:
                    for done in task.compute(queue):
                        queue.finish(done)
                        _release_free_memory()
                        yield done
                        successes += 1
                        if successes % 4 == 0:
                            queue.budget = min(queue.budget * 3 // 2 + 1, task.budget)
                    failure = None
                except Exception as error:
                    if not _is_out_of_memory(error):
                        raise
                    failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
                queue.put_back()
                if failure is not None:
                    _shrink(queue, failure)
                    successes = 0
            budget = queue.budget


def _shrink(queue: Queue, failure: str) -> None:
    # The failed attempt's tensors went with its traceback; now give their memory back.
    gc.collect()
    torch.cuda.empty_cache()
    if not (half := len(queue.batch) // 2):
        raise InsufficientMemoryError(
            f"Row {queue.batch[0]} does not fit in memory even alone ({failure}).\n"
            "Shorten it, lower max_new_tokens or num_beams, use a smaller dtype, or free memory."
        )
    queue.budget = half * sorted(map(queue.cost, queue.batch))[half - 1]
