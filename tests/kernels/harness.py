"""Makes Triton's interpreter strict. By itself it reads and writes out of bounds without complaint."""

import numpy as np
import pytest
import torch

from safeops._core import backends
from tests.support import DEVICE
from tools import simcuda


def _span(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * (x.numel() > 0)


def watch(monkeypatch):
    if reason := backends.why_no_kernel(DEVICE):
        pytest.skip(reason)
    from triton.runtime.interpreter import InterpreterBuilder

    from safeops_kernels import _launch

    launch, allocate, names, spans = _launch.launch, _launch.allocate, [], []

    def recording_launch(kernel, programs, device, *args, **constants):
        names.append(kernel.fn.__name__)
        spans[:] = [_span(arg) for arg in args if isinstance(arg, torch.Tensor)]
        launch(kernel, programs, device, *args, **constants)

    def poisoned(*args, **kwargs):
        out = allocate(*args, **kwargs)
        return out.fill_(torch.nan if out.is_floating_point() else 1)

    def checked(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def method(self, *args, **kwargs):
            addresses, mask = np.broadcast_arrays(args[0].data, args[mask_at].data)
            used = addresses[mask.astype(bool)]
            inside = not used.size or any(low <= used.min() and used.max() < high for low, high in spans)
            assert inside, f"{name} out of bounds"
            return access(self, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, name, method)

    monkeypatch.setattr(_launch, "launch", recording_launch)
    if simcuda.is_active():  # It does the rest by itself, and the filling would count as launches.
        return names
    monkeypatch.setattr(_launch, "allocate", poisoned)
    checked("create_masked_load", 1)
    checked("create_masked_store", 2)
    return names
