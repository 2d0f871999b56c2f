"""Linear layers on a CPU, where MKL takes up to twice as long as oneDNN with weights that are packed once.

The model is not touched. Our loop and the loss run a view of it: new modules around the same tensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from safeops._core import backends, torch_private
from safeops._core.backends import compute_dtype
from safeops.evaluation._model import Model

_PACKED_BYTES = 2**30
"""Packing copies a weight. A larger model's other layers are read as they lie."""


class _Linear:
    """Stands in for the `forward` of a linear layer, and packs its weight when that first pays."""

    def __init__(self, weight: Tensor, bias: Tensor | None, room: list[int]) -> None:
        self.weight, self.bias, self.room = weight, bias, room
        self.packed: Tensor | None = None
        self._worth = 0
        """What packing would have gained so far, in rows of a prefill."""

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numel() // self.weight.shape[1]
        if x.dtype != torch.float32 or rows == 0:
            return F.linear(x, self.weight, self.bias)
        is_step = x.ndim > 2 and x.shape[-2] == 1
        self._worth += rows if not is_step else 2 * rows * (rows >= 4)
        try:
            if self.packed is None and self._worth >= 256 and self.weight.nbytes <= self.room[0]:
                self.packed = torch_private.onednn_pack(self.weight.contiguous())
                self.room[0] -= self.weight.nbytes
            if self.packed is None:
                gains = rows <= 32 and self.weight.is_contiguous()
                return (torch_private.onednn_linear if gains else F.linear)(x, self.weight, self.bias)
            # oneDNN builds and keeps kernels for each number of rows, so those are rounded up.
            unit = 1 if rows <= 8 else 4 if is_step or rows <= 32 else max(32, 2 ** (rows.bit_length() - 5))
            if rows % unit == 0:
                return torch_private.onednn_linear(x, self.packed, self.bias)
            padded = F.pad(x.reshape(rows, -1), (0, 0, 0, -rows % unit))
            return torch_private.onednn_linear(padded, self.packed, self.bias)[:rows].view(*x.shape[:-1], -1)
        except RuntimeError as error:
            if "a primitive" not in str(error):  # All that oneDNN says when it cannot allocate.
                raise
            raise MemoryError(str(error)) from error


def _has_hooks(module: nn.Module | None) -> bool:
    return any(torch_private.hooks(module))


def _view(module: Any, room: list[int], seen: dict[int, Any]) -> Any:
    # Such a forward is bound to the original. A hook may compute a weight, or know its module by identity.
    if "forward" in vars(module) or _has_hooks(module):
        return module
    if id(module) not in seen:
        seen[id(module)] = module
        if type(module) in (nn.Linear, Conv1D):
            weight = module.weight
            is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
            if is_plain and weight.numel() >= 2**16:  # Small weights gain nothing.
                seen[id(module)] = view = torch_private.with_children(module, {})
                view.forward = _Linear(
                    weight.detach().T if type(module) is Conv1D else weight.detach(), module.bias, room
                )
        else:
            before = torch_private.children(module)
            after = {name: None if child is None else _view(child, room, seen) for name, child in before.items()}
            if any(after[name] is not child for name, child in before.items()):
                seen[id(module)] = torch_private.with_children(module, after)
    return seen[id(module)]


def fast_view(model: Model) -> Any:
    """A module that computes what the model's does, until its weights change."""
    in_float32 = compute_dtype(torch.device("cpu"), torch.float32) == torch.float32
    gains = model.device.type == "cpu" and in_float32 and backends.prefers_onednn()
    if not gains or model.is_compiled or model.is_sharded or _has_hooks(None):
        return model.module
    return _view(model.module, [_PACKED_BYTES], {})
