import pytest
import torch

from safeops.attention import _fused
from safeops.llama import _compat
from tools import simcuda

collect_ignore_glob = [] if _compat.IS_SUPPORTED else ["test_*.py"]


@pytest.fixture(autouse=True)
def _fused_attention_in_float32(request, monkeypatch):
    """On the simulator, send float32 models through `varlen`, which they would never reach, at tight tolerances."""
    if not simcuda.is_active() or request.node.get_closest_marker("real_dtypes"):
        yield
        return
    monkeypatch.setattr(_fused, "DTYPES", (*_fused.DTYPES, torch.float32))
    with simcuda.flash_in_float32():
        yield
