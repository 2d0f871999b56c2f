import pytest

from safeops._core import backends


@pytest.fixture
def triton_kernels(monkeypatch, launches):
    """Run the GPU kernels, in the interpreter if there is no GPU."""
    from safeops_kernels.gatv2 import _kernel

    monkeypatch.setattr(_kernel, "uses_triton", lambda device: True)
    return launches


@pytest.fixture
def short_runs(monkeypatch, triton_kernels):
    """Makes a small graph cross many runs and several levels of the tree that joins them."""
    from safeops_kernels.gatv2 import _runs

    monkeypatch.setattr(_runs, "RUN", 2)
    monkeypatch.setattr(_runs, "FAN_IN", 3)
    return triton_kernels


@pytest.fixture(params=["kernel", "reference"])
def backend(request):
    if request.param == "kernel" and not backends.HAS_CUSTOM_OPS:
        pytest.skip("kernels need torch 2.4")
    return request.param
