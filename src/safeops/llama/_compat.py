"""What differs between transformers versions and between model families."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn

from safeops.errors import UnsupportedError

VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])
IS_SUPPORTED = VERSION >= (4, 53)

CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class Family:
    """Models whose stack treats tokens alike and mixes them only in attention."""

    model_type: str
    prefix: str

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def cls(self, suffix: str) -> Any:
        return getattr(self.module, self.prefix + suffix)


LLAMA = Family("llama", "Llama")
FAMILIES = (LLAMA, Family("mistral", "Mistral"))


def require_supported_version() -> None:
    if not IS_SUPPORTED:
        raise UnsupportedError(
            f"patch_flash_attn needs transformers 4.53 or later, and this is {transformers.__version__}.\n"
            'Run pip install "transformers>=4.53".'
        )


def family_of(module: nn.Module) -> Family | None:
    """The family of which `module` is a base model."""
    ancestors = {(cls.__module__, cls.__name__) for cls in type(module).__mro__}
    return next((f for f in FAMILIES if (f.module_name, f"{f.prefix}Model") in ancestors), None)


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _home_of(function: Any) -> str:
    """The module whose code `function` is. Not `__module__`, which functools.wraps copies from the wrapped."""
    code = getattr(function, "func", function)
    return str(getattr(code, "__globals__", {}).get("__name__", type(code).__module__))


def comes_from(hook: Any, *packages: str) -> bool:
    """Whether a hook, under any partial and decorators, is defined in one of these packages."""
    return _home_of(inspect.unwrap(getattr(hook, "func", hook))).startswith(tuple(f"{name}." for name in packages))


def is_upstream(function: Callable[..., Any]) -> bool:
    """Whether `function`, and all that it wraps, comes from transformers or from what it runs on."""
    upstream = ("transformers", "torch", "accelerate", "kernels")
    return all(_home_of(link).partition(".")[0] in upstream for link in _wrappers(function))


_class_forward_is_upstream = functools.lru_cache(maxsize=256)(is_upstream)


def has_stock_forward(module: nn.Module) -> bool:
    own = module.__dict__.get("forward")
    return _class_forward_is_upstream(type(module).forward) and (own is None or is_upstream(own))


@functools.lru_cache(maxsize=256)
def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters of an unbound `forward` that may be passed by position."""
    _, *parameters = inspect.signature(forward).parameters.values()
    names = []
    for parameter in parameters:
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            break
        names.append(parameter.name)
    return tuple(names)


@functools.lru_cache(maxsize=256)
def takes_any_keyword(forward: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(forward).parameters.values())


def is_cache(value: object) -> bool:
    return isinstance(value, transformers.Cache)


def cache_position(family: Family, arguments: dict[str, Any]) -> torch.Tensor | None:
    """The cache slots of the new tokens, if they were given and this transformers still heeds them."""
    slots = arguments.get("cache_position")
    is_heeded = isinstance(slots, torch.Tensor) and "cache_position" in parameter_names(family.cls("Model").forward)
    return slots if is_heeded else None


def cached_tokens(cache: Any, slots: torch.Tensor | None) -> int:
    if not is_cache(cache):
        return 0
    # Such a static cache is written where it is told, and guesses its length from keys that are not 0.
    return int(slots[0] if slots is not None and slots.numel() and cache.is_compileable else cache.get_seq_length())


def mask_width(cache: Any, past: int, length: int) -> int:
    """How many keys the cache will hand to attention: more if preallocated, fewer if it slides."""
    if "cache_position" in parameter_names(type(cache).get_mask_sizes):
        return int(cache.get_mask_sizes(torch.arange(past, past + length), 0)[0])
    return int(cache.get_mask_sizes(length, 0)[0])


def stock_causal_loss() -> Callable[..., Any]:
    loss: Callable[..., Any] = importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
    return loss


def attention_functions() -> Any:
    return importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


def masking() -> ModuleType:
    return importlib.import_module("transformers.masking_utils")
