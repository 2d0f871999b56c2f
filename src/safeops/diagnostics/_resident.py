"""What a job holds already."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from safeops.diagnostics._weights import buffer_bytes, read_weights


def alive(*kinds: type) -> list[Any]:
    """Every object of these types in the process. `isinstance` would ask each one for its `__class__`."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def state_of(optimizer: Optimizer) -> dict[Tensor, list[Tensor]]:
    """By parameter. A wrapper, such as Accelerate's, has none but that of the optimizer inside."""
    states = vars(optimizer).get("state", {})
    return {
        key: [x for x in state.values() if isinstance(x, Tensor)]
        for key, state in states.items()
        if isinstance(state, dict)
    }


class Resident:
    """How much of the floor a device holds at the moment of asking, without keeping the model alive."""

    def __init__(self, model: nn.Module, parts: dict[str, int]) -> None:
        self._model, self._parts = weakref.ref(model), parts

    def __call__(self, device: torch.device) -> int:
        model = self._model()
        if model is None:
            return 0

        def there(tensors: Iterable[Tensor | None]) -> int:
            return buffer_bytes(x.detach() for x in tensors if x is not None and x.device == device)

        parameters, holders = set(model.parameters()), alive(Optimizer, AveragedModel)
        states = [state_of(each) for each in holders if isinstance(each, Optimizer)]
        copies = [each.module for each in holders if type(getattr(each, "module", None)) is type(model)]
        held = {
            "weights": sum(weight.size for weight in read_weights(model, None) if weight.device == device),
            "gradients": there(parameter.grad for parameter in parameters),
            "optimizer state": there(x for state in states for key in state.keys() & parameters for x in state[key]),
            "moving average": there(x for copy in copies for x in copy.parameters()),
            "buffers": there(model.buffers()),
        }
        return sum(min(size, self._parts[part]) for part, size in held.items())
