"""Each workload: compare the sides' results, time them in turns, then measure each one's memory."""

import statistics
import time

import pytest
import torch

from benchmarks import memory
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.setting import CUDA, SMOKE

SECONDS = 0 if SMOKE else 5 if CUDA else 40
"""Roughly how long a workload is timed for, if three rounds take less."""


def timed(step, repeats=1):
    """Milliseconds a step. Short GPU steps are repeated, so that the launch is not what is measured."""
    if CUDA:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if CUDA:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / repeats


def assert_sides_agree(steps):
    ours = steps["safeops"]()
    for side, step in steps.items():
        if side in ("safeops", "plain copy"):
            continue
        for actual, expected in zip(ours, step(), strict=True):
            if isinstance(expected, str):
                assert actual == expected, side
            else:
                tolerance = 1e-3 if expected.dtype == torch.float32 and not CUDA else 0.05
                assert (actual - expected).float().norm() <= tolerance * expected.float().norm(), side


@pytest.mark.parametrize("workload", WORKLOADS)
def test_side_by_side(workload, benchmark, table):
    steps = {}
    for side, build in WORKLOADS[workload].items():
        try:
            steps[side] = build()
        except pytest.skip.Exception as skipped:
            if side == "safeops":
                raise
            table.append((workload, side, f"not run: {skipped}", None))
    round_ms = timed(lambda: assert_sides_agree(steps))  # Also the warm-up.

    repeats = 20 if CUDA and timed(steps["safeops"]) < 5 else 1
    if CUDA:
        round_ms = sum(timed(step, repeats) * repeats for step in steps.values())
    times = {side: [] for side in steps}

    def run(*sides):
        for side in sides:
            times[side].append(timed(steps[side], repeats))

    peers = [side for side in steps if side != "safeops"]
    rounds = 1 if SMOKE else min(max(int(SECONDS * 1000 / round_ms), 3), 50)
    benchmark.pedantic(lambda: run("safeops"), setup=lambda: run(*peers), rounds=rounds)

    for side, step in steps.items():
        benchmark.extra_info[side] = {
            "median_ms": statistics.median(times[side]),
            "min_ms": min(times[side]),
            "max_ms": max(times[side]),
            "peak_mib": memory.peak_mib(workload, side, step),
        }
        table.append((workload, side, benchmark.extra_info[side], benchmark.extra_info["safeops"]))
