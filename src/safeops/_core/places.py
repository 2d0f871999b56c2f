"""The lines of code that an error message points to."""

import inspect
import os
import site
import sysconfig
from collections.abc import Iterable
from types import FrameType

import torch

_TORCH = (os.path.dirname(inspect.getfile(torch)) + os.sep, "<eval_with_key>")
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")


def nearest_lines(frames: Iterable[tuple[FrameType, int]], *skipped: str) -> tuple[str, ...]:
    """Given the innermost frame first: the nearest line outside torch and the `skipped` folders and, if that is in a
    library, the nearest in the user's code. A GPU's backward thread has none.
    """
    lines = [f"{frame.f_code.co_filename}:{number}" for frame, number in frames]
    lines = [line for line in lines if not line.startswith((*_TORCH, *skipped))]
    users = [line for line in lines if not line.startswith(_LIBRARIES)]
    return tuple(dict.fromkeys(lines[:1] + users[:1]))
