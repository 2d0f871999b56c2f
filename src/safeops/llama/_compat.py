"""What differs between transformers versions, and telling its code from other people's."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import nn

from safeops import _calls
from safeops._calls import parameter_names
from safeops.errors import UnsupportedError
from safeops.llama._families import LLAMA, Family

VERSION = _calls.transformers_version()
IS_LEGACY = (4, 31) <= VERSION < (4, 38)
"""Whether `_legacy.py` supplies what the patch attaches to."""
IS_SUPPORTED = IS_LEGACY or VERSION >= (4, 53)


def require_supported(family: Family = LLAMA) -> None:
    if not IS_SUPPORTED or (IS_LEGACY and family is not LLAMA):
        raise UnsupportedError(
            "patch_flash_attn serves LLaMA on transformers 4.31 to 4.37, and all its families on 4.53 and later. "
            f'This is {family.prefix} on {transformers.__version__}.\nRun pip install "transformers>=4.53".'
        )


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
    """Whether `function`, and all that it wraps, comes from transformers, from what it runs on, or from us."""
    upstream = ("transformers", "torch", "accelerate", "kernels", "safeops")
    return all(_home_of(link).partition(".")[0] in upstream for link in _wrappers(function))


_class_forward_is_upstream = functools.lru_cache(maxsize=256)(is_upstream)


def has_stock_forward(module: nn.Module) -> bool:
    own = module.__dict__.get("forward")
    return _class_forward_is_upstream(type(module).forward) and (own is None or is_upstream(own))


def has_stock_stack(base: nn.Module) -> bool:
    """Whether a base model runs its own class's loop over the layers, under that class's mask."""
    builder = getattr(type(base), "_prepare_decoder_attention_mask", None)
    own = "_prepare_decoder_attention_mask" in base.__dict__
    return has_stock_forward(base) and not own and (builder is None or _class_forward_is_upstream(builder))


def is_plain_table(module: Any) -> bool:
    """Whether `module` looks its input up in `num_embeddings` rows, whatever it then scales them by."""
    return isinstance(module, nn.Embedding) and _class_forward_is_upstream(type(module).forward)


@functools.lru_cache(maxsize=256)
def takes_any_keyword(forward: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(forward).parameters.values())


def is_cache(value: object) -> bool:
    return isinstance(value, getattr(transformers, "Cache", ()))


def cache_holder(value: Any) -> Any:
    """What can carry a note on a cache: the cache itself, or the first keys in a tuple. None for other values."""
    if IS_LEGACY and isinstance(value, tuple) and value and isinstance(value[0], tuple):
        return value[0][0]
    return value if is_cache(value) else None


def is_generating(arguments: dict[str, Any]) -> bool:
    """Whether a head got the call that `generate()` makes, which reads only the last column."""
    if arguments.get("return_dict") is not True or "use_cache" not in arguments:
        return False
    if IS_LEGACY:
        sent = {"past_key_values", "position_ids", "output_attentions"}
        return sent <= arguments.keys() and "labels" not in arguments and not torch.is_grad_enabled()
    return isinstance(keep := arguments.get("logits_to_keep"), int) and keep == 1


def cache_position(family: Family, arguments: dict[str, Any]) -> torch.Tensor | None:
    """The cache slots of the new tokens, if they were given and this transformers still heeds them."""
    slots = arguments.get("cache_position")
    is_heeded = isinstance(slots, torch.Tensor) and "cache_position" in parameter_names(family.cls("Model").forward)
    return slots if is_heeded else None


def cached_tokens(cache: Any, slots: torch.Tensor | None) -> int | torch.Tensor:
    """A tensor where the count is on the device, so that it can be fetched with the rest."""
    if IS_LEGACY and is_cache(cache) and type(cache) is not transformers.DynamicCache:
        raise UnsupportedError(
            f"A {type(cache).__name__} needs the rotary table that the patch replaces.\nPass a DynamicCache, or none."
        )
    # Such a static cache is written where it is told, and guesses its length from keys that are not 0.
    if slots is not None and slots.numel() and is_cache(cache) and cache.is_compileable:
        return slots[0]
    length: int | torch.Tensor = _calls.cache_length(cache)
    return length


def mask_widths(cache: Any, past: int, length: int, layers: int) -> set[int]:
    """How many keys the cache will hand to its layers: more if preallocated, fewer where it slides."""
    if not hasattr(cache, "get_mask_sizes"):
        return set()
    by_slots = "cache_position" in parameter_names(type(cache).get_mask_sizes)
    new = torch.arange(past, past + length) if by_slots else length
    return {int(cache.get_mask_sizes(new, layer)[0]) for layer in range(layers)}


def static_capacity(cache: Any, past: int, layers: int) -> int | None:
    """The most keys that a layer will get in a decode step, if the cache is preallocated."""
    if not getattr(cache, "is_compileable", False) or type(cache) is transformers.DynamicCache:
        return None
    return max(mask_widths(cache, past, 1, layers), default=None)


def has_own_rotation(attention: nn.Module) -> bool:
    """Whether the `kernels` package has given this attention module another rotation."""
    return any("forward" in function.__dict__ for function in attention.__dict__.get("_kernel_funcs", {}).values())


def stock_causal_loss() -> Callable[..., Any]:
    loss: Callable[..., Any] = importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
    return loss


def attention_functions() -> Any:
    return importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


def masking() -> ModuleType:
    return importlib.import_module("transformers.masking_utils")
