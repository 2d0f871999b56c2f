"""The key-value cache of our loop: written in place, and reordered by copying only the slots that change.

It is the model's own cache with some layers replaced, which needs transformers 4.56. Any other is used as it is.
"""

import copy
from collections.abc import Sequence
from typing import Any

import transformers
from torch import Tensor

from safeops._hf import generation
from safeops.evaluation._model import Model
from safeops.evaluation.decode._slots import Moves

_DynamicLayer: Any = getattr(transformers, "DynamicLayer", object)
_SPARE = 32
"""Tokens that a buffer has room for, at the least, beyond those it holds."""


class _Layer(_DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are views of the start of two longer buffers."""

    def __init__(self, parts: Sequence[Any], is_cross: bool) -> None:
        self.__dict__.update(vars(parts[0]))
        length = max(part.keys.shape[2] for part in parts)
        self._buffers = [
            _gather([getattr(part, name) for part in parts], length, is_cross) for name in ("keys", "values")
        ]
        self._show(len(self._buffers[0]), length)

    def _show(self, rows: int, length: int) -> None:
        self.keys, self.values = (buffer[:rows, :, :length] for buffer in self._buffers)

    def update(self, keys: Tensor, values: Tensor, *unused: Any, **also_unused: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self._buffers[0].shape[2]:
            self._buffers = [_longer(held, end + max(_SPARE, end // 4)) for held in (self.keys, self.values)]
        self._show(len(keys), end)
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values

    def select(self, moves: Moves, skipped: int) -> None:
        keys, values = (moves.in_place(x[:, :, skipped:]) for x in (self.keys, self.values))
        has_moved = len(keys) > len(self.keys)
        self._buffers = [keys, values] if has_moved else [buffer[:, :, skipped:] for buffer in self._buffers]
        self.keys, self.values = keys, values


def _longer(x: Tensor, length: int) -> Tensor:
    buffer = x.new_empty((*x.shape[:2], length, x.shape[3]))
    buffer[:, :, : x.shape[2]] = x
    return buffer


def _gather(parts: Sequence[Tensor], length: int, is_cross: bool) -> Tensor:
    """An encoder's tokens are padded on the right, and a decoder's on the left."""
    _, heads, _, size = parts[0].shape
    if is_cross and len(parts) == 1:
        return parts[0]
    buffer = parts[0].new_empty((sum(map(len, parts)), heads, length + (0 if is_cross else _SPARE), size))
    for part, rows in zip(parts, buffer.split([len(part) for part in parts]), strict=True):
        gap = length - part.shape[2]
        real, padding = (
            (slice(length - gap), slice(length - gap, length)) if is_cross else (slice(gap, length), slice(gap))
        )
        rows[:, :, real], rows[:, :, padding] = part, 0  # A masked NaN would still spread.
    return buffer


def _halves(cache: Any) -> list[Any]:
    is_pair = type(cache) is getattr(transformers, "EncoderDecoderCache", None)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def _is_served(model: Model) -> bool:
    return generation.HAS_CACHE_LAYERS and not model.is_compiled


def can_join(model: Model, cache: Any) -> bool:
    return _is_served(model) and all(type(half) is transformers.DynamicCache for half in _halves(cache))


def all_layers_join(model: Model) -> bool:
    """Whether the model will make a cache with no window or other state, so that rows may join it, in parts or late."""
    return _is_served(model) and model.is_stock and generation.caches_every_token(model.config)


def joined(caches: Sequence[Any]) -> Any:
    """The first cache, holding the rows of all. The others are emptied on the way."""
    for side, halves in enumerate(zip(*map(_halves, caches), strict=True)):
        for number, first in enumerate(halves[0].layers):
            if type(first) in (_DynamicLayer, _Layer) and first.get_seq_length():
                layer = _Layer([half.layers[number] for half in halves], is_cross=side == 1)
                for half in halves:
                    half.layers[number] = layer
    return caches[0]


def spare_mask_checks(model: Model, cache: Any) -> None:
    """transformers 5 waits at each step to see if the mask is all ones, unless the cache calls itself compileable."""
    if generation.CHECKS_MASKS_EACH_STEP and model.is_stock and can_join(model, cache):
        for layer in _halves(cache)[0].layers:
            layer.is_compileable = True


def gathered(model: Model, cache: Any, columns: Tensor) -> Any:
    """From the cache of one sequence, a new one with a row for each row of `columns`."""
    half, *others = _halves(cache)  # Some decoder-only models keep an empty half for cross-attention.
    result: Any = transformers.DynamicCache(config=model.config)
    result.layers = [copy.copy(layer) for layer in half.layers]
    for layer in result.layers:
        if layer.get_seq_length():
            layer.keys, layer.values = (
                x[0][:, columns.to(x.device)].transpose(0, 1) for x in (layer.keys, layer.values)
            )
    return type(cache)(result, *others) if others else result


def select(cache: Any, moves: Sequence[Moves], skipped: int = 0) -> Any:
    """`moves` are for self-attention, then for cross-attention. Our layers lose their first `skipped` columns."""
    if isinstance(cache, Tensor):
        return moves[0].copy(cache)
    if isinstance(cache, tuple):
        return tuple(select(part, moves) for part in cache)
    for half, side in zip(_halves(cache), moves, strict=False):
        if not any(isinstance(layer, _Layer) for layer in getattr(half, "layers", ())):
            half.reorder_cache(side.parents)
            continue
        for layer in half.layers:
            layer.select(side, skipped) if isinstance(layer, _Layer) else layer.reorder_cache(side.parents)
    return cache
