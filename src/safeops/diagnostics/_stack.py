"""Where in a model an error was raised, for a report."""

import traceback
from types import FrameType

from torch import nn

from safeops._core.torch_private import MODULE_CALL


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Outermost first, each with its line."""
    return list(traceback.walk_tb(error.__traceback__))


def module_calls(frames: list[tuple[FrameType, int]]) -> list[FrameType]:
    """The frames whose `self`, `args` and `kwargs` are a module and what it was called with."""
    return [frame for frame, _ in frames if frame.f_code is MODULE_CALL]


def name_of(calls: list[FrameType]) -> str:
    """The innermost module, by its path from the outermost one that holds it."""
    modules: list[nn.Module] = [call.f_locals["self"] for call in calls]
    kind = type(modules[-1]).__name__
    path = next(name for outer in modules for name, module in outer.named_modules() if module is modules[-1])
    return f"{path} ({kind})" if path else kind
