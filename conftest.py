"""How tests are chosen and shared among processes. Their fixtures are in tests/conftest.py."""

import gc
import os

import pytest

# Several workers, each with a thread for every core, would mostly wait for each other. Set before torch loads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--first", type=int, metavar="N", help="run only the first N of the selected tests")


def pytest_itemcollected(item):
    if "launches" in getattr(item, "fixturenames", ()):
        item.add_marker("kernel")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (count := config.getoption("first")) is not None:
        config.hook.pytest_deselected(items=items[count:])
        del items[count:]


def pytest_sessionstart():
    gc.disable()  # Importing the libraries makes millions of objects, and next to no garbage.


def pytest_collection_finish():
    gc.freeze()  # Or every later collection would walk them again.
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()
    gc.enable()
