"""The functions of `torch.cuda`, which a CPU build has only as stubs that raise."""

import atexit
import contextlib
import dataclasses
import os
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.types import Device

from tools.simcuda import _counts, _native
from tools.simcuda._machine import settings

NAME = "simulated GPU"


def device_index(device: Device = None) -> int:
    if device is not None and not isinstance(device, int):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    if device is not None and not 0 <= device < _native.DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _native.current_device() if device is None else device


def _memory(device: Device) -> _native.Memory:
    return _native.memory(device_index(device))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Properties:
    major: int
    minor: int
    total_memory: int
    name: str = NAME
    gcnArchName: str = ""
    # An H100's, for code that sizes its grid or picks its kernel by them.
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120


_REPLACEMENTS: dict[str, Any] = {}


def _replaces(function: Any) -> Any:
    """Marks the replacement for the function of the same name in `torch.cuda`."""
    _REPLACEMENTS[function.__name__] = function
    return function


@_replaces
def is_available() -> bool:
    return True


@_replaces
def device_count() -> int:
    return 1 if os.environ.get("CUDA_VISIBLE_DEVICES") == "0" else _native.DEVICES


@_replaces
def current_device() -> int:
    return _native.current_device()


@_replaces
def set_device(device: Device) -> None:
    if not (isinstance(device, int) and device < 0):
        _native.library().simcuda_set_device(device_index(device))


@_replaces
def _exchange_device(index: int) -> int:
    before = current_device() if index >= 0 else -1
    set_device(index)
    return before


@_replaces
def _maybe_exchange_device(index: int) -> int:
    return _exchange_device(index)


@_replaces
def get_device_properties(device: Device = None) -> _Properties:
    major, minor = settings.capability
    return _Properties(major=major, minor=minor, total_memory=_memory(device).capacity)


@_replaces
def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or settings.capability >= (8, 0)


@_replaces
def synchronize(device: Device = None) -> None:
    _counts.count("sync explicit")


@_replaces
def current_stream(device: Device = None) -> torch.Stream:
    return torch.Stream(torch.device("cuda", device_index(device)))


@_replaces
def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


@_replaces
def is_current_stream_capturing() -> bool:
    return False


@_replaces
def empty_cache() -> None:
    """Nothing is cached: freed memory is free at once."""


@_replaces
def mem_get_info(device: Device = None) -> tuple[int, int]:
    memory = _memory(device)
    return max(memory.capacity - memory.held_elsewhere - memory.allocated, 0), memory.capacity


@_replaces
def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """As if the card had shrunk."""
    _memory(device).capacity = int(fraction * _memory(device).capacity)


@_replaces
def get_per_process_memory_fraction(device: Device = None) -> float:
    return 1.0


@_replaces
def memory_stats(device: Device = None) -> dict[str, int]:
    """`memory_allocated`, `max_memory_reserved` and their like read this."""
    memory = _memory(device)
    return {
        f"{kind}_bytes.all.{when}": amount
        for kind in ("allocated", "reserved", "active")
        for when, amount in (("current", memory.allocated), ("peak", memory.peak))
    }


@_replaces
def reset_peak_memory_stats(device: Device = None) -> None:
    memory = _memory(device)
    memory.peak = memory.allocated


@_replaces
def manual_seed(seed: int) -> None:
    """One random stream serves the CPU and both GPUs."""
    torch.default_generator.manual_seed(int(seed))


@_replaces
def get_rng_state(device: Device = "cuda") -> Tensor:
    return torch.get_rng_state()


@_replaces
def set_rng_state(new_state: Tensor, device: Device = "cuda") -> None:
    torch.set_rng_state(new_state)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _move_storage(storage: UntypedStorage, device: Device, non_blocking: bool = False) -> UntypedStorage:
    return _bytes_of(storage).to(device, non_blocking=non_blocking).untyped_storage()


def _install_storages() -> None:
    """Pickling and deepcopy make storages directly, and a CPU build makes none on CUDA."""
    clone = UntypedStorage.clone
    UntypedStorage.clone = lambda self: _bytes_of(self).clone().untyped_storage() if self.is_cuda else clone(self)
    UntypedStorage.to = _move_storage
    UntypedStorage.cuda = lambda self, device=None, non_blocking=False: _move_storage(
        self, device_index(device), non_blocking
    )


def _wait_for_backward_threads() -> None:
    """A device's thread can outlast `backward()`, and is then the one to free the Python context of that call. It needs
    the interpreter's lock for that, and aborts the process if Python has begun to end.

    Each thread takes its tasks in turn, so it is done once it has run another. This one carries no Python context.
    """
    with torch.inference_mode(False):
        leaves = tuple(torch.empty(0, device=index, requires_grad=True) for index in range(_native.DEVICES))
        gradients = tuple(map(torch.empty_like, leaves))
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward(leaves, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True)


def install() -> None:
    for name, function in _REPLACEMENTS.items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, function)
    for function in (empty_cache, memory_stats, reset_peak_memory_stats):
        for module in (torch.accelerator, torch.accelerator.memory):
            setattr(module, function.__name__, function)
    torch.cuda._initialized = True
    atexit.register(_wait_for_backward_threads)
    torch._C._cuda_getCurrentRawStream = lambda index: 0  # bitsandbytes looks it up as PEFT imports it.
    torch.cuda.default_generators = (torch.default_generator,) * _native.DEVICES
    Tensor.pin_memory = lambda self, device=None: self.clone()
    _install_storages()
