"""Key-value caches: tuples, growing objects, preallocated ones and paged ones."""

import functools
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from safeops._core import calls
from safeops._core.checks import Array
from safeops.errors import InputError, UnsupportedError

_PREALLOCATED = ("StaticCache", "HybridCache", "SlidingWindowCache")
_NOTE = "_safeops_note"
_CACHE = getattr(transformers, "Cache", ())


def _is_a(cache: Any, *names: str) -> bool:
    """By name, since each of these classes exists in only some releases."""
    return not _class_names(cache.__class__).isdisjoint(names)


@functools.lru_cache(maxsize=64)
def _class_names(cls: Any) -> frozenset[str]:
    return frozenset(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith("transformers"))


def is_object(value: object) -> bool:
    return isinstance(value, _CACHE)


def is_paged(cache: object) -> bool:
    return _is_a(cache, "PagedAttentionCache")


def is_preallocated(cache: Any) -> bool:
    is_compileable = getattr(cache, "is_compileable", False) and not _is_a(cache, "DynamicCache")
    return is_compileable or _is_a(cache, *_PREALLOCATED)


class Note(NamedTuple):
    """What a cache does not know of itself: the first column with padding, and the first with a further document."""

    padding_from: float = math.inf
    documents_from: float = math.inf
    rows: int = 0


def _note_holder(value: Any) -> Any:
    """The cache itself, or the first keys in a tuple. None for other values."""
    if isinstance(value, tuple) and value and isinstance(value[0], tuple):
        return value[0][0]
    return value if is_object(value) else None


def note_of(cache: Any) -> Note:
    return Note(*getattr(_note_holder(cache), _NOTE, ()))


def add_note(value: Any, past: int, padding: Array, splits: Array) -> None:
    """If `value` is a cache, to which [B, S] tokens have been added after `past` others."""
    holder = _note_holder(value)
    if holder is None or not (hasattr(holder, _NOTE) or padding.any() or splits.any()):
        return
    # An earlier column no longer counts if the cache has been reset or cropped since.
    columns = (
        old if old < past else past + int(new.any(0).argmax()) if new.any() else math.inf
        for old, new in zip(note_of(value), (padding, splits), strict=False)
    )
    setattr(holder, _NOTE, (*columns, len(padding)))


def holds_documents(cache: Any) -> bool:
    """Whether any layer still holds a packed row. The cache's own length may be that of a layer that holds nothing."""
    start = note_of(cache).documents_from
    layers = getattr(cache, "layers", ()) if start < math.inf else ()
    return any(start < calls.cache_length(layer) for layer in layers)


def length(cache: Any, slots: Tensor | None) -> int | Tensor:
    """A tensor where the count is on the device, so that it can be fetched with the rest."""
    if _is_a(cache, "SinkCache"):
        raise UnsupportedError(
            f"A {type(cache).__name__} needs the rotary table that the patch replaces.\nPass a DynamicCache, or none."
        )
    # Such a cache is written where it is told, and guesses its length from keys that are not 0.
    if slots is not None and slots.numel() and is_preallocated(cache):
        return slots[0]
    found: int | Tensor = calls.cache_length(cache)
    return found


def require_room(cache: Any, past: int, length: int) -> None:
    """A preallocated cache writes past its end, unless every layer slides."""
    if not is_preallocated(cache) or only_slides(cache):
        return
    if hasattr(cache, "layers"):
        sizes = [getattr(layer, "max_cache_len", None) for layer in cache.layers if not _slides(layer)]
    else:
        sizes = [getattr(cache, "max_cache_len", None)]
    if past + length > (capacity := min(filter(None, sizes), default=past + length)):
        raise InputError(
            f"The {type(cache).__name__} has room for {capacity} tokens and holds {past}, but {length} more came.\n"
            f"Make it with max_cache_len={past + length} or more, or call its reset() before a new prompt."
        )


def _slides(layer: Any) -> bool:
    return bool(getattr(layer, "is_sliding", False))


def key_widths(cache: Any, past: int, length: int, layers: int) -> set[int]:
    """How many keys the cache will hand to its layers: more if preallocated, fewer where it slides."""
    if not hasattr(cache, "get_mask_sizes"):
        return {keys.shape[2] for keys in cache.key_cache} if is_preallocated(cache) else set()
    by_slots = "cache_position" in calls.parameter_names(type(cache).get_mask_sizes)
    new = torch.arange(past, past + length) if by_slots else length
    if not hasattr(cache, "layers"):
        return {int(cache.get_mask_sizes(new, number)[0]) for number in range(layers)}
    # A recurrent layer, or one that reads another's keys, holds none.
    return {int(layer.get_mask_sizes(new)[0]) for layer in cache.layers if hasattr(layer, "get_mask_sizes")}


def only_slides(cache: Any) -> bool:
    """Whether every layer keeps just its window, so that the cache no longer knows the length it was made for."""
    sliding = getattr(cache, "is_sliding", None)
    return _is_a(cache, "SlidingWindowCache") or (isinstance(sliding, list) and all(sliding))
