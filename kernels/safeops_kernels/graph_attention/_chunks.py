"""Bounding the reference's memory: it runs in chunks, which the backward recomputes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 2**22
"""Elements in the largest edges x channels tensor."""


def slices(length: int, width: int) -> list[slice]:
    """At least one, for rows of `width` elements."""
    step = max(CHUNK // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, max(length, 1), step)]


def call(function: Callable[..., Any], chunks: list[slice], *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False) if len(chunks) > 1 else function(*args)


def concatenated(function: Callable[..., Tensor], chunks: list[slice], *args: Any) -> Tensor:
    """`function(chunk, *args)` for each chunk of edges, joined along the edges."""
    return torch.cat([call(function, chunks, chunk, *args) for chunk in chunks], 1)


def summed(function: Callable[..., Tensor], chunks: list[slice], *args: Any) -> Tensor:
    total: Tensor = call(function, chunks, chunks[0], *args)
    for chunk in chunks[1:]:
        total = total + call(function, chunks, chunk, *args)
    return total
