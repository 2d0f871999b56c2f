"""A `forward` that someone puts on a head's instance, as Liger and TRL do.

It hides the class's, so a direct `.forward()` would reach none of our wrappers, and its loss would miss the rule.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from safeops._core.torch_private import compile_only_callees
from safeops._hf import origin
from safeops.llama import _forward
from safeops.llama._record import mark_of

Function = Callable[..., Any]

_ORIGINAL = "_safeops_wraps"
"""On a wrapper: what it stands for. `functools.wraps` copies this to whatever is later built on it."""


def wrap_setattr(owner: Any, stock: Function | None) -> Function:
    def __setattr__(head: nn.Module, name: str, value: Any) -> None:
        stock(head, name, value) if stock else super(owner, head).__setattr__(name, value)
        if name == "forward" and mark_of(head) is not None:
            attach(head)

    return __setattr__


def attach(head: nn.Module) -> None:
    forward: Any = vars(head).get("forward")
    if forward is None or not origin.runs_foreign_code_first(forward):
        return
    # A method stays one, since Accelerate and deepcopy bind its function anew.
    is_method = inspect.ismethod(forward) and forward.__self__ is head
    original = forward.__func__ if is_method else forward
    wrapper = _wrap_method(original) if is_method else functools.partial(_run, head, original)
    setattr(functools.update_wrapper(wrapper, original), _ORIGINAL, original)
    vars(head)["forward"] = MethodType(wrapper, head) if is_method else wrapper


def detach(head: nn.Module) -> None:
    """A wrapper that someone has since built on stays, and hands every call on."""
    forward: Any = vars(head).get("forward")
    if (original := getattr(forward, _ORIGINAL, None)) is not None and original is forward.__wrapped__:
        vars(head)["forward"] = MethodType(original, head) if inspect.ismethod(forward) else original


def _wrap_method(function: Function) -> Function:
    @compile_only_callees
    def forward(head: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mark = mark_of(head)
        return (
            function(head, *args, **kwargs) if mark is None else _forward.run(mark, head, function, None, args, kwargs)
        )

    return forward


@compile_only_callees
def _run(head: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _wrap_method(lambda _, /, *args, **kwargs: function(*args, **kwargs))(head, *args, **kwargs)
