"""State that evaluations in different threads share: a model, and torch's random numbers."""

import contextlib
import threading
from collections.abc import Iterator

from torch import nn

RANDOM_STATE = threading.RLock()
"""Held while torch's global generators are seeded or forked."""

_CHANGED = threading.Condition()
_HOLDERS: dict[nn.Module, int] = {}


@contextlib.contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread evaluates with any module of the model. Its modes and caches are one for all."""
    modules, thread = list(model.modules()), threading.get_ident()
    with _CHANGED:
        _CHANGED.wait_for(lambda: all(_HOLDERS.get(module, thread) == thread for module in modules))
        taken = [module for module in modules if module not in _HOLDERS]
        _HOLDERS.update(dict.fromkeys(taken, thread))
    try:
        yield
    finally:
        with _CHANGED:
            for module in taken:
                del _HOLDERS[module]
            _CHANGED.notify_all()
