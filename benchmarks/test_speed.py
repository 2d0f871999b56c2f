"""Each side of each workload, timed by pytest-benchmark once its result agrees with that of safeops."""

import pytest

from benchmarks import compare, measure
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.setting import CUDA, SIMULATED, SIZE, SMOKE

pytest.importorskip("pytest_benchmark")

# A GPU's short steps are repeated within a round, so that waiting for the device is not what is measured.
pytestmark = [pytest.mark.benchmark(timer=measure.clock, min_time=0.01)] if CUDA else []
# Saved runs are matched by these ids, and so never across sizes.
SIDES = {f"{SIZE}-{name}-{side}": (name, side) for name, own in WORKLOADS.items() for side in own.sides}


@pytest.fixture(scope="module")
def compared():
    """`compare.agreeing`, once for a workload, with one workload in memory at a time."""
    held = {}

    def get(name):
        if name not in held:
            held.clear()
            held[name] = compare.agreeing(name)
        return held[name]

    return get


@pytest.mark.parametrize(("name", "side"), SIDES.values(), ids=SIDES)
def test_speed(benchmark, compared, name, side):
    steps, not_run = compared(name)
    if side not in steps:
        reason = not_run.get(side) or not_run["safeops"]
        (pytest.fail if reason == compare.DISAGREES else pytest.skip)(reason)
    if SIMULATED:
        pytest.skip("runs and agrees; a simulated GPU gives no timing")
    benchmark.group = name
    if SMOKE:
        benchmark.pedantic(steps[side])
    else:
        benchmark(steps[side])
