"""Attention on the padded batch, under the caller's mask or one built from its padding and documents."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops.attention import _dense
from safeops.attention._request import Request
from safeops.errors import MaskError
from safeops.padding.internal import Mask, visible


class PaddedBatch:
    """Keeps each mask that it builds for the other layers."""

    def __init__(self, mask: Mask, real: Array, splits: Array, needs_weights: bool) -> None:
        self.mask, self.real, self.splits, self.needs_weights = mask, real, splits, needs_weights
        is_whole = mask.dense is None and mask.keys.shape == real.shape and bool(real.all())
        self.is_plain = is_whole and not (needs_weights or splits.any())
        """Whether every row is one whole sequence, which SDPA serves with no mask."""
        self._masks: dict[tuple[object, ...], tuple[Tensor | None, Tensor | None]] = {}

    def decode_step(self, width: int, request: Request) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """`attend` as one bare call of SDPA, where that serves. The host sets the pace of a decode step."""
        if self.real.shape[1] > 1 or self.mask.dense is not None or self.needs_weights:
            return None
        mask, sees_nothing = self._mask(width, request)
        if sees_nothing is not None or request.softcap or request.has_sinks:
            return None
        return lambda q, k, v: _dense.decode_step(q, k, v, mask, request.dropout, request.scale)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, request: Request
    ) -> tuple[Tensor, Tensor | None]:
        """[B, H, S, D] tensors to [B, S, H, D] and the weights, if wanted."""
        if self.is_plain and k.shape[2] == q.shape[2] and not (request.window or request.softcap or request.has_sinks):
            return _dense.sdpa(q, k, v, None, None, request, request.causal and q.shape[2] > 1).transpose(1, 2), None
        mask, sees_nothing = self._mask(k.shape[2], request)
        if self.mask.dense is not None and mask is not None and mask.is_floating_point():
            # Not cached: a learned bias must join the graph anew in each checkpointed layer.
            lowest = torch.finfo(q.dtype).min
            mask = mask.to(q.dtype).clamp(min=lowest).masked_fill(~visible(mask), -torch.inf)
            mask = mask if sees_nothing is None else mask.masked_fill(sees_nothing, 0)
        weights = None
        if self.needs_weights:
            out, weights = _dense.explicit(q, k, v, sinks, mask, request, sees_nothing)
        else:
            out = _dense.attend(q, k, v, sinks, mask, request)
        if sees_nothing is not None:
            out = out.masked_fill(sees_nothing, 0)
        return out.transpose(1, 2), weights

    def _mask(self, width: int, request: Request) -> tuple[Tensor | None, Tensor | None]:
        """The mask, and the queries that see nothing, which it lets see everything to keep softmax finite."""
        key = (width, request.device, request.dtype, request.causal, request.window)
        if key not in self._masks:
            if self.mask.dense is None:
                mask, sees_nothing = self._build_mask(width, request)
            else:
                mask = self.mask.dense
                if mask.shape[-1] > width:
                    raise MaskError(f"attention_mask has {mask.shape[-1]} keys but the layer has {width}.")
                if self.splits.any():
                    same = self._same_document(mask.shape[-1], mask.device)
                    mask = mask & same if mask.dtype == torch.bool else mask.where(same, -torch.inf)
                sees_nothing = ~visible(mask).any(-1, keepdim=True).to(request.device)
            if mask is not None and sees_nothing is not None and mask.dtype == torch.bool:
                mask = mask.to(request.device) | sees_nothing
            self._masks[key] = mask, sees_nothing
        mask, sees_nothing = self._masks[key]
        if mask is None:
            return None, sees_nothing
        if (missing := width - mask.shape[-1]) > 0:  # The unfilled part of a preallocated cache.
            mask = torch.nn.functional.pad(mask, (0, missing), value=False if mask.dtype == torch.bool else -torch.inf)
        return mask.to(request.device), sees_nothing

    def _build_mask(self, width: int, request: Request) -> tuple[Tensor | None, Tensor | None]:
        device, length = request.device, self.real.shape[1]
        keys = self.mask.keys[:, -width:]
        seen = keys.shape[1]
        keys = np.pad(keys, ((0, 0), (0, width - seen))) if seen < width else keys
        sees_nothing = None if self.real.all() else upload(~self.real, device)[:, None, :, None]
        if length == 1 and (request.window is None or request.window >= seen):
            if sees_nothing is None and not keys.all():
                return _additive(keys, request), None
            return (None if keys.all() else upload(keys, device)[:, None, None]), sees_nothing
        columns = torch.arange(width, device=device)
        mask = _dense.band(columns[seen - length : seen], columns, request) & upload(keys, device)[:, None, None]
        return (mask & self._same_document(width, device) if self.splits.any() else mask), sees_nothing

    def _same_document(self, width: int, device: torch.device) -> Tensor:
        length = self.splits.shape[1]
        document = upload(np.pad(self.splits.cumsum(1), ((0, 0), (0, width - length))), device)
        return document[:, None, :length, None] == document[:, None, None]


def _additive(keys: Array, request: Request) -> Tensor:
    """A decode step's mask as SDPA would remake it in every layer: 0 and -inf, in rows aligned to 16 entries."""
    rows, width = keys.shape
    aligned = np.zeros((rows, 1, 1, width + -width % 16), dtype=bool)
    aligned[:, 0, 0, :width] = keys
    return upload(aligned, request.device).to(request.dtype).log_()[..., :width]
