"""Repeatable random draws."""

import contextlib
from collections.abc import Iterable, Iterator

import torch


@contextlib.contextmanager
def seeded(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Draw from `seed` on the CPU and on `devices`. The CPU's and the GPUs' own streams go on afterwards."""
    distinct = set(devices)
    gpus = [device.index for device in distinct if device.type == "cuda"]
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)):
            generator.manual_seed(seed)
        if any(device.type == "mps" for device in distinct):
            torch.mps.manual_seed(seed)
        yield
