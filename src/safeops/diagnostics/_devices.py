"""All that the diagnostics ask of the hardware."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from safeops._core.backends import Gpu, gpu_of
from safeops._core.memory import free_on_gpu, total_on_gpu
from safeops.errors import InputError, UnsupportedError

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True, kw_only=True)
class Memory:
    name: str
    total: int
    free: int
    """What this process could still allocate, its allocator's cache included."""
    others: int
    """What other processes hold. On a GPU, this process's CUDA context is part of it."""


def gpus() -> list[torch.device]:
    return (
        [torch.device("cuda", index) for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )


def parse(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f'device is {device!r}. Pass a device such as "cpu" or "cuda:0".') from error


def gpu_to_plan_for(device: torch.device, total_memory: int | None) -> Gpu | None:
    """That GPU if this machine has it, and else one like an 80 GiB A100. None for the CPU."""
    if device.type == "cpu":
        if total_memory is not None:
            raise InputError('gpu_memory is given, but device is "cpu". Pass device="cuda", or leave gpu_memory out.')
        return None
    if device.type != "cuda":
        raise UnsupportedError(f'The kernels of {device} are not known. Pass device="cuda" or device="cpu".')
    found = gpu_of(resolve(device)) if gpus() else Gpu((8, 0), 80 * 2**30, 108)
    return found._replace(total_memory=total_memory or found.total_memory)


def resolve(device: torch.device | str | int) -> torch.device:
    found = parse(device)
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda":
        raise UnsupportedError(f"The free memory of {found} is not known. Compare total_bytes with it yourself.")
    if found.index is None and gpus():
        found = torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    if found not in gpus():
        raise InputError(f"There is no {found}: torch sees {len(gpus())} GPUs.")
    return found


def memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        total, free = total_on_gpu(device), free_on_gpu(device)
        others = max(total - free - torch.cuda.memory_allocated(device), 0)
        return Memory(name=torch.cuda.get_device_name(device), total=total, free=free, others=others)
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    # A container is killed at its own limit, whatever the host has free. No limit reads as "max".
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        total, free = min(total, limit), min(free, max(limit - int(used["anon"]) - int(used["shmem"]), 0))
    return Memory(
        name="host memory", total=total, free=free, others=max(total - free - psutil.Process().memory_info().rss, 0)
    )
