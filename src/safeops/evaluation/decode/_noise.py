"""Exponential noise for sampling. A row's depends only on its seed and on how often it has drawn.

Run folders record which scheme made them, so neither may ever change.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import upload

GENERATORS = "generators"
"""A torch generator for each row, which draws what generate() draws for it alone, in a launch for each row."""
HASHES = "hashes"
"""A hash of the token's id under two keys that the host draws for each row. It is the same on every device."""
SCHEMES = GENERATORS, HASHES


def default(device: torch.device) -> str:
    return GENERATORS if device.type == "cpu" else HASHES


def stream(scheme: str, seed: int, device: torch.device) -> Any:
    return torch.Generator(device).manual_seed(seed) if scheme == GENERATORS else random.Random(seed)


def draw(scheme: str, streams: Sequence[Any], width: int, device: torch.device) -> Tensor:
    if scheme == GENERATORS:
        noise = torch.empty(len(streams), width, dtype=torch.float32, device=device)
        for row, generator in zip(noise, streams, strict=True):
            row.exponential_(generator=generator)
        return noise
    keys = np.array([(source.getrandbits(32) | 1, source.getrandbits(32)) for source in streams], np.uint32)
    factor, offset = upload(keys.view(np.int32), device).split(1, 1)
    bits = torch.arange(width, dtype=torch.int32, device=device) * factor
    bits += offset
    for shift, odd in ((16, 0x2C9277B5), (13, 0x5F356495), (16, 0x41C64E6D)):  # Products wrap around.
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        bits *= odd
    # The smallest noise wins, and floats are densest there. None may be 0 or infinite.
    uniform: Tensor = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_()
