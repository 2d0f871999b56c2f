"""Where a refused operation was called, read from the Python stack."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

_NOT_THE_CALLER = tuple(os.path.dirname(path) + os.sep for path in (inspect.getfile(torch), __file__))


def stack() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


@dataclass(frozen=True)
class Site:
    modules: list[nn.Module]
    """Those with a method in progress, innermost first."""
    path: str
    """Of the innermost one that belongs to the outermost."""
    line: str
    names: str
    """Hints at the cause, in lower case: the caller's file, class, function and variables, and its module's inputs."""

    @classmethod
    def of_caller(cls) -> "Site":
        frames = list(stack())
        owners = (frame.f_locals.get("self") for frame in frames if "self" in frame.f_code.co_varnames[:1])
        modules = list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())
        path = ""
        if modules:
            paths = {id(part): name for name, part in modules[-1].named_modules(prefix=type(modules[-1]).__name__)}
            path = next(paths[id(module)] for module in modules if id(module) in paths)
        callers = [frame for frame in frames if not frame.f_code.co_filename.startswith(_NOT_THE_CALLER)]
        if not callers:  # On a GPU the backward pass has a thread of its own.
            return cls(modules, path, "", "")
        code = callers[0].f_code
        owner = type(callers[0].f_locals.get("self")).__name__
        functions = (frame.f_code.co_name for frame in callers[:2])
        forward = next((frame.f_code for frame in callers if frame.f_code.co_name == "forward"), code)
        inputs = forward.co_varnames[: forward.co_argcount]
        names = " ".join([os.path.basename(code.co_filename), owner, *functions, *code.co_varnames, *inputs])
        return cls(modules, path, f"{code.co_filename}:{callers[0].f_lineno}", names.lower())

    def describe(self, device: torch.device) -> str:
        parts = (self.path and f"in {self.path}", f"on {device}", self.line and f"at {self.line}")
        return f"This is {', '.join(filter(None, parts))}."

    def setting(self, name: str) -> object:
        """From the nearest transformers config that has it."""
        configs = (getattr(module, "config", None) for module in self.modules)
        found = (
            getattr(each, name, None) for config in configs for each in (config, getattr(config, "text_config", 0))
        )
        return next((value for value in found if value is not None), None)
