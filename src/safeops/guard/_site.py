"""Where an operation was called: in which modules, and on which line."""

import contextlib
import inspect
import os
import threading
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import nn

from safeops._core.places import nearest_lines


class _Running(threading.local):
    modules: tuple[nn.Module, ...] = ()
    """Those with a call in progress, outermost first."""


running = _Running()


@dataclass(frozen=True)
class Site:
    modules: tuple[nn.Module, ...]
    lines: tuple[str, ...]
    """The nearest outside torch and, if that is in a library, the nearest in the user's own code."""

    @classmethod
    def of_caller(cls, *, table: str = "", trace: TracebackType | None = None) -> "Site":
        """`table` is the path of a table whose lookup may have been compiled, so that it is not seen to run."""
        frames = (*reversed(list(traceback.walk_tb(trace))), *traceback.walk_stack(inspect.currentframe()))
        found = (part for module in running.modules for path, part in module.named_modules() if table and path == table)
        unseen = [part for part in found if not any(part is module for module in running.modules)]
        return cls((*running.modules, *unseen[:1]), nearest_lines(frames, os.path.dirname(__file__) + os.sep))

    def describe(self, device: torch.device | None = None) -> str:
        parts = (self._path(), device and f"on {device}", self.lines and f"at {', called from '.join(self.lines)}")
        return f"This is {', '.join(str(part) for part in parts if part)}."

    def _path(self) -> str:
        """Of the innermost module that belongs to the outermost."""
        if not self.modules:
            return ""
        paths = {id(part): path for path, part in self.modules[0].named_modules(prefix=type(self.modules[0]).__name__)}
        return f"in {next(paths[id(module)] for module in reversed(self.modules) if id(module) in paths)}"

    def token_table(self) -> nn.Module | None:
        """The input embedding of the nearest transformers model, if that declares that it reads text."""
        model: Any = next((each for each in reversed(self.modules) if hasattr(type(each), "main_input_name")), None)
        if model is not None and "text" in getattr(model, "input_modalities", "text"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                table: nn.Module = model.get_input_embeddings()
                return table if any(hasattr(part, "num_embeddings") for part in table.modules()) else None
        return None
