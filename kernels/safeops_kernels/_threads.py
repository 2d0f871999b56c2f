"""Threads for serial kernels. Numba's own threading layers abort in a forked worker or under two callers."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


@functools.lru_cache(maxsize=1)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Workers whose own torch calls are serial, so that a tile stays in one core's cache."""
    ready = threading.Barrier(threads)

    def become_serial(_: int) -> None:
        torch.get_num_threads()  # A thread's first call sets its count from the process's.
        torch.set_num_threads(1)
        ready.wait()

    pool = ThreadPoolExecutor(threads, "safeops")
    list(pool.map(become_serial, range(threads)))
    torch.set_num_threads(threads)  # The count is each thread's own, but the last one set is what new threads get.
    return pool


def run(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Results in the order of the jobs. Inference mode is the one mode in which any tensor may be written."""
    work = torch.inference_mode()(function)
    if len(jobs) < 2:
        return [work(job) for job in jobs]
    return list(_pool(torch.get_num_threads(), os.getpid()).map(work, jobs))
