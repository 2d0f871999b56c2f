"""How one call's attention is computed, given its checked mask."""

import functools
import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core.backends import compute_dtype
from safeops._core.checks import Array, upload
from safeops._core.torch_private import leave_size_open
from safeops.attention import _dense, _dispatch
from safeops.attention._decode_step import DecodeStep
from safeops.attention._request import Request
from safeops.errors import MaskError
from safeops.padding import SequenceLayout
from safeops.padding.internal import Mask, gather_qkv, visible

_HEADER = struct.Struct("3q2?")


class LayerOptions(NamedTuple):
    """What a layer asks of its attention."""

    causal: bool
    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None


class Attended(NamedTuple):
    out: Tensor
    weights: Tensor | None
    backend: str
    passed_over: dict[str, str]


class Plan:
    """Travels to every layer in its arguments. A plain class, which FSDP leaves alone there.

    `is_unpadded` means that the layers see [1, T] real tokens and not the [B, S] batch.
    """

    def __init__(
        self, mask: Mask, splits: Array, device: torch.device, *, is_unpadded: bool = False, needs_weights: bool = False
    ) -> None:
        self.mask, self.splits, self.device = mask, splits, device
        self.is_unpadded, self.needs_weights = is_unpadded, needs_weights
        self.real = mask.keys[:, mask.keys.shape[1] - splits.shape[1] :]
        self._key_layouts: dict[int, SequenceLayout] = {}
        self._dense_masks: dict[tuple[object, ...], tuple[Tensor | None, Tensor | None]] = {}
        self._choices: dict[tuple[object, ...], tuple[Request, bool, str, dict[str, str]]] = {}
        self.decode_step: DecodeStep | None = None
        """What a compiled layer reads in place of this plan, if the cache is preallocated."""
        self.is_compilable = mask.dense is None and not needs_weights
        self.code = self._encode()

    def _encode(self) -> Tensor:
        """The plan as bytes in a host tensor, whose length a compiled graph leaves open."""
        header = _HEADER.pack(*self.mask.keys.shape, self.splits.shape[1], self.is_unpadded, self.mask.is_4d)
        code = torch.frombuffer(bytearray(header + self.mask.keys.tobytes() + self.splits.tobytes()), dtype=torch.uint8)
        leave_size_open(code)
        return code

    @classmethod
    def decode(cls, code: bytes, device: torch.device) -> "Plan":
        rows, width, length, is_unpadded, is_4d = _HEADER.unpack_from(code)
        keys, splits = np.split(np.frombuffer(code, bool, offset=_HEADER.size), [rows * width])
        return cls(
            Mask(keys=keys.reshape(rows, width), is_4d=is_4d),
            splits.reshape(rows, length),
            device,
            is_unpadded=is_unpadded,
        )

    @functools.cached_property
    def queries(self) -> SequenceLayout:
        return SequenceLayout._from_host(self.real, self.splits, self.device)

    def _keys(self, width: int) -> SequenceLayout:
        """The layout of the last `width` columns, which is all that a sliding cache still holds."""
        if width == self.real.shape[1]:
            return self.queries
        if width not in self._key_layouts:
            self._key_layouts[width] = SequenceLayout._from_host(self.mask.keys[:, -width:], None, self.device)
        return self._key_layouts[width]

    def is_decode_step(self, backend: str) -> bool:
        """Whether each row has one new, real token, and nothing but padding to hide from it."""
        return self.is_compilable and self._reads_cache_in_place(backend) and bool(self.real.all())

    def prepare_decode_step(self, capacity: int, device: torch.device) -> None:
        self.decode_step = DecodeStep(self.mask, capacity, device)

    def _reads_cache_in_place(self, backend: str) -> bool:
        return self.real.shape[1] == 1 and not self.is_unpadded and backend in ("auto", "sdpa")

    def why_dense(self, backend: str) -> str | None:
        """Why attention runs on the padded batch under an explicit mask, if it does."""
        if self.needs_weights:
            reason = "output_attentions needs the full weights"
        elif self.mask.dense is not None:
            reason = "the 4-D mask is not causal plus padding"
        elif self._reads_cache_in_place(backend):
            reason = "a decode step reads the cache in place"
        else:
            return None
        if backend not in ("auto", "sdpa"):
            raise _dispatch.refusal(backend, reason)
        return reason

    def attend(
        self, backend: str, q: Tensor, k: Tensor, v: Tensor, options: LayerOptions, sinks: Tensor | None = None
    ) -> Attended:
        """[B, H, S, D] tensors to [B, S, H, D], with the values' D. `sinks` has a logit for each query head."""
        # Layers that ask alike share one choice, which a decode step would otherwise spend its time on.
        key = backend, options, q.shape, v.shape[3], sinks is None, q.device, compute_dtype(q.device, q.dtype)
        if key not in self._choices:
            self._choices[key] = self._choose(backend, q, v, sinks, options)
        request, is_dense, name, passed_over = self._choices[key]
        if not q.dtype == k.dtype == v.dtype == request.dtype:
            q, k, v = (x.to(request.dtype) for x in (q, k, v))
        if is_dense:
            return Attended(*self._attend_dense(q, k, v, sinks, request), name, passed_over)
        return Attended(self._attend_unpadded(name, q, k, v, sinks, request), None, name, passed_over)

    def _choose(
        self, backend: str, q: Tensor, v: Tensor, sinks: Tensor | None, options: LayerOptions
    ) -> tuple[Request, bool, str, dict[str, str]]:
        why_dense = self.why_dense(backend)
        if self.mask.is_4d:  # As in stock attention, a 4-D mask has the last word.
            options = options._replace(causal=True, window=None)
        layouts = (None, None) if why_dense else (self.queries, self._keys(self.mask.keys.shape[1]))
        request = _dispatch.make_request(
            q, *layouts, **options._asdict(), value_size=v.shape[3], has_sinks=sinks is not None
        )
        if why_dense:
            return request, True, "sdpa", {"flash_attn": why_dense, "varlen": why_dense}
        return request, False, *_dispatch.choose(backend, request)

    def _attend_unpadded(
        self, backend: str, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, request: Request
    ) -> Tensor:
        """[B, H, S, D] tensors to [B, S, H, D], on real tokens only."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        queries = self.queries
        if self.is_unpadded:
            if queries.num_tokens == 0:  # The stand-in token of an empty batch sees only itself.
                queries = SequenceLayout._from_host(np.ones((1, 1), dtype=bool), None, self.device)
            q, k, v = (x.squeeze(0) for x in (q, k, v))
            return _dispatch.run(backend, q, k, v, sinks, queries, queries, request)[None]
        width = min(k.shape[1], self.mask.keys.shape[1])
        if width < k.shape[1]:  # A preallocated cache.
            k, v = k[:, :width], v[:, :width]
        keys = self._keys(width)
        if not keys._is_padded:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            out = _dispatch.run(backend, q, k, v, sinks, queries, keys, request)
            return out.reshape(*self.real.shape, *out.shape[1:])
        q, k, v = gather_qkv(q, k, v, queries._rows, keys._rows)
        return queries.pad(_dispatch.run(backend, q, k, v, sinks, queries, keys, request))

    def _attend_dense(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, request: Request
    ) -> tuple[Tensor, Tensor | None]:
        """[B, H, S, D] tensors to [B, S, H, D] and the weights, if wanted."""
        mask, sees_nothing = self._dense_mask(k.shape[2], request)
        if mask is not None and mask.is_floating_point():
            # Not cached: a learned bias must join the graph anew in each checkpointed layer.
            lowest = torch.finfo(q.dtype).min
            mask = mask.to(q.dtype).clamp(min=lowest).masked_fill(~visible(mask), -torch.inf)
            mask = mask if sees_nothing is None else mask.masked_fill(sees_nothing, 0)
        weights = None
        if self.needs_weights:
            out, weights = _dense.explicit(q, k, v, sinks, mask, request)
        else:
            out = _dense.attend(q, k, v, sinks, mask, request)
        if sees_nothing is not None:
            out = out.masked_fill(sees_nothing, 0)
            weights = None if weights is None else weights.masked_fill(sees_nothing, 0)
        return out.transpose(1, 2), weights

    def _dense_mask(self, width: int, request: Request) -> tuple[Tensor | None, Tensor | None]:
        """The mask, and the queries that see nothing, which it lets see everything to keep softmax finite."""
        key = (width, request.device, request.causal, request.window)
        if key not in self._dense_masks:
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
            self._dense_masks[key] = mask, sees_nothing
        mask, sees_nothing = self._dense_masks[key]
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
            return (None if keys.all() else upload(keys, device)[:, None, None]), sees_nothing
        columns = torch.arange(width, device=device)
        mask = _dense.band(columns[seen - length : seen], columns, request) & upload(keys, device)[:, None, None]
        return (mask & self._same_document(width, device) if self.splits.any() else mask), sees_nothing

    def _same_document(self, width: int, device: torch.device) -> Tensor:
        length = self.splits.shape[1]
        document = upload(np.pad(self.splits.cumsum(1), ((0, 0), (0, width - length))), device)
        return document[:, None, :length, None] == document[:, None, None]
