import pytest

from safeops import _backend


@pytest.fixture
def triton_kernels(monkeypatch, launches):
    """Run the GPU kernels, in the interpreter if there is no GPU."""
    from safeops_kernels.gatv2 import _tiles

    monkeypatch.setattr(_tiles, "uses_triton", lambda device: True)
    return launches


@pytest.fixture(params=["kernel", "reference"])
def backend(request):
    if request.param == "kernel" and not _backend.HAS_CUSTOM_OPS:
        pytest.skip("kernels need torch 2.4")
    return request.param
