import pytest

from safeops._core import backends


@pytest.fixture
def triton_kernels(monkeypatch, launches):
    """Run the GPU kernels, in the interpreter if there is no GPU."""
    from safeops_kernels.graph_attention import _kernel

    monkeypatch.setattr(_kernel, "uses_triton", lambda device: True)
    return launches


@pytest.fixture
def short_runs(monkeypatch, triton_kernels):
    """Makes a small graph have hubs, whose runs take several steps to join."""
    from safeops_kernels.graph_attention import _gpu, sorting

    monkeypatch.setattr(sorting, "HUB", 2)
    monkeypatch.setattr(_gpu, "JOINED", 2)
    return triton_kernels


@pytest.fixture(params=["kernel", "reference"])
def backend(request):
    if request.param == "kernel" and not backends.HAS_CUSTOM_OPS:
        pytest.skip("kernels need torch 2.4")
    return request.param
