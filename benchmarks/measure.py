"""One workload: time its sides in turns, then measure each one's memory."""

import contextlib
import functools
import gc
import multiprocessing
import platform
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks import compare
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.setting import CUDA, DEVICE, SIZE, SMOKE, by_size


def clock():
    """Seconds, read once the device has finished its work."""
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(step, repeats=1):
    """Milliseconds a step."""
    start = clock()
    for _ in range(repeats):
        step()
    return (clock() - start) * 1000 / repeats


def copy_gb_per_s():
    source = torch.ones(2**10 if SMOKE else 2**28 if CUDA else 2**26, device=DEVICE)
    target = source.clone()
    return 2 * source.nbytes / min(timed(lambda: target.copy_(source)) for _ in range(10)) / 1e6


def machine():
    return {
        "device": torch.cuda.get_device_name() if CUDA else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "size": SIZE,
    }


def workload(name, seconds, bandwidth):
    """The figures of each side that agrees with safeops."""
    own = WORKLOADS[name]
    gc.collect()  # Cycles hold the models of the workload before.
    torch.cuda.empty_cache()
    with contextlib.redirect_stdout(sys.stderr):
        steps, not_run = compare.build(name)
        if not steps:
            return {"sides": {}, "not_run": not_run, "sweep": None}
        if own.is_long and seconds is None:
            return {"sides": _best_of_two(steps, not_run), "not_run": not_run, "sweep": own.sweep}
        round_ms = timed(lambda: compare.drop_those_that_disagree(steps, not_run))  # Also the warm-up.

        # Short steps are repeated, so that neither the clock nor a launch is what is measured.
        repeats = 1
        if round_ms < 2000 or CUDA:
            round_ms = sum(timed(step) for step in steps.values())
            repeats = 1 if SMOKE else max(int(50 / round_ms), 1)
        seconds = by_size(5 if CUDA else 20, 4, 0) if seconds is None else seconds
        times = {side: [] for side in steps}
        for _ in range(1 if SMOKE else min(max(int(seconds * 1000 / round_ms / repeats), 3), 50)):
            for side, step in steps.items():
                times[side].append(timed(step, repeats))

        sides = {}
        for side, found in times.items():
            median = statistics.median(found)
            sides[side] = {"median_ms": median, "min_ms": min(found), "max_ms": max(found), "rounds": len(found)}
            sides[side]["peak_mib"] = peak_mib(name, side, steps[side])
            if own.bytes_moved:
                sides[side]["share_of_copy_bandwidth"] = own.bytes_moved / median / 1e6 / bandwidth
    return {"sides": sides, "not_run": not_run, "sweep": own.sweep}


def _best_of_two(steps, not_run):
    """The figures of the sides that agree, from the faster of two runs.

    The first pays for imports, fresh memory, compiling and cuDNN's plans.
    """
    figures = {}

    def run(side, step):
        times, peak = [], None
        for _ in range(1 if SMOKE else 2):
            gc.collect()  # A trainer's cycles hold its model.
            if CUDA:
                torch.cuda.reset_peak_memory_stats()
            start = clock()
            result = step()
            times.append((clock() - start) * 1000)
        if CUDA:
            peak = torch.cuda.max_memory_allocated() / 2**20
        figures[side] = {
            "median_ms": min(times),
            "min_ms": min(times),
            "max_ms": max(times),
            "rounds": 1,
            "peak_mib": peak,
        }
        return result

    runs = {side: functools.partial(run, side, step) for side, step in steps.items()}
    compare.drop_those_that_disagree(runs, not_run)
    return {side: figures[side] for side in runs}


def peak_mib(name, side, step):
    """The peak memory of one step, above what was held before it. On a CPU, in a fresh process."""
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if sys.platform != "linux":
        return None
    return _resident_peak_mib(step) if SMOKE else in_fresh_process(_build_and_measure, name, side)


def in_fresh_process(function, *args):
    """Forked from a server that has imported the libraries and run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def _build_and_measure(name, side):
    with contextlib.redirect_stdout(sys.stderr):
        return _resident_peak_mib(WORKLOADS[name].sides[side]())


def _resident_peak_mib(step):
    def mib(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = mib("VmRSS")
    step()
    return mib("VmHWM") - before
