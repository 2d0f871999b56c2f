"""Two simulated GPUs for a CPU-only torch. docs/contributing/simulator.md is the manual.

`python -m tools.simcuda ...` runs Python with them. Importing this package changes nothing, and works anywhere.
"""

from tools.simcuda._counts import Counts, KernelLaunch, counting
from tools.simcuda._machine import (
    capability,
    faulty_link,
    flash_in_float32,
    memory_held_elsewhere,
    memory_limit,
    skip_kernels,
)
from tools.simcuda._native import is_active

__all__ = [
    "Counts",
    "KernelLaunch",
    "capability",
    "counting",
    "faulty_link",
    "flash_in_float32",
    "is_active",
    "memory_held_elsewhere",
    "memory_limit",
    "skip_kernels",
]
