"""Models that read the mask before their base model does: to place images, to build masks, or for their results."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.calls import cache_of, cached_tokens, parameter_names
from safeops._core.checks import Array, fetch, first, upload
from safeops._core.torch_private import child, compile_only_callees, never_compiled
from safeops._hf import caches, installer
from safeops.errors import MaskError, UnsupportedError
from safeops.llama._state import Arguments, Mark, mark_of
from safeops.llama.call import check
from safeops.llama.call.values import Batch, current_causal_head
from safeops.llama.families.declared import MASK_READERS
from safeops.llama.families.family import Family, Holder
from safeops.padding.internal import MaskReader, as_tensor

_GIVEN_MASK = "safeops_mask"
_PADDING = "safeops_padding"
_WAY_TO_BASE = ("language_model", "vlm", "model")


def install(family: Family) -> None:
    if family.merger is not None and (merger := family.cls(family.merger)) is not None:
        installer.replace(merger, "forward", functools.partial(_wrap_forward, None))
    for holder in (holder for holder in MASK_READERS if holder.cls is not None):
        installer.replace(holder.cls, "forward", functools.partial(_wrap_forward, holder))


def _wrap_forward(holder: Holder | None, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        names = parameter_names(stock)
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            return stock(model, *args, **kwargs)
        checked = (
            _checked(holder, model, {**dict(zip(names, args, strict=False)), **kwargs}) if _mark_in(model) else None
        )
        return stock(model, *args, **kwargs) if checked is None else stock(model, **checked)

    return compile_only_callees(forward)


def _mark_in(model: nn.Module) -> Mark | None:
    inner = next((found for name in _WAY_TO_BASE if (found := child(model, name)) is not None), None)
    return None if inner is None else mark_of(inner) or _mark_in(inner)


@never_compiled
def _checked(holder: Holder | None, model: nn.Module, arguments: Arguments) -> Arguments | None:
    """New arguments, or None if these will do."""
    mark, mask, cache = _mark_in(model), arguments.get("attention_mask"), cache_of(arguments)
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    is_flat = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
    if not (mark and is_flat and isinstance(tokens, Tensor) and tokens.ndim > 1) or caches.is_paged(cache):
        return None  # The base model checks what reaches it.
    if holder is None or holder.is_merger:
        return _for_merger(mark.patch.family, model, arguments, tokens)
    if _is_step() or check.is_vmapped(arguments):
        return None
    batch = check.read_ahead(mark.patch.family, arguments, _reader(arguments, tokens), {})
    _refuse_misreading(holder, batch)
    return {**arguments, _PADDING: ~batch.real} if holder.builds_masks and not batch.real.all() else None


def _is_step() -> bool:
    """Whether `generate()` has made this call from a prompt that was checked."""
    return (call := current_causal_head()) is not None and call.ids_are_checked


def _reader(arguments: Arguments, tokens: Tensor) -> MaskReader:
    mask, cache = arguments.get("attention_mask"), cache_of(arguments)
    capacity = mask.shape[1] if mask is not None and caches.is_preallocated(cache) else None
    return MaskReader(mask, len(tokens), tokens.shape[1], past=cached_tokens(cache), capacity=capacity)


def _refuse_misreading(holder: Holder, batch: Batch) -> None:
    if batch.splits.any() and not holder.takes_documents:
        raise UnsupportedError(
            f"The batch holds packed documents, but {holder.name} takes each row for one.\n"
            "Give each document a row of its own."
        )
    has_numbers = batch.mask.segments is not None
    if not (batch.mask.is_binary or (has_numbers and holder.takes_numbers)):
        raise MaskError(
            f"attention_mask {'numbers its documents' if has_numbers else 'is additive'}, but {holder.name} reads it "
            "as 0 and 1.\nPass 1 for a token and 0 for padding, and mark any documents with position_ids."
        )
    if not (holder.takes_right_padding or batch.real[:, -1].all()):
        raise MaskError(
            f"Row {first(~batch.real[:, -1])[0]} ends in padding, but {holder.name} reads its result from the last "
            'column.\nPad on the left: tokenizer.padding_side = "left".'
        )


def _for_merger(family: Family, merger: Any, arguments: Arguments, tokens: Tensor) -> Arguments | None:
    """The merger gets a plain 0/1 mask, or none to build from if no image needs masks of its own."""
    mask = arguments.get("attention_mask")
    if family.image_types is not None:
        types = arguments.get(family.image_types(merger.language_model.config) or "")
        if types is None or (_is_step() and tokens.shape[1] == 1) or not types.any():  # A step holds no image.
            return {**arguments, "attention_mask": {}, _GIVEN_MASK: (mask,)}
    reader = _reader(arguments, tokens)
    if reader.past == 0 and arguments.get("position_ids") is None and getattr(merger, "rope_deltas", None) is not None:
        merger.rope_deltas = None  # An earlier call's, which would shift the positions of `inputs_embeds` below 0.
    # Documents are never marked after a cache, so a decode step's integers need no reading.
    is_plain = mask is None or mask.dtype == torch.bool or (reader.past > 0 and not mask.is_floating_point())
    if is_plain and family.image_types is None:
        return None
    plain = upload(reader.read(fetch(reader.wanted)).keys.astype(np.int64), tokens.device)
    return {**arguments, "attention_mask": plain, _GIVEN_MASK: (mask,)}


def take_given_mask(arguments: Arguments) -> Arguments | None:
    """In the base model: put the caller's mask back, and return the masks that the merger built from it, if any."""
    if _PADDING in arguments:
        arguments["attention_mask"] = _blinded(arguments["attention_mask"], arguments.pop(_PADDING))
    if _GIVEN_MASK not in arguments:
        return None
    built = arguments["attention_mask"]
    (arguments["attention_mask"],) = arguments.pop(_GIVEN_MASK)
    return built if isinstance(built, dict) and built else None


def _blinded(built: Any, padding: Array) -> Any:
    """The masks that a holder has built, with nothing for its padding to see."""
    if isinstance(built, dict):
        return {kind: _blinded(mask, padding) for kind, mask in built.items()}
    if not isinstance(mask := as_tensor(built), Tensor) or mask.ndim != 4:
        return built
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return mask.masked_fill(upload(padding, mask.device)[:, None, :, None], hidden)
