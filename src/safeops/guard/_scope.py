"""Which calls are checked: all of them, or those made while a marked module runs.

Wrappers keep the list of running modules. Hooks would miss `generate()`, a direct `forward()` as PEFT makes it and
the end of a call that Ctrl-C interrupts, and torch leaves its fused encoder where it finds one.
"""

import inspect
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from safeops._core import checks, torch_private
from safeops._core.torch_private import never_compiled, skip_frames
from safeops.guard import _operators, _wrappers
from safeops.guard._messages import explain_devices
from safeops.guard._site import running

_MARK = "_safeops_guards"

_lock = threading.RLock()
_library: torch.library.Library | None = None
_everywhere: set["Scope"] = set()
_of_models: "weakref.WeakSet[Scope]" = weakref.WeakSet()


class Scope:
    """Open from the moment that it is made, copied or unpickled. It refers to no module.

    Args:
        classes: None for all code. Otherwise the marked module's class, if that is a model and not just a layer.
    """

    def __init__(self, classes: tuple[type, ...] | None) -> None:
        global _library
        self._classes = classes
        self.has_untested_copies = bool(classes)
        with _lock:
            (_everywhere if classes is None else _of_models).add(self)
            _library = _library or _operators.install(_covers_caller)
            _operators.wrap_functions(_covers_caller)
            _wrappers.wrap(nn.Module, "__call__", _run)
            for kind in classes or ():
                _wrap_entry_points(kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Scope, (self._classes,)) if self in _everywhere or self in _of_models else (type(None), ())


def open_scopes(model: nn.Module | None) -> list[Scope]:
    if model is None:
        return [Scope(None)]
    scopes = [Scope(())]  # The layers' own, so that a pickle of one names no other class.
    for part in model.modules():
        is_model = part is model or hasattr(type(part), "generate")
        scopes += [Scope((type(part),))] if is_model else []
        vars(part)[_MARK] = (*vars(part).get(_MARK, ()), scopes[-1 if is_model else 0])
    return scopes


def close_scopes(scopes: list[Scope], model: nn.Module | None) -> None:
    global _library
    for part in () if model is None else model.modules():
        if others := tuple(scope for scope in vars(part).pop(_MARK, ()) if scope not in scopes):
            vars(part)[_MARK] = others
    for scope in scopes:  # A shallow copy of the model still has them.
        scope.has_untested_copies = False
    with _lock:
        _everywhere.difference_update(scopes)
        _of_models.difference_update(scopes)
        if not _everywhere and not _of_models:
            _wrappers.unwrap_all()
            # A kernel must not be freed under a thread that is about to run it. One that stays only passes calls on.
            if _library and threading.active_count() == 1:
                torch_private.unregister(_library)
                _library = None


def _wrap_entry_points(kind: type) -> None:
    for name in ("forward", "generate"):
        owner = next((each for each in kind.__mro__ if name in vars(each)), nn.Module)
        # The compiler has rules of its own for torch's classes, which a wrapper would hide.
        if not owner.__module__.startswith("torch.") and inspect.isfunction(vars(owner)[name]):
            _wrappers.wrap(owner, name, _run)


@skip_frames
def _run(stock: _wrappers.Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiler may be waiting for a frame to trace, so this calls no function of ours that is open to it."""
    outer, module = running.modules, args[0] if args else None
    if not isinstance(module, nn.Module) or (outer and outer[-1] is module):
        return stock(*args, **kwargs)
    try:
        running.modules = (*outer, module)
        for scope in module.__dict__.get(_MARK, ()):
            if scope and scope.has_untested_copies:
                _test_copies(module)
        return stock(*args, **kwargs)
    except RuntimeError as error:
        _explain(error, args[1:], kwargs)
        raise
    finally:
        running.modules = outer


@never_compiled
def _test_copies(model: nn.Module) -> None:
    checks.verify_copies(checks.devices_of(model))
    for scope in _scopes_of(model.modules()):
        scope.has_untested_copies = False


@never_compiled
def _explain(error: RuntimeError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _covers_caller():
        explain_devices(error, args, kwargs)


def _scopes_of(modules: Iterable[nn.Module]) -> Iterator[Scope]:
    return (scope for module in modules for scope in vars(module).get(_MARK, ()) if scope in _of_models)


def _covers_caller() -> bool:
    return bool(_everywhere) or any(_scopes_of(running.modules))
