"""Switching transformers' gradient checkpointing for each layer, for the length of one call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import transformers
from torch import nn

_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
_LAYER: Any = getattr(transformers, "GradientCheckpointingLayer", ())

Function = Callable[..., Any]


def switchable(layers: Iterable[nn.Module]) -> list[nn.Module] | None:
    """Each layer from under its wrappers, or None unless all have a switch, as they do from transformers 4.53."""
    found = [next((module for module in layer.modules() if isinstance(module, _LAYER)), None) for layer in layers]
    return None if None in found else [layer for layer in found if layer is not None]


def function_of(layer: nn.Module) -> Function | None:
    """What the user has this layer checkpointed with."""
    return vars(layer).get(_FUNCTION) if getattr(layer, _FLAG) else None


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
            del layer.__dict__[_FLAG], layer.__dict__[_FUNCTION]
            vars(layer).update(attributes)
