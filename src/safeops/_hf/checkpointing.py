"""Switching transformers' gradient checkpointing for each layer, for the length of one call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import transformers
from torch import nn

from safeops._core.torch_private import HOOK_TABLES, compile_only_callees

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_LAYER: Any = getattr(transformers, "GradientCheckpointingLayer", ())
_SWITCHES = ("training", "_disable_adapters", "_active_adapter")  # The last two are PEFT's.
_TABLES = (*HOOK_TABLES, "scaling")  # PEFT keeps each adapter's strength in the last.

Function = Callable[..., Any]


def switchable(layers: Iterable[nn.Module]) -> list[nn.Module] | None:
    """Each layer from under its wrappers, or None unless all have a switch, as they do from transformers 4.53."""
    found = [next((module for module in layer.modules() if isinstance(module, _LAYER)), None) for layer in layers]
    return None if None in found else [layer for layer in found if layer is not None]


def function_of(layer: nn.Module) -> Function | None:
    """What the user has this layer checkpointed with."""
    return vars(layer).get(_FUNCTION) if getattr(layer, _FLAG) else None


def may_be_reentrant(function: Function) -> bool:
    """Such a function passes gradients only through a layer's inputs and outputs."""
    return getattr(function, "keywords", {}).get("use_reentrant") is not False


@contextlib.contextmanager
def switched(layers: Sequence[nn.Module], functions: Sequence[Function | None]) -> Iterator[None]:
    """Each layer runs through its function, or plainly if that is None."""
    before = [{name: vars(layer)[name] for name in (_FLAG, _FUNCTION) if name in vars(layer)} for layer in layers]
    try:
        for layer, function in zip(layers, functions, strict=True):
            vars(layer).update({_FLAG: function is not None, _FUNCTION: function})
        yield
    finally:
        for layer, attributes in zip(layers, before, strict=True):
            for name in (_FLAG, _FUNCTION):
                vars(layer).pop(name, None)  # One layer may appear twice.
            vars(layer).update(attributes)


def as_now(module: nn.Module, function: Function) -> Function:
    """`function`, run with the hooks, modes and adapters that `module` has now, which may be gone by the backward."""
    saved = [
        (attributes, {name: attributes[name] for name in _SWITCHES if name in attributes})
        for attributes in map(vars, module.modules())
    ]
    for attributes, values in saved:
        values.update({name: attributes[name].copy() for name in _TABLES if isinstance(attributes.get(name), dict)})
    trained = [weight for weight in module.parameters() if weight.requires_grad]

    @compile_only_callees
    def run(*args: Any) -> Any:
        later = [
            (attributes, name, attributes[name], value)
            for attributes, values in saved
            for name, value in values.items()
            if attributes[name] != value
        ]
        frozen = [weight for weight in trained if not weight.requires_grad]
        for attributes, name, _, value in later:
            attributes[name] = value
        for weight in frozen:
            weight.requires_grad_(True)
        try:
            return function(*args)
        finally:
            for attributes, name, value, _ in later:
                attributes[name] = value
            for weight in frozen:
                weight.requires_grad_(False)

    return run
