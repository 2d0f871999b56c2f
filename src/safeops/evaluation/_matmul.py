"""Decode steps on an AMD CPU, where MKL takes up to twice as long as oneDNN for a few rows."""

import contextlib
import functools
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.backends import compute_dtype


@functools.cache
def _gains() -> bool:
    info = Path("/proc/cpuinfo")
    vendor = info.read_text() if info.exists() else platform.processor()
    return "AuthenticAMD" in vendor and torch.backends.mkl.is_available() and torch_private.has_onednn_linear()


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    # Past 32 rows MKL is as fast, and oneDNN would keep a kernel for each number of rows.
    if x.dtype != torch.float32 or not 0 < x.numel() <= 32 * layer.in_features or torch.is_grad_enabled():
        return F.linear(x, layer.weight, layer.bias)
    try:
        out = torch_private.onednn_linear(x, layer.weight, layer.bias)
    except RuntimeError as error:
        if "a primitive" not in str(error):  # All that oneDNN says when it cannot allocate.
            raise
        raise MemoryError(str(error)) from error
    return out


def _suits(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or type(module.weight) is not nn.Parameter:
        return False
    # Small weights gain nothing.
    return module.weight.is_cpu and module.weight.dtype == torch.float32 and module.weight.numel() >= 2**16


@contextlib.contextmanager
def for_few_rows(model: nn.Module) -> Iterator[None]:
    """Reroute the model's linear layers for a while. A TorchFunctionMode would cost as much as it saves."""
    is_compiled = any(map(torch_private.is_compiled, model.modules()))
    applies = _gains() and not is_compiled and compute_dtype(torch.device("cpu"), torch.float32) == torch.float32
    layers = [module for module in model.modules() if applies and _suits(module)]
    try:
        for layer in layers:
            vars(layer)["forward"] = functools.partial(_forward, layer)  # type: ignore[arg-type]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
