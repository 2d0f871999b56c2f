import pytest

from tools import simcuda


@pytest.fixture(autouse=True)
def _hopper():
    """These tests expect an H100, whatever `--capability` says."""
    if not simcuda.is_active():
        yield
        return
    with simcuda.capability(9, 0):
        yield
