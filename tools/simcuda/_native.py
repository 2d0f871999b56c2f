"""Python's side of the C++ under native/."""

import ctypes

DEVICES = 2

_library: ctypes.CDLL | None = None


class Memory(ctypes.Structure):
    """One device's memory in bytes, as in native/memory.cpp."""

    _fields_ = [(name, ctypes.c_int64) for name in ("capacity", "held_elsewhere", "allocated", "peak")]


def load() -> None:
    from tools.simcuda import _build

    global _library
    # PyDLL keeps the interpreter's lock: the calls are short, and some reach torch's Python hooks.
    _library = ctypes.PyDLL(str(_build.device_library()))
    _library.simcuda_totals.restype = ctypes.c_char_p


def is_active() -> bool:
    """Whether this process's CUDA devices are simulated."""
    import torch  # noqa: F401  Its import is what starts the simulator.

    return _library is not None


def library() -> ctypes.CDLL:
    if _library is None and not is_active():
        raise RuntimeError("This needs the GPU simulator. Start Python as `python -m tools.simcuda ...`.")
    return _library


def current_device() -> int:
    return library().simcuda_current_device()


def memory(index: int) -> Memory:
    return (Memory * DEVICES).in_dll(library(), "simcuda_memory")[index]
