"""Compiles the runtime, and each kind of instruction the first time that any kernel has it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable
from pathlib import Path

from tools.simcuda import _build

_FOLDER = Path(__file__).parent
_HEADERS = _build.digest(*(path.read_text() for path in sorted(_FOLDER.glob("*.h"))))
_EXACT = ["-fwrapv", "-frounding-math", "-ffp-contract=off", "-fno-math-errno"]
_COMMAND = ["gcc", "-xc", "-", "-O2", *_EXACT, "-Werror=implicit-function-declaration", f"-I{_FOLDER}", "-lm"]


@functools.cache
def runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(_build.shared_library((_FOLDER / "runtime.c").read_text(), _COMMAND, _HEADERS)))


def _name(body: str) -> str:
    return f"operation_{_build.digest(body, _HEADERS, *_EXACT)}"


def _link(body: str) -> Path:
    """Points to the library that has this function."""
    return _build.CACHE / _name(body)


@functools.cache
def _address(body: str) -> int:
    return ctypes.cast(ctypes.CDLL(str(_link(body)))[_name(body)], ctypes.c_void_p).value


def operations(bodies: Iterable[str]) -> dict[str, int]:
    """The address of the function with each body. Those that are new are compiled together."""
    bodies = sorted(set(bodies))
    if new := [body for body in bodies if not _link(body).exists()]:
        source = '#include "instructions.h"\n' + "".join(
            f"void {_name(body)}(Launch *launch, Row *rows, const int *operands, u32 lanes) {{\n{body}\n}}\n"
            for body in new
        )
        library = _build.shared_library(source, _COMMAND, _HEADERS)
        for body in new:
            with contextlib.suppress(FileExistsError):  # Another process was first.
                _link(body).hardlink_to(library)
    return {body: _address(body) for body in bodies}
