"""The facts of one out-of-memory error: the request, the call that made it, and the state of the GPU."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safeops._core import places
from safeops.diagnostics import _devices, _holdings, _stack
from safeops.diagnostics._resident import alive
from safeops.diagnostics._weights import output_layer, vocabulary_of

_SAFEOPS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNITS = ("bytes", "KiB", "MiB", "GiB")
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
_BACKWARDS = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)


@dataclass(frozen=True, kw_only=True)
class Failure:
    device: torch.device
    total: int
    others: int
    allocated: int
    cached: int
    """Reserved by torch's allocator, and in no tensor."""
    requested: int
    held: _holdings.Holdings
    place: str
    model: nn.Module | None
    batch: dict[str, Tensor]
    """The tensors that the outermost module was called with, if the error came in a forward."""
    phase: Literal["forward", "backward", "step", "elsewhere"]
    is_in_head: bool
    optimizer: Optimizer | None
    steps: int
    """That the optimizer has counted."""


def examine(error: BaseException) -> Failure:
    """Torch's message has the allocator's figures from the moment of the error. All else is as it is now."""
    message, frames = str(error), _stack.frames_of(error)
    device = _devices.resolve(int(found[1]) if (found := re.search(r"GPU (\d+)", message)) else "cuda")

    def stated(pattern: str, default: int) -> int:
        found = re.search(pattern.format(_SIZE), message)
        return int(float(found[1]) * 1024 ** _UNITS.index(found[2])) if found else default

    calls, selves = _stack.module_calls(frames), [frame.f_locals.get("self") for frame, _ in frames]
    model = _model([each for each in selves if isinstance(each, nn.Module)], device)
    stepping = next((each for each in reversed(selves) if isinstance(each, Optimizer)), None)
    optimizer = stepping or _optimizer_of(model)
    is_backward = any(frame.f_code in _BACKWARDS for frame, _ in frames)
    where = ["the backward"] * is_backward
    if calls:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in list(_inputs(calls[-1].f_locals).items())[:3])
        where.append(_stack.name_of(calls) + (f", given {shapes}" if shapes else ""))
    elif stepping is not None and not is_backward:
        where.append(f"the step of {type(stepping).__name__}")
    lines = ", called from ".join(places.nearest_lines(reversed(frames), _SAFEOPS))
    memory, requested = _devices.memory(device), stated("Tried to allocate {}", 0)
    at_least = memory.total - memory.others - requested if requested else 0  # Or the request would have fitted.
    states = optimizer.state.values() if optimizer else ()
    return Failure(
        device=device,
        total=memory.total,
        others=memory.others,
        allocated=stated("{} is allocated by PyTorch", max(torch.cuda.memory_allocated(device), at_least)),
        cached=stated("{} is reserved by PyTorch but unallocated", 0),
        requested=requested,
        held=_holdings.measure(device, None if model is None else vocabulary_of(model)),
        place=", ".join([*(f"in {each}" for each in where), *([f"at {lines}"] if lines else [])]),
        model=model,
        batch=_inputs(calls[0].f_locals) if calls and not is_backward else {},
        is_in_head=bool(calls) and model is not None and calls[-1].f_locals["self"] is output_layer(model),
        phase="backward" if is_backward else "forward" if calls else "step" if stepping else "elsewhere",
        optimizer=optimizer,
        steps=int(next((state["step"] for state in states if "step" in state), 0)),
    )


def _inputs(call: Mapping[str, Any]) -> dict[str, Tensor]:
    named = {f"input {at}" if at else "input": x for at, x in enumerate(call["args"])} | call["kwargs"]
    return {name: x for name, x in named.items() if isinstance(x, Tensor) and not x.is_nested}


def _model(running: list[nn.Module], device: torch.device) -> nn.Module | None:
    """The largest module that holds the running one or, if none ran, the largest with weights on the device."""
    modules = [module for module in alive(nn.Module) if "training" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in children]
    holders = [root for root in roots if running and any(part is running[0] for part in root.modules())]

    def size(module: nn.Module) -> int:
        return sum(x.numel() for x in module.parameters() if not nn.parameter.is_lazy(x))

    there = [root for root in roots if any(x.device == device for x in root.parameters())]
    return max(list(filter(size, holders)) or there, key=size, default=None)


def _optimizer_of(model: nn.Module | None) -> Optimizer | None:
    parameters = set() if model is None else set(model.parameters())
    for optimizer in alive(Optimizer):
        if any(x in parameters for group in vars(optimizer).get("param_groups", ()) for x in group["params"]):
            found: Optimizer = optimizer
            return found
    return None
