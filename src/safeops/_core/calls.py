"""Reading a call to a transformers model, without importing transformers before it is needed."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any


@functools.cache
def transformers_version() -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.import_module("transformers").__version__.split(".")[:2])


@functools.lru_cache(maxsize=256)
def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters of an unbound `forward` that may be passed by position."""
    _, *parameters = inspect.signature(forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def cache_of(arguments: Mapping[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def cache_length(cache: Any) -> Any:
    """The length of a cache object, or of the tuples that came before those. A static cache gives a tensor."""
    if hasattr(cache, "get_seq_length"):
        return cache.get_seq_length()
    return cache[0][0].shape[-2] if isinstance(cache, tuple | list) and cache and cache[0] is not None else 0


def cached_tokens(cache: Any) -> int:
    return int(cache_length(cache))
