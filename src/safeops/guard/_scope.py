"""Which calls are checked: all of them, or those that a guarded model makes.

A model's calls are recognised by the Python stack. Hooks would miss `generate()`, a direct `forward()` as PEFT makes
it, and the end of a call that Ctrl-C interrupts.
"""

import inspect
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from safeops._core import torch_private
from safeops.guard import _operators
from safeops.guard._site import stack

_MARK = "_safeops_guards"

_lock = threading.RLock()
_library: torch.library.Library | None = None
_everywhere: set["Scope"] = set()
_of_models: "weakref.WeakSet[Scope]" = weakref.WeakSet()
_entry_points: set[CodeType] = set()
"""The `forward` and `generate` of guarded models' classes. No other function's variables are read."""


class Scope:
    """Open from the moment that it is made, copied or unpickled. It does not refer to its model, so that a copy of
    one layer is not a copy of them all.
    """

    def __init__(self, classes: tuple[type, ...] | None) -> None:
        global _library
        self._classes = classes
        methods = (getattr(kind, name, None) for kind in classes or () for name in ("forward", "generate"))
        functions = (inspect.unwrap(method) for method in methods if method is not None)
        with _lock:
            _entry_points.update(function.__code__ for function in functions if inspect.isfunction(function))
            (_everywhere if classes is None else _of_models).add(self)
            _library = _library or _operators.install(_covers_caller)

    @classmethod
    def of(cls, model: nn.Module | None) -> "Scope":
        if model is None:
            return cls(None)
        scope = cls(tuple({type(part) for part in model.modules() if part is model or hasattr(type(part), "generate")}))
        for part in model.modules():
            vars(part)[_MARK] = (*vars(part).get(_MARK, ()), scope)
        return scope

    def close(self, model: nn.Module | None) -> None:
        global _library
        for part in () if model is None else model.modules():
            if others := tuple(scope for scope in vars(part).pop(_MARK, ()) if scope is not self):
                vars(part)[_MARK] = others
        with _lock:
            _everywhere.discard(self)
            _of_models.discard(self)
            # A kernel must not be freed under a thread that is about to run it. One that stays only passes calls on.
            if _library and not _everywhere and not _of_models and threading.active_count() == 1:
                torch_private.unregister(_library)
                _library = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (Scope, (self._classes,)) if self in _everywhere or self in _of_models else (type(None), ())


def _is_guarded(module: object) -> bool:
    return any(scope in _of_models for scope in getattr(module, "__dict__", {}).get(_MARK, ()) if scope)


def _self_of(frame: FrameType) -> object:
    """Before Python 3.13, reading a frame's variables leaves it a copy of them, which would keep activations alive."""
    variables = frame.f_locals
    found = variables.get("self")
    # Three references are the frame's and ours. A further one is the function's own `locals()`.
    if type(variables) is dict and sys.getrefcount(variables) == 3 and frame.f_trace is None:
        variables.clear()
    return found


def _covers_caller() -> bool:
    if _everywhere or not _of_models:
        return bool(_everywhere)
    return any(
        _is_guarded(_self_of(frame))
        for frame in stack()
        if frame.f_code is torch_private.MODULE_CALL or frame.f_code in _entry_points
    )
