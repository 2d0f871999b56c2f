"""What the simulated machine is like, and context managers that change it for a while."""

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from tools.simcuda import _native


@dataclasses.dataclass
class Settings:
    capability: tuple[int, ...]
    runs_kernels: bool
    flash_takes_float32: bool = False


settings = Settings(
    capability=tuple(map(int, os.environ.get("SIMCUDA_CAPABILITY", "9.0").split("."))),
    runs_kernels=os.environ.get("SIMCUDA_KERNELS") != "skip",
)


@contextlib.contextmanager
def _changed(owners: Sequence[object], name: str, value: object) -> Iterator[None]:
    _native.library()  # Refuses where there is no simulator to change.
    before = [getattr(owner, name) for owner in owners]
    for owner in owners:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, old in zip(owners, before, strict=True):
            setattr(owner, name, old)


def _memories(device: int | None) -> list[_native.Memory]:
    return [_native.memory(index) for index in (range(_native.DEVICES) if device is None else [device])]


def capability(major: int, minor: int) -> AbstractContextManager[None]:
    """Both GPUs have this compute capability, and Triton compiles for it."""
    return _changed([settings], "capability", (major, minor))


def skip_kernels() -> AbstractContextManager[None]:
    """Triton launches are checked and counted but not run, so their outputs hold garbage."""
    return _changed([settings], "runs_kernels", False)


def flash_in_float32() -> AbstractContextManager[None]:
    """The variable-length flash kernel also takes float32, so that its callers can be held to tight tolerances."""
    return _changed([settings], "flash_takes_float32", True)


def memory_limit(total_bytes: int, device: int | None = None) -> AbstractContextManager[None]:
    """Each GPU, or the one named, has this much memory in all. Tensors that already exist count against it."""
    return _changed(_memories(device), "capacity", total_bytes)


def memory_held_elsewhere(held_bytes: int, device: int | None = None) -> AbstractContextManager[None]:
    """Another process holds this much of each GPU, or of the one named."""
    return _changed(_memories(device), "held_elsewhere", held_bytes)


def faulty_link() -> AbstractContextManager[None]:
    """Every copy from one GPU to the other arrives with one bit flipped."""
    return _changed([ctypes.c_bool.in_dll(_native.library(), "simcuda_link_is_faulty")], "value", True)
