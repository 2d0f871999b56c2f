"""Adding hooks to a module so that they can be copied with it and removed again."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from safeops.llama._loss import CausalLoss
from safeops.llama._state import State

_HOOKS = "_safeops_hooks"


def has_any(module: nn.Module) -> bool:
    return _HOOKS in module.__dict__


def remove(module: nn.Module) -> None:
    for handle in module.__dict__.pop(_HOOKS, ()):
        handle.remove()
    if isinstance(loss := module.__dict__.get("_loss_function"), CausalLoss):
        del module._loss_function
        if loss.own is not None:
            module._loss_function = loss.own  # type: ignore[assignment]


def add(
    module: nn.Module,
    state: State,
    before: Callable[..., Any] | None = None,
    after: Callable[..., Any] | None = None,
    *,
    whole_call: bool = False,
    first: bool = False,
) -> None:
    """Partials of module-level functions survive deepcopy and pickle, and follow the copy's own state."""
    handles = module.__dict__.setdefault(_HOOKS, [])
    if before:
        handles.append(module.register_forward_pre_hook(functools.partial(before, state), with_kwargs=whole_call))
    if after:
        hook = functools.partial(after, state)
        handles.append(module.register_forward_hook(hook, prepend=first, always_call=whole_call))
