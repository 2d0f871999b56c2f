"""Every change that the patch makes to the whole process, and the way back."""

import functools
import importlib.abc
import importlib.machinery
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from safeops._hf.origin import package_of

Function = Callable[..., Any]

_LOCK = threading.RLock()
_changes: list[tuple[Any, str, Any, Any]] = []
"""Each owner, the attribute, what the owner itself had there or None, and what it has now."""


def is_ours(value: Any) -> bool:
    return package_of(getattr(value, "fget", value)) == "safeops"


def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Set an attribute to `make(what it was)`, unless it is ours already. What it was is None if inherited."""
    with _LOCK:
        stock = vars(owner).get(name)
        if not is_ours(stock):
            replacement = make(stock)
            setattr(owner, name, replacement)
            _changes.append((owner, name, stock, replacement))


def wrapper(stock: Function, around: Function) -> Function:
    """A function that looks like `stock`, and calls `around(stock, *args, **kwargs)`."""

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    # torch.compile keeps its graphs, and counts recompilations, by code object.
    wrapped.__code__ = wrapped.__code__.replace()  # type: ignore[attr-defined]
    return wrapped


def wrap(owner: Any, name: str, around: Function) -> None:
    """Put such a wrapper on a function that `owner` itself defines, if this release has it."""
    if name in getattr(owner, "__dict__", ()):
        replace(owner, name, lambda stock: wrapper(stock, around))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str) -> None:
        self.name = name
        self.installs: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), [run(module) for run in self.installs.values()])
        return spec


def when_imported(name: str, install: Callable[[ModuleType], None], purpose: str = "") -> None:
    """Change a module now or, since importing it takes seconds, once someone else does: once for each purpose."""
    with _LOCK:
        if name in sys.modules:
            install(sys.modules[name])
            return
        watchers = [finder for finder in sys.meta_path if isinstance(finder, _Watcher) and finder.name == name]
        if not watchers:
            watchers.append(_Watcher(name))
            sys.meta_path.insert(0, watchers[0])
        watchers[0].installs[purpose] = install


def restore() -> None:
    """Undo it all. A wrapper that someone has since built on stays, and hands every call on."""
    with _LOCK:
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
        while _changes:
            owner, name, stock, replacement = _changes.pop()
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if stock is None else setattr(owner, name, stock)
