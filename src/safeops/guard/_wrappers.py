"""Wrappers on functions that the whole process shares, and the way back. `torch.compile` traces straight through."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from safeops._core.torch_private import is_tracing, skip_frames

Function = Callable[..., Any]

_wrapped: dict[tuple[Any, str], Function] = {}


def wrap(owner: Any, name: str, around: Function) -> None:
    """Have calls of an attribute of a class or a Python module go to `around(stock, args, kwargs)`."""
    ours, stock = _wrapped.get((owner, name)), vars(owner)[name]
    if ours is None or inspect.unwrap(stock, stop=lambda link: link is ours) is not ours:
        _wrapped[owner, name] = _wrapper(stock, around)
        setattr(owner, name, _wrapped[owner, name])


def unwrap_all() -> None:
    """A wrapper that someone has since built on stays."""
    for (owner, name), ours in list(_wrapped.items()):
        if vars(owner).get(name) is ours:
            setattr(owner, name, vars(_wrapped.pop((owner, name)))["__wrapped__"])


def _wrapper(stock: Function, around: Function) -> Function:
    tracing, hide = is_tracing, _hide_own_frames

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return stock(*args, **kwargs)
        try:
            return around(stock, args, kwargs)
        except Exception as error:
            hide(error)
            raise  # A bare raise does not add this frame again.

    # TorchScript, and our own patch, take a function's globals for those of the code that it wraps.
    names = getattr(stock, "__globals__", globals())
    return functools.wraps(stock)(types.FunctionType(skip_frames(wrapper).__code__, names, closure=wrapper.__closure__))


@skip_frames
def _hide_own_frames(error: Exception) -> None:
    """The wrapper's, and that of its `around`."""
    trace = error.__traceback__ and error.__traceback__.tb_next
    error.__traceback__ = trace and trace.tb_next
