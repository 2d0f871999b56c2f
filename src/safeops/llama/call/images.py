"""A vision-language model reads the mask before its base model does, to place its images or to build their masks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.calls import cache_of, cached_tokens, parameter_names
from safeops._core.checks import fetch, upload
from safeops._core.torch_private import child, compile_only_callees, never_compiled
from safeops._hf import caches, installer
from safeops.llama._state import Arguments, mark_of
from safeops.llama.call.values import current_causal_head
from safeops.llama.families.family import Family
from safeops.padding.internal import MaskReader

_GIVEN_MASK = "safeops_mask"


def install(family: Family) -> None:
    if family.merger is not None and (merger := family.cls(family.merger)) is not None:
        installer.replace(merger, "forward", functools.partial(_wrap_forward, family))


def _wrap_forward(family: Family, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(merger: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        names = parameter_names(stock)
        is_named = len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)])
        if mark_of(child(merger, "language_model")) is None or not is_named:
            return stock(merger, *args, **kwargs)
        return stock(merger, **_with_checked_mask(family, merger, {**dict(zip(names, args, strict=False)), **kwargs}))

    return compile_only_callees(forward)


@never_compiled
def _with_checked_mask(family: Family, merger: Any, arguments: Arguments) -> Arguments:
    """The merger gets a plain 0/1 mask, or none to build from if no image needs masks of its own."""
    mask, cache = arguments.get("attention_mask"), cache_of(arguments)
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    is_flat = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if not (is_flat and isinstance(tokens, Tensor) and tokens.ndim > 1) or caches.is_paged(cache):
        return arguments  # The base model checks what reaches it.
    if family.image_types is not None:
        types = arguments.get(family.image_types(merger.language_model.config) or "")
        is_step = (call := current_causal_head()) is not None and call.ids_are_checked  # It holds no image.
        if types is None or (is_step and tokens.shape[1] == 1) or not types.any():
            return {**arguments, "attention_mask": {}, _GIVEN_MASK: (mask,)}
    (rows, length), past = tokens.shape[:2], cached_tokens(cache)
    if past == 0 and arguments.get("position_ids") is None and getattr(merger, "rope_deltas", None) is not None:
        merger.rope_deltas = None  # An earlier call's, which would shift the positions of `inputs_embeds` below 0.
    capacity = mask.shape[1] if mask is not None and caches.is_preallocated(cache) else None
    reader = MaskReader(mask, rows, length, past=past, capacity=capacity)
    # Documents are never marked after a cache, so a decode step's integers need no reading.
    is_plain = mask is None or mask.dtype == torch.bool or (past > 0 and not mask.is_floating_point())
    if is_plain and family.image_types is None:
        return arguments
    plain = upload(reader.read(fetch(reader.wanted)).keys.astype(np.int64), tokens.device)
    return {**arguments, "attention_mask": plain, _GIVEN_MASK: (mask,)}


def take_given_mask(arguments: Arguments) -> Arguments | None:
    """In the base model: put the caller's mask back, and return the masks that the merger built from it, if any."""
    if _GIVEN_MASK not in arguments:
        return None
    built = arguments["attention_mask"]
    (arguments["attention_mask"],) = arguments.pop(_GIVEN_MASK)
    return built if isinstance(built, dict) and built else None
