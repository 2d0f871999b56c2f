"""Threads for serial kernels.

Numba's own threading layers abort in a forked worker or under two callers, and `ThreadPoolExecutor` takes no work
once the main thread has ended.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_Task = tuple[Callable[[], Any], Future[Any]]


class _Worker(threading.Thread):
    """Its own torch calls are serial, so that a tile stays in one core's cache."""

    def __init__(self) -> None:
        super().__init__(name="safeops", daemon=True)
        self.tasks: SimpleQueue[_Task] = SimpleQueue()

    def submit(self, function: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self.tasks.put((function, future))
        return future

    def run(self) -> None:
        while True:
            function, future = self.tasks.get()
            try:
                finish = functools.partial(future.set_result, function())
            except BaseException as error:
                finish = functools.partial(future.set_exception, error)
            del function, future  # Before the caller goes on: they hold its tensors.
            finish()
            del finish


@functools.cache
def _worker(number: int, process: int) -> _Worker:
    threads, worker = torch.get_num_threads(), _Worker()
    worker.start()
    worker.submit(torch.get_num_threads)  # A thread's first call sets its count from the process's.
    worker.submit(functools.partial(torch.set_num_threads, 1)).result()
    torch.set_num_threads(threads)  # The count is each thread's own, but the last one set is what new threads get.
    return worker


def count() -> int:
    """The jobs that `run` would do at once. A job does not spread further."""
    return 1 if isinstance(threading.current_thread(), _Worker) else torch.get_num_threads()


def run(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Results in the order of the jobs. Inference mode is the one mode in which any tensor may be written."""

    def work(job: _Job) -> _Result:
        with torch.inference_mode():
            return function(job)

    try:
        workers = [_worker(number, os.getpid()) for number in range(min(len(jobs), count()))] if len(jobs) > 1 else []
    except RuntimeError:  # No thread can start: past a limit, or on Python 3.12 after the main thread.
        workers = []
    if len(workers) < 2:
        return [work(job) for job in jobs]
    futures = [workers[n % len(workers)].submit(functools.partial(work, job)) for n, job in enumerate(jobs)]
    try:
        return [future.result() for future in futures]
    finally:
        wait(futures)  # Even after Ctrl-C: an interpreter that exits under a running torch call aborts.
