"""What a back end is asked to do."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from safeops.padding import SequenceLayout

MAX_SEQUENCES = 65535
"""In one launch of a GPU attention kernel, where they are an axis of the grid."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """Everything that decides whether a back end can serve a call, known before any tensor exists."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    """The larger of the keys' and the values'."""
    causal: bool = True
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    needs_grad: bool = True
    is_transformed: bool = False
    """Whether it runs under `torch.func`."""
    model_kernel: str | None = None
    """The name of the flash kernel that the model came with."""
    window_spans_holes: bool = False
    query_elements: int = 0
    is_rectangular: bool = False
    """Whether one SDPA call serves it with no mask and no padding, as in a stock model."""
    is_padded_batch: bool = False
    """Whether it runs on the batch as it came, under a mask."""

    @property
    def window_size(self) -> tuple[int, int]:
        """The window as GPU kernels count it: keys to the left and to the right, -1 for all."""
        reach = -1 if self.window is None else self.window - 1
        return reach, 0 if self.causal else reach


class Job(NamedTuple):
    """A request with its checked [T, H, D] tensors. It is all that a back end is given."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    queries: SequenceLayout
    keys: SequenceLayout
    request: Request
