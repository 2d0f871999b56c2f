import os
import types

import hypothesis
import pytest
import torch

from tests.support import GIB
from tools import simcuda

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# By default cuDNN rounds float32 to ten bits, on both sides of a comparison and differently.
torch.backends.cudnn.allow_tf32 = False

hypothesis.settings.register_profile(
    "safeops",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("SAFEOPS_EXAMPLES", "40")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("safeops")


def pytest_report_header():
    return "devices: simulated GPUs, not real ones" if simcuda.is_active() else None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulated") and not simcuda.is_active():
            item.add_marker(pytest.mark.skip(reason="needs the simulated GPUs: python -m tools.simcuda -m pytest"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _as_if_the_gpu_were_busy(request, monkeypatch):
    """Tiny models would never reach the paths that pay only on large batches."""
    if not request.node.get_closest_marker("real_sizes"):
        monkeypatch.setattr("safeops._core.backends.HOST_SECONDS", 0)


@pytest.fixture
def launches(monkeypatch):
    """Names of the kernels launched. Outputs start as NaN; the interpreter's accesses are bounds-checked."""
    from tests.kernels import harness

    return harness.watch(monkeypatch)


@pytest.fixture
def kernels_by_default(monkeypatch, launches):
    """Choose kernels as a CUDA machine does."""
    from safeops._core import backends

    monkeypatch.setattr(backends, "kernel_is_default", lambda *on: backends.why_no_kernel(*on) is None)
    return launches


@pytest.fixture
def two_devices(monkeypatch):
    """Makes every model span two devices, with a link between them that can be made `faulty`."""
    from safeops._core import checks

    link = types.SimpleNamespace(faulty=False, copies=0)

    def copy(tensor, device):
        link.copies += 1
        arrived = tensor.clone()
        arrived[1000] ^= int(link.faulty)
        return arrived

    monkeypatch.setattr(checks, "devices_of", lambda model: [torch.device("cpu", n) for n in range(2)])
    monkeypatch.setattr(checks, "_copy", copy)
    return link


@pytest.fixture
def shared_card():
    """Two 16 GiB cards. Someone else holds 9 GiB of the second, and this process half a GiB."""
    with simcuda.memory_limit(16 * GIB), simcuda.memory_held_elsewhere(9 * GIB, device=1):
        yield torch.empty(GIB // 2, dtype=torch.uint8, device="cuda:1")
