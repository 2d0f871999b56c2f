"""A compiled decode step on a preallocated cache, in a form that a CUDA graph can replay.

A replay reads nothing on the host, so the checked mask goes in as device tensors whose shapes never change.
"""

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import upload
from safeops.attention import _dense
from safeops.attention._request import Request
from safeops.padding.internal import Mask


class DecodeStep:
    """The keys that one new, real token in each row may see. No layer has more than `capacity`."""

    def __init__(self, mask: Mask, capacity: int, device: torch.device) -> None:
        rows, columns = mask.keys.shape
        real = np.zeros((rows, capacity), dtype=bool)
        real[:, :columns] = mask.keys[:, ::-1][:, :capacity]
        self.real_by_age = upload(real, device)
        """Whether the token that many steps back is real. The new one has age 0."""
        self.columns = upload(np.array(columns), device)
        self.is_4d = mask.is_4d

    def attend(self, q: Tensor, k: Tensor, v: Tensor, request: Request, sinks: Tensor | None = None) -> Tensor:
        """[B, H, 1, D] queries to [B, 1, H, D]. A cache fills from the left, and slides once it is full."""
        width = k.shape[2]
        age = self.columns.to(q.device).clamp(max=width) - 1 - torch.arange(width, device=q.device)
        mask = self.real_by_age.to(q.device)[:, age.clamp(min=0)] & (age >= 0)
        if request.window is not None and not self.is_4d:  # A 4-D mask has the last word.
            mask = mask & (age < request.window)
        q, k, v = (x.to(request.dtype) for x in (q, k, v))
        return _dense.attend(q, k, v, sinks, mask[:, None, None], request).transpose(1, 2)
