"""How one call's attention is computed, given its checked mask."""

import functools
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core.backends import compute_dtype, waits_for_host
from safeops._core.checks import Array
from safeops._core.torch_private import leave_size_open, reshape_new
from safeops.attention import _dispatch, _replaced_sdpa, _shared
from safeops.attention._decode_step import DecodeStep
from safeops.attention._padded_batch import PaddedBatch
from safeops.attention._request import MAX_SEQUENCES, Job, Request
from safeops.padding import SequenceLayout
from safeops.padding.internal import Mask, RepeatedRows, SharedPrefixes, gather_qkv

_HEADER = struct.Struct("3q2?")


class LayerOptions(NamedTuple):
    """What a layer asks of its attention."""

    causal: bool
    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None
    model_kernel: str | None = None


class Choice(NamedTuple):
    """How the layers that ask alike are served."""

    request: Request
    backend: str
    passed_over: dict[str, str]
    decode_step: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class Plan:
    """Travels to every layer in its arguments. A plain class, which FSDP leaves alone there.

    `is_unpadded` means that the layers see [1, T] computed tokens and not the [B, S] batch. Those are the real
    tokens or, after `share_prefixes`, the distinct ones among them.
    """

    def __init__(
        self, mask: Mask, splits: Array, device: torch.device, *, is_unpadded: bool = False, needs_weights: bool = False
    ) -> None:
        self.mask, self.splits, self.device = mask, splits, device
        self.is_unpadded, self.needs_weights = is_unpadded, needs_weights
        self.real = mask.keys[:, mask.keys.shape[1] - splits.shape[1] :]
        self._key_layouts: dict[int, SequenceLayout] = {}
        self._padded_batch = PaddedBatch(mask, self.real, splits, needs_weights)
        self._prefixes: SharedPrefixes | None = None
        self._recomputes = True
        self._choices: dict[tuple[object, ...], Choice] = {}
        self.decode_step: DecodeStep | None = None
        """What a compiled layer reads in place of this plan, if the cache is preallocated."""
        self._sdpa_replaced = None if is_unpadded else _replaced_sdpa.why_padded()
        self.is_compilable = mask.dense is None and not (needs_weights or self._sdpa_replaced)
        self.code = self._encode()

    def _encode(self) -> Tensor:
        """The plan as bytes in a host tensor, whose length a compiled graph leaves open.

        It is made ahead, since a compiled layer cannot make it and nothing says whether a layer is compiled.
        """
        header = _HEADER.pack(*self.mask.keys.shape, self.splits.shape[1], self.is_unpadded, self.mask.is_4d)
        arrays = [self.mask.keys, self.splits]
        arrays += [] if self._prefixes is None else [self._prefixes.order, self._prefixes.shared]
        code = torch.frombuffer(bytearray().join([header, *(x.tobytes() for x in arrays)]), dtype=torch.uint8)
        leave_size_open(code)
        return code

    @classmethod
    def decode(cls, code: bytes, device: torch.device) -> "Plan":
        """For the compiled operator, which keeps only its inputs and recomputes the rest by itself."""
        rows, width, length, is_unpadded, is_4d = _HEADER.unpack_from(code)
        body = np.frombuffer(code, bool, offset=_HEADER.size)
        keys, splits, prefixes = np.split(body, [rows * width, rows * (width + length)])
        mask = Mask(keys=keys.reshape(rows, width), is_4d=is_4d)
        plan = cls(mask, splits.reshape(rows, length), device, is_unpadded=is_unpadded)
        if len(prefixes):
            plan._prefixes = SharedPrefixes(plan._given, *prefixes.view(np.int64).reshape(2, -1))
        plan._recomputes = False
        return plan

    def share_prefixes(self, ids: Array, positions: Array, hidden_size: int, dtype: torch.dtype) -> str | None:
        """Compute only once the tokens that have the same ids and positions up to them, or say why not.

        It takes checked [B, S] host arrays, before any layer runs. The caller vouches that tokens meet only in
        causal attention, and that nothing else, such as dropout, tells copies apart.
        """
        if not self.is_unpadded:
            return "the layers see the padded batch"
        prefixes = SharedPrefixes.find(self._given, ids, positions)
        if reason := _shared.why_not(prefixes, hidden_size):
            return reason
        if waits_for_host(self.device, dtype, self.tokens_given, hidden_size):
            return f"{self.tokens_given} tokens are too few to keep this GPU busy, so it would gain nothing"
        self._prefixes = prefixes
        self._recomputes = not waits_for_host(self.device, dtype, self.tokens_computed, hidden_size)
        self.code = self._encode()
        return None

    @functools.cached_property
    def _given(self) -> SequenceLayout:
        return SequenceLayout._from_host(self.real, self.splits, self.device)

    @property
    def queries(self) -> SequenceLayout:
        """The computed tokens. Its own `pad` would leave out their copies."""
        return self._given if self._prefixes is None else self._prefixes.queries

    @property
    def tokens_given(self) -> int:
        return self._given.num_tokens

    @property
    def tokens_computed(self) -> int:
        return self.queries.num_tokens

    @property
    def computed(self) -> Array:
        """[B, S] bool: where the computed tokens come from."""
        return self.real if self.queries._real is None else self.queries._real

    def sources(self) -> Array:
        """[B * S]: the number of the computed token that stands for each position, or -1 at padding."""
        sources = np.full(self.real.size, -1)
        sources[self.real.ravel()] = np.arange(self.tokens_given) if self._prefixes is None else self._prefixes.sources
        return sources

    def unpad(self, x: Tensor) -> Tensor:
        """[B, S, ...] to the [T, ...] computed tokens."""
        return self.queries.unpad(x) if self.queries._is_padded else x.flatten(0, 1)

    def pad(self, x: Tensor) -> Tensor:
        """[T, ...] computed tokens to [B, S, ...], with zeros at padding."""
        if self._prefixes is None:
            return self._given.pad(x)
        return reshape_new(self._all_rows.gather(x), (*self.real.shape, *x.shape[1:]))

    @functools.cached_property
    def _all_rows(self) -> RepeatedRows:
        return RepeatedRows(self.sources(), self.tokens_computed)

    def take(self, x: Tensor, positions: Array) -> Tensor:
        """`pad(x).flatten(0, 1)[positions]`, without the rest. Rows of `x` after the computed tokens are ignored."""
        rows = self.sources()[positions]
        return x if np.array_equal(rows, np.arange(len(x))) else RepeatedRows(rows, len(x)).gather(x)

    def _keys(self, width: int) -> SequenceLayout:
        """The layout of the last `width` columns, which is all that a sliding cache still holds."""
        if width == self.real.shape[1]:
            return self.queries if self._prefixes is None else self._prefixes.keys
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
        if not self._padded_batch.is_plain or self.real.shape[1] == 1:
            _replaced_sdpa.refuse_context_parallel("padding, packed documents, a cache or attention weights")
        if self._sdpa_replaced:
            reason = self._sdpa_replaced
        elif self.needs_weights:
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
    ) -> tuple[Tensor, Tensor | None, Choice]:
        """[B, H, S, D] tensors to [B, S, H, D], with the values' D, and the weights if they are wanted."""
        # Layers that ask alike share one choice, which a decode step would otherwise spend its time on.
        device, dtype = q.device, q.dtype
        modes = compute_dtype(device, dtype), torch.is_grad_enabled()
        key = backend, options, q.shape, v.shape, sinks is None, device, modes
        if (choice := self._choices.get(key)) is None:
            choice = self._choices[key] = self._choose(backend, q, v, sinks, options)
        request, name, _, decode_step = choice
        if not dtype == k.dtype == v.dtype == request.dtype:
            q, k, v = (x.to(request.dtype) for x in (q, k, v))
        if decode_step is not None:
            return decode_step(q, k, v), None, choice
        if request.is_padded_batch and self.is_unpadded:  # Whole rows, so the batch is only a view away.
            q, k, v = (x.view(x.shape[1], *self.real.shape, x.shape[3]).transpose(0, 1) for x in (q, k, v))
            out, _ = self._padded_batch.attend(q, k, v, None, request)
            return out.reshape(1, -1, *out.shape[2:]), None, choice
        if request.is_padded_batch:
            return *self._padded_batch.attend(q, k, v, sinks, request), choice
        return self._attend_unpadded(name, q, k, v, sinks, request), None, choice

    def _choose(self, backend: str, q: Tensor, v: Tensor, sinks: Tensor | None, options: LayerOptions) -> Choice:
        why_dense = self.why_dense(backend)
        if self.mask.is_4d:  # As in stock attention, a 4-D mask has the last word.
            options = options._replace(causal=True, window=None)
        needs_scores = options.softcap or sinks is not None
        if needs_scores or options.window is not None:
            _replaced_sdpa.refuse_context_parallel("a sliding window, a soft cap or sinks")
        settings = {**options._asdict(), "value_size": v.shape[3], "has_sinks": sinks is not None}
        # In a decode step SDPA has no kernel for those, but the one that the model came with may have.
        if not why_dense or (needs_scores and options.model_kernel and self.is_decode_step(backend)):
            request = _dispatch.make_request(q, self.queries, self._keys(self.mask.keys.shape[1]), **settings)
            name, passed_over = _dispatch.choose(backend, request)
            if name == "sdpa" and request.is_rectangular and not request.dropout and self._is_as_given(v):
                request = replace(request, is_padded_batch=True)  # The same call, without the views around it.
            if not why_dense or name == "flash_attn":
                return Choice(request, name, passed_over)
        request = _dispatch.make_request(q, None, None, **settings)
        step = self._padded_batch.decode_step(v.shape[2], request) if q.is_cuda or q.shape[3] == v.shape[3] else None
        return Choice(request, "sdpa", {"flash_attn": why_dense, "varlen": why_dense}, step)

    def _is_as_given(self, v: Tensor) -> bool:
        return (
            self._padded_batch.is_plain
            and self._prefixes is None
            and v.shape[::2] == ((1, self.real.size) if self.is_unpadded else self.real.shape)
            and len(self.real) <= MAX_SEQUENCES
        )

    def _attend_unpadded(
        self, backend: str, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, request: Request
    ) -> Tensor:
        """[B, H, S, D] tensors to [B, S, H, D], on real tokens only."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        queries = self.queries
        if self.is_unpadded:
            if queries.num_tokens == 0:  # The stand-in token of an empty batch sees only itself.
                queries = SequenceLayout._from_host(np.ones((1, 1), dtype=bool), None, self.device)
            job = Job(q.squeeze(0), k.squeeze(0), v.squeeze(0), sinks, queries, queries, request)
            if self._prefixes is not None:
                return _shared.attend(backend, job, self._prefixes, recomputes=self._recomputes)[None]
            return _dispatch.run(backend, job)[None]
        width = min(k.shape[1], self.mask.keys.shape[1])
        if width < k.shape[1]:  # A preallocated cache.
            k, v = k[:, :width], v[:, :width]
        keys = self._keys(width)
        if not keys._is_padded:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            out = _dispatch.run(backend, Job(q, k, v, sinks, queries, keys, request))
            return out.reshape(*self.real.shape, *out.shape[1:])
        q, k, v = gather_qkv(q, k, v, queries._rows, keys._rows)
        return queries.pad(_dispatch.run(backend, Job(q, k, v, sinks, queries, keys, request)))
