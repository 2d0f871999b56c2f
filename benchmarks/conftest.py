"""The options of `pytest benchmarks`."""

import os

import pytest


def pytest_addoption(parser):
    group = parser.getgroup("safeops")
    group.addoption("--quick", dest="size", action="store_const", const="quick", help="small sizes, no sweeps")
    group.addoption("--smoke", dest="size", action="store_const", const="smoke", help="only show that it all runs")


def pytest_configure(config):
    # The workloads read this as they are imported.
    os.environ["SAFEOPS_BENCH_SIZE"] = config.getoption("size") or "full"


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    """pytest-benchmark warns when it compares runs that differ in any of this."""
    from benchmarks import measure

    machine_info["safeops"] = measure.machine()
