import pytest
import torch
import transformers

from safeops.attention import _fused
from tools import simcuda

# One of 4.48's warnings is malformed, which pytest's log capture would turn into an error.
transformers.logging.get_logger("transformers.generation.configuration_utils").setLevel("ERROR")


@pytest.fixture(autouse=True)
def _fused_attention_in_float32(request, monkeypatch):
    """On the simulator, send float32 models through `varlen`, which they would never reach, at tight tolerances."""
    if not simcuda.is_active() or request.node.get_closest_marker("real_dtypes"):
        yield
        return
    monkeypatch.setattr(_fused, "DTYPES", (*_fused.DTYPES, torch.float32))
    with simcuda.flash_in_float32():
        yield
