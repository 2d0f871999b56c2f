import pytest
import torch

from tools import simcuda


@pytest.fixture(autouse=True, scope="session")
def _simulated_gpus_lack_cudnns_ctc_loss():
    """On CUDA, `ctc_loss` first asks whether cuDNN can serve it, which a CPU build of torch cannot answer."""
    library = torch.library.Library("aten", "IMPL")
    if simcuda.is_active():
        for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
            for overload in ("", ".Tensor"):
                library.impl(name + overload, lambda *args: False, "CUDA")
    yield
    del library
