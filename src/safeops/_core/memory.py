"""Sizes in bytes."""

import torch

from safeops._core.backends import PLANNED_GPU, total_memory


def readable(size: int) -> str:
    """Bytes in the largest binary unit that keeps them at 1 or more."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def total_on_gpu(device: torch.device) -> int:
    """The card's memory, or the share of it to which this process has limited itself."""
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
    return int(share * total_memory(device))


def free_on_gpu(device: torch.device) -> int:
    """What this process could still allocate, torch's unused cache included."""
    if planned := PLANNED_GPU.get():
        return max(planned.total_memory - planned.traced_bytes(), 0)
    in_reach = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(min(in_reach, total_on_gpu(device)) - torch.cuda.memory_allocated(device))
