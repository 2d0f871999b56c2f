"""The choice between kernel and reference, made before anything is launched."""

import contextlib
import sysconfig

import pytest
import torch
from torch.torch_version import TorchVersion

from safeops import UnsupportedError
from safeops._core import backends
from safeops.gnn import GATv2
from safeops.loss import linear_cross_entropy
from safeops.rope import apply_rotary_pos_emb
from tests.support import DEVICE, randn, tensor
from tools import simcuda


def rotation(dtype, backend):
    q, angles = randn(3, 2, 16, dtype=dtype), randn(3, 16, dtype=dtype)
    return apply_rotary_pos_emb(q, q, angles.cos(), angles.sin(), backend=backend)[0]


def loss(dtype, backend):
    return linear_cross_entropy(randn(2, 8, dtype=dtype), randn(9, 8, dtype=dtype), tensor([1, 8]), backend=backend)


def graph_layer(dtype, backend):
    return GATv2(4, 4, 2, backend=backend).to(DEVICE, dtype)(randn(3, 4, dtype=dtype), [[0, 1], [1, 2]])


def kernel_launches(operation, dtype):
    with simcuda.counting() as counts:
        assert operation(dtype, "auto").isfinite().all()
    return len(counts.kernels)


operations = pytest.mark.parametrize("operation", [rotation, loss, graph_layer])


@pytest.mark.simulated
@operations
def test_bfloat16_on_a_t4_takes_the_reference_until_triton_compiles_it(operation, monkeypatch):
    with simcuda.capability(7, 5):
        assert kernel_launches(operation, torch.bfloat16)
        monkeypatch.setattr(backends, "_triton_version", lambda: TorchVersion("3.2.0"))
        assert not kernel_launches(operation, torch.bfloat16)
        assert kernel_launches(operation, torch.float16)
        with pytest.raises(UnsupportedError, match=r"Triton 3\.3\.1"):
            operation(torch.bfloat16, "kernel")


@pytest.mark.simulated
@operations
@pytest.mark.parametrize("missing", ["Python.h", "C compiler"])
def test_the_reference_runs_where_triton_cannot_build_its_launcher(operation, missing, monkeypatch, tmp_path):
    monkeypatch.setattr(backends, "_why_no_launcher", backends._why_no_launcher.__wrapped__)
    if missing == "Python.h":
        monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
        for name in backends._INCLUDE_PATHS:
            monkeypatch.delenv(name, raising=False)
    else:
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert not kernel_launches(operation, torch.float32)
    with pytest.raises(UnsupportedError, match=missing):
        operation(torch.float32, "kernel")


@contextlib.contextmanager
def autocast_flags(kind, dtype):
    """What `torch.autocast` sets. It would itself turn off for a device that this machine lacks."""
    before = torch.get_autocast_dtype(kind)
    torch.set_autocast_enabled(kind, True), torch.set_autocast_dtype(kind, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(kind, False), torch.set_autocast_dtype(kind, before)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="autocast on MPS needs torch 2.5")
@pytest.mark.parametrize("kind", ["cpu", "cuda", "mps", "xpu"])
def test_autocast_counts_on_every_kind_of_device(kind):
    device = torch.device(kind)
    assert backends.compute_dtype(device, torch.float32) == torch.float32
    with autocast_flags(kind, torch.float16):
        assert backends.compute_dtype(device, torch.float32) == torch.float16
        assert backends.compute_dtype(device, torch.float64) == torch.float64
        assert backends.compute_dtype(torch.device("meta"), torch.float32) == torch.float32
        with backends.without_autocast(device):
            assert backends.compute_dtype(device, torch.float32) == torch.float32
