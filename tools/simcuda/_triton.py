"""A Triton driver. Triton specialises and compiles as on a GPU, up to PTX, and this runs that PTX."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import driver

from tools.simcuda import _counts, _native
from tools.simcuda._machine import settings
from tools.simcuda.ptx.kernel import Kernel

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_SHARED_KIB = {(8, 0): 163, (9, 0): 227, (10, 0): 227}
_FLOAT_FORMATS = {"fp16": "e", "fp32": "f", "f32": "f", "fp64": "d"}


class _Target(GPUTarget):
    """Marks a compilation as the simulator's. Others in the process still go through ptxas."""


def _flatten(kinds: Any, args: Any) -> Iterator[tuple[str, Any]]:
    for kind, arg in zip(kinds, args, strict=True):
        if isinstance(kind, tuple):
            yield from _flatten(kind, arg)
        elif kind != "constexpr":
            yield kind, arg


def _address(tensor: Any, position: int) -> int:
    current = _native.current_device()
    if tensor.data_ptr() and (tensor.device.type, tensor.device.index) != ("cuda", current):
        raise ValueError(
            f"Pointer argument (at {position}) cannot be accessed from Triton: "
            f"it is on {tensor.device}, and the current device is cuda:{current}"
        )
    return tensor.data_ptr()


def _span(tensor: Any) -> tuple[int, int]:
    """The address of the first element, and the one past the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def _scalar_bits(kind: str, value: float) -> int:
    if kind in _FLOAT_FORMATS:
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[kind], value), "little")
    return _scalar_bits("fp32", value) >> 16 if kind == "bf16" else value % 2**64


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.kinds, self.metadata = list(source.signature.values()), metadata

    def __call__(self, x: int, y: int, z: int, stream: int, kernel: Kernel, *rest: Any) -> None:
        grid, words, spans = (x, y, z), [], []
        for position, (kind, arg) in enumerate(_flatten(self.kinds, rest[-len(self.kinds) :] if self.kinds else ())):
            if kind.startswith("*"):
                words.append(_address(arg, position))
                spans.append(_span(arg))
            else:
                words.append(_scalar_bits(kind, arg))
        if 0 in grid:
            return
        if not all(0 < size <= largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument (the grid {grid} exceeds {_LARGEST_GRID})")
        total = longest = 0
        if settings.runs_kernels:
            total, longest = kernel.run(grid, self.metadata.num_warps, self.metadata.shared, words, spans)
        _counts.count_kernel(
            _counts.KernelLaunch(
                name=kernel.name, programs=math.prod(grid), instructions=total, longest_program=longest
            )
        )


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        kib = _SHARED_KIB.get(settings.capability, 64 if settings.capability < (8, 0) else 99)
        return {"max_shared_mem": kib * 1024, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}

    def load_binary(self, name: str, ptx: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """The module, the function, its registers and spills (unknown without ptxas), and its most threads."""
        kernel = Kernel(name, ptx.decode())
        return kernel, kernel, 0, 0, 1024

    def unload_module(self, module: Kernel) -> None:
        pass


class _Driver:
    launcher_cls = _Launcher
    utils = _Utilities()

    def get_current_target(self) -> GPUTarget:
        major, minor = settings.capability
        return _Target("cuda", 10 * major + minor, 32)

    def get_current_device(self) -> int:
        """Triton only files its compiled kernels under this, and ours differ by capability, not by device."""
        return self.get_current_target().arch

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., Any]:
        raise NotImplementedError("The simulator gives no timing, so it cannot autotune.")


def install() -> None:
    driver.set_active(_Driver())
    make_cubin, backend_hash = CUDABackend.make_cubin, CUDABackend.hash

    def keep_ptx(self: CUDABackend, ptx: str, *args: Any) -> bytes:
        return ptx.encode() if isinstance(self.target, _Target) else make_cubin(self, ptx, *args)

    def hash_apart(self: CUDABackend) -> str:
        """Keeps a real GPU from ever finding these "binaries" in Triton's cache."""
        return f"simulated-{self.target.arch}" if isinstance(self.target, _Target) else backend_hash(self)

    CUDABackend.make_cubin, CUDABackend.hash = keep_ptx, hash_apart
