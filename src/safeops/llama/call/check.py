"""Reading a base model's arguments into a `Batch`, in one host sync and before anything is changed."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from safeops._core import checks, transforms
from safeops._core.calls import cache_of
from safeops._core.checks import Array, check_token_ids, fetch, first, require_integers, require_tensor
from safeops._core.torch_private import never_compiled
from safeops._hf import ERA, caches, lazy_cache
from safeops.errors import InputError, MaskError, PositionError, UnsupportedError
from safeops.llama.call.values import CURRENT, BaseCall, Batch, Call, HeadCall, Survey, Wanted, layers_of
from safeops.llama.families.family import Family
from safeops.padding.internal import (
    MAX_POSITION,
    Mask,
    MaskReader,
    as_tensor,
    find_splits,
    offsets_wanted,
    read_given_offsets,
    require_position_ids,
)

IS_LOOKUP_CHECKED: ContextVar[bool] = ContextVar("safeops_is_lookup_checked", default=False)
"""True while the patch embeds ids that it has read."""

_TOKEN_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k")


def has_tokens(arguments: Mapping[str, Any], survey: Survey) -> bool:
    given = (arguments.get("input_ids") is not None) + (arguments.get("inputs_embeds") is not None)
    if survey.has_stock_loop and given != 1:
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    return given > 0


def tokens_of(arguments: Mapping[str, Any]) -> Tensor:
    """Whichever of `input_ids` and `inputs_embeds` was given."""
    embeds = arguments.get("inputs_embeds")
    if embeds is None:
        name, rank, tokens = "input_ids", 2, require_integers("input_ids", arguments.get("input_ids"))
    else:
        name, rank, tokens = "inputs_embeds", 3, require_tensor("inputs_embeds", embeds)
    if tokens.ndim != rank or tokens.numel() == 0:
        raise InputError(
            f"{name} has shape {tuple(tokens.shape)}.\n"
            f"Pass shape {'(B, S)' if embeds is None else '(B, S, C)'} with at least one position."
        )
    return tokens


def read(call: Call, survey: Survey, has_image_masks: bool = False) -> Batch:
    base, arguments, family = call.module, call.arguments, survey.family
    tokens, cache, given_mask = tokens_of(arguments), cache_of(arguments), as_tensor(arguments.get("attention_mask"))
    rows, length = tokens.shape[:2]
    slots = ERA.cache_slots(family.cls(family.base), arguments)
    position_ids = arguments.get("position_ids")
    if position_ids is None and slots is not None:
        position_ids = slots[None]  # transformers 4 takes these for the ids.
    images, for_head = _image_masks(arguments, family.per_token_inputs, rows, length), _wanted_by_head(call.outer)
    ids = tokens if tokens.ndim == 2 else _ids_of_head(call.outer, rows, length)
    wanted = {**images, **for_head, **_marks(family, arguments, position_ids, ids, rows, length)}

    if family.recurrent and caches.holds_documents(cache):
        raise MaskError(
            "A cache cannot be continued across packed documents: its recurrent layers kept no state.\n"
            "Give each document a row of its own, padded on the left."
        )
    cached, host = caches.length(cache, slots), {}
    if isinstance(cached, Tensor):
        # Reading the mask takes this count. A 2-D one comes along, and only a 4-D one costs a second sync.
        is_flat = isinstance(given_mask, Tensor) and require_tensor("attention_mask", given_mask, MaskError).ndim == 2
        host = fetch({**wanted, "cached": cached, "attention_mask": given_mask if is_flat else None})
        cached = int(host["cached"])
    caches.require_room(cache, cached, length)
    reader = _mask_reader(given_mask, rows, length, cache, cached, call)
    host |= fetch({name: x for name, x in {**reader.wanted, **wanted}.items() if name not in host})

    mask = reader.read(host)
    if mask.is_4d and ERA.adds_window_to_mask(layers_of(call)):
        mask = replace(mask, is_4d=False)
    real, given, checked = mask.keys[:, reader.past :], None, None
    if position_ids is not None:
        given = np.broadcast_to(host["position_ids"], (*host["position_ids"].shape[:-2], rows, length))
        checked = call.patch.positions.on_array(given, real, MAX_POSITION, position_ids.device)
        _refuse_all_zero(_along_text(given, family), real, mask, read_given_offsets(host))
    splits = _splits(family, mask, length, host)
    if cached:
        _refuse_bad_continuation(cache, cached, mask, splits, None if given is None else _along_text(given, family))
    if (length > 1 or not cached) and is_generating(call):
        _refuse_right_padding(mask.keys)
    if family.recurrent:
        _require_whole_rows(base, family, real, splits)
    bad_ids = None
    if survey.vocabulary is not None and tokens.ndim == 2:
        bad_ids = check_token_ids("input_ids", host["input_ids"], survey.vocabulary, "the embedding", real)

    needs_its_masks = "each kind of layer has a mask of its own" if isinstance(given_mask, dict) else None
    passed = next((f"{name} was passed" for name in family.padded_arguments if arguments.get(name)), None)
    hides_images = any((host[name] & ~real).any() for name in images)
    return Batch(
        mask=mask,
        splits=splits,
        past=cached,
        wanted=_wanted(call),
        ids=host.get("input_ids"),
        has_embeddings=tokens.ndim == 3,
        bad_ids_under_padding=bad_ids,
        positions=None if checked is None else _along_text(checked, family),
        position_axes=checked if checked is not None and checked.ndim == 3 else None,
        positions_were_mended=checked is not given,
        needs_its_masks="the tokens of an image see each other" if has_image_masks else needs_its_masks,
        needs_padding=passed or ("the mask hides image tokens" if hides_images else None),
        labels={name: host[name] for name in for_head if name != "logits_to_keep"},
        kept=kept_positions(call.outer, real.shape, host.get("logits_to_keep")),
    )


def read_for_head(family: Family, arguments: Mapping[str, Any], labels: Mapping[str, Tensor]) -> Batch | None:
    """The batch that a head's arguments describe, with these labels. None if they describe none."""
    (rows, length), mask = next(iter(labels.values())).shape, arguments.get("attention_mask")
    try:
        tokens = tokens_of(arguments)
        shape = (rows, length) if mask is None else require_tensor("attention_mask", mask).shape
        if len(shape) not in (2, 4) or any(x.shape[:2] != (rows, length) for x in (tokens, *labels.values())):
            return None
        reader = MaskReader(mask, rows, length, past=max(shape[-1] - length, 0), heads=shape[1], finds_blocks=True)
        return read_ahead(family, arguments, reader, labels)
    except InputError:  # The head may have a spelling of its own. What it hands on is checked in the base model.
        return None


def read_ahead(family: Family, arguments: Mapping[str, Any], reader: MaskReader, labels: Mapping[str, Tensor]) -> Batch:
    """The tokens and documents in the arguments of a model around the base model."""
    ids = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else None
    marks = _marks(family, arguments, arguments.get("position_ids"), ids, reader.batch, reader.length)
    host = fetch({**reader.wanted, **marks, **labels})
    mask = reader.read(host)
    splits = _splits(family, mask, reader.length, host)
    return Batch(mask=mask, splits=splits, ids=host.get("input_ids"), labels={name: host[name] for name in labels})


def _marks(
    family: Family, arguments: Mapping[str, Any], position_ids: object, ids: Tensor | None, rows: int, length: int
) -> dict[str, Tensor | None]:
    positions = None if position_ids is None else _require_positions(position_ids, rows, length, family.position_axes)
    return {"input_ids": ids, "position_ids": positions, **offsets_wanted(arguments)}


def _splits(family: Family, mask: Mask, length: int, host: Mapping[str, Array]) -> Array:
    positions = _along_text(host["position_ids"], family) if "position_ids" in host else None
    return find_splits(mask, length, offsets=read_given_offsets(host), positions=positions)


def _require_positions(ids: object, rows: int, length: int, axes: int) -> Tensor:
    """A family with several axes also takes [axes, B, S], or one more axis ahead that counts along the text."""
    if axes == 1 or not (isinstance(ids, Tensor) and ids.ndim == 3):
        return require_position_ids(ids, rows, length)
    if len(ids) not in (1, axes, axes + 1):
        raise PositionError(
            f"position_ids has shape {tuple(ids.shape)}.\n"
            f"Pass {axes} ids for each token, shape {(axes, rows, length)}, or leave them out."
        )
    require_position_ids(ids[0], rows, length)
    return ids if len(ids) > 1 else ids[0]


def _along_text(ids: Array, family: Family) -> Array:
    """[B, S] ids that restart where a document does. An image's axes fall and repeat without one."""
    if ids.ndim == 2:
        return ids
    return np.asarray(ids[0] if len(ids) > family.position_axes else ids.any(0), dtype=np.int64)


def _wanted(call: Call) -> Wanted:
    arguments, head = call.arguments, call.outer

    def is_on(name: str) -> bool:
        value = arguments.get(name)
        return bool(getattr(call.module.config, name, None) if value is None else value)

    cache: Literal["none", "by default", "asked", "empty", "passed"]
    if (passed := cache_of(arguments)) is not None:
        cache = "empty" if lazy_cache.is_fillable(passed) and is_on("use_cache") else "passed"
    else:
        cache = "asked" if arguments.get("use_cache") else "by default" if is_on("use_cache") else "none"
    return Wanted(
        cache=cache,
        gradients=torch.is_grad_enabled(),
        attentions=is_on("output_attentions"),
        hidden_states=is_on("output_hidden_states"),
        router_logits=is_on("output_router_logits"),
        causal=arguments.get("is_causal") in (None, True),
        loss=head is not None and head.role == "causal_lm" and bool(head.held_back),
        named_columns=head is not None and not isinstance(ERA.logits_to_keep(head.arguments), int),
    )


def is_generating(call: Call) -> bool:
    while call.outer is not None:
        call = call.outer
    return call.role == "causal_lm" and ERA.is_generating(call.arguments)


def _wanted_by_head(head: HeadCall | None) -> dict[str, Tensor]:
    if head is None or not head.is_stock:
        return {}
    if head.role != "causal_lm":
        labels = head.arguments.get("labels")
        return {"labels": labels} if isinstance(labels, Tensor) and _are_classes(head, labels) else {}
    names = ("labels", "shift_labels") if head.held_back else ()
    given = {name: head.arguments[name] for name in names if head.arguments.get(name) is not None}
    wanted = {name: require_integers(name, labels) for name, labels in given.items()}
    if isinstance(keep := ERA.logits_to_keep(head.arguments), Tensor):
        wanted["logits_to_keep"] = require_tensor("logits_to_keep", keep)
    return wanted


def _ids_of_head(head: HeadCall | None, rows: int, length: int) -> Tensor | None:
    """Those that a vision-language head has embedded, with which its labels are compared."""
    ids = head.arguments.get("input_ids") if head is not None and head.held_back else None
    return ids if isinstance(ids, Tensor) and ids.shape == (rows, length) else None


def _are_classes(head: Call, labels: Tensor) -> bool:
    """Whether a classifier will index its scores with these labels, and not regress on them."""
    config = head.module.config
    if labels.dtype not in checks.INTEGERS or "_loss_function" in vars(head.module):
        return False
    is_single = config.problem_type == "single_label_classification" or (
        config.problem_type is None and config.num_labels > 1
    )
    return head.role == "token_classifier" or (head.role == "classifier" and is_single)


def kept_positions(head: HeadCall | None, shape: tuple[int, ...], columns: Array | None = None) -> Array | None:
    if head is None or not head.is_stock or head.role != "causal_lm":
        return None
    keep: Any = ERA.logits_to_keep(head.arguments) if columns is None else columns
    flat = np.arange(shape[0] * shape[1]).reshape(shape)
    if isinstance(keep, int):
        return flat[:, -keep:]
    try:
        kept: Array
        if np.ndim(keep) != 2:
            kept = flat[:, keep]
        else:
            kept = flat[keep] if keep.dtype == bool else np.take_along_axis(flat, keep, 1)
    except IndexError as error:
        raise InputError(
            f"logits_to_keep does not fit {shape[0]} rows of {shape[1]} tokens: {error}.\n"
            "Pass a count, or the columns to keep."
        ) from error
    return kept


def _image_masks(arguments: Mapping[str, Any], names: tuple[str, ...], rows: int, length: int) -> dict[str, Tensor]:
    """Checks the shapes of a family's per-token inputs, and returns those that are masks."""
    given = {name: require_tensor(name, arguments[name]) for name in names if arguments.get(name) is not None}
    for name, x in given.items():
        if x.shape[:2] != (rows, length):
            raise InputError(
                f"{name} has shape {tuple(x.shape)} but the input has {rows} rows of {length} tokens.\n"
                "Pass one entry for each new token."
            )
    return {name: x for name, x in given.items() if x.dtype == torch.bool}


def _mask_reader(mask: object, rows: int, length: int, cache: Any, past: int, call: Call) -> MaskReader:
    capacity, config = None, call.module.config
    # A head that gives one result for each row takes no documents, and a dict has other masks beside this one.
    is_by_row = call.outer is not None and call.outer.role in ("classifier", "question_answering")
    finds_blocks = not (is_by_row or past or isinstance(mask, dict))
    if isinstance(mask, dict) and mask:  # One for each kind of layer.
        mask = as_tensor(mask.get("full_attention", next(iter(mask.values()))))
    if isinstance(mask, Tensor) and mask.ndim in (2, 4) and mask.shape[-1] != past + length and caches.is_object(cache):
        widths, width = caches.key_widths(cache, past, length, config.num_hidden_layers), mask.shape[-1]
        if width > past + length and (width in widths or (caches.is_preallocated(cache) and caches.only_slides(cache))):
            capacity = width
        elif width in widths and mask.ndim == 4:  # It covers only what a sliding cache still holds.
            past = width - length
    heads = config.num_attention_heads
    return MaskReader(mask, rows, length, past=past, capacity=capacity, heads=heads, finds_blocks=finds_blocks)


def is_vmapped(arguments: Mapping[str, Any]) -> bool:
    return transforms.is_vmapped(*map(arguments.get, _TOKEN_ARGUMENTS))


def each_sample(call: Call, survey: Survey) -> None:
    """Under vmap: check every sample, and refuse what only our attention would get right."""

    def check(sample: dict[str, Any]) -> None:
        batch = read(replace(call, arguments={**call.arguments, **sample}), survey)
        is_packed = batch.splits.any() and batch.mask.blocks is None  # Stock attention heeds a 4-D mask.
        if is_packed or not batch.mask.is_binary or batch.bad_ids_under_padding is not None:
            raise UnsupportedError(
                "Under vmap, a batch that differs between samples may hold no packed documents, no additive mask and "
                "no bad ids under its padding.\nPass a mask of 0 and 1, and give each document a row."
            )

    transforms.for_each_sample(check, {name: call.arguments.get(name) for name in _TOKEN_ARGUMENTS})


@never_compiled
def check_lookup(embedding: Any, args: tuple[Any, ...]) -> None:
    """A pre-hook that checks the ids of a caller who embeds them itself, as LLaVA-style models do."""
    call = CURRENT.get()
    if not args or IS_LOOKUP_CHECKED.get() or (isinstance(call, HeadCall) and call.ids_are_checked):
        return
    if not (isinstance(call, BaseCall) and call.route.path == "stock"):
        transforms.for_each_sample(lambda ids: _check_ids(ids["ids"], embedding.num_embeddings), {"ids": args[0]})


def _check_ids(given: object, size: int) -> None:
    if not checks.in_range(ids := require_integers("input_ids", given), size):
        check_token_ids("input_ids", np.atleast_1d(fetch({"ids": ids})["ids"]), size, "the embedding")


def _refuse_all_zero(positions: Array, real: Array, mask: Mask, offsets: Array | None) -> None:
    if real.shape[1] == 1:
        return
    flat = (real.sum(1) > 1) & ~(real & (positions != 0)).any(1)
    if flat.any() and offsets is None and mask.segments is None:
        (row,) = first(flat)
        raise PositionError(
            f"position_ids are 0 for all {real[row].sum()} real tokens of row {row}.\n"
            "That is likely a tensor that was never filled, or a corrupt copy between GPUs. Leave position_ids "
            "out, or, if these are documents of one token each, mark them with cu_seq_lens_q or a segment mask."
        )


def _refuse_bad_continuation(cache: Any, cached: int, mask: Mask, splits: Array, positions: Array | None) -> None:
    length, note = splits.shape[1], caches.note_of(cache)
    old, new = mask.keys[:, :-length], mask.keys[:, -length:]
    # Fewer rows than were noted may be those without padding.
    if not mask.is_given and note.padding_from < cached and len(new) >= note.rows:
        raise MaskError(
            "The cache holds padding, but this call has no attention_mask, so its tokens would attend to that.\n"
            f"Pass the prompt's mask with a 1 added for each later token: shape {mask.keys.shape}."
        )
    packed = note.documents_from < cached or splits.any() or mask.segments is not None
    if positions is not None and not packed:
        packed = (zero := new & (positions == 0)).any() and (zero.any(1) & old.any(1)).any()
    if packed and mask.dense is None:
        raise MaskError(
            "A cache cannot be continued across packed documents, and this cache or its new tokens hold "
            "more than one in a row (a position id of 0 starts one).\nGive each document a row of its own, "
            "padded on the left, and let position_ids count on from the cached tokens."
        )
    if length == 1 and mask.dense is None:
        _refuse_right_padding(old, new[:, 0])


def _refuse_right_padding(keys: Array, continued: Array | bool = True) -> None:
    if keys.shape[1] and not keys[:, -1].all() and (bad := ~keys[:, -1] & keys.any(1) & continued).any():
        raise MaskError(
            f"Row {first(bad)[0]} of the prompt ends in padding, so its next token would be predicted from "
            'padding.\nPad on the left to generate: tokenizer.padding_side = "left".'
        )


def _require_whole_rows(base: Any, family: Family, real: Array, splits: Array) -> None:
    if splits.any() or not (real[:, 1:] & ~real[:, :-1]).any():  # Packed documents reach them without padding.
        return
    # Those layers hide padding by zeroing their input. Where they do not, we zero it before the first layer.
    inside, must_stay_zero = f".{family.recurrent}.", len(real) == 1 and not ERA.masks_a_single_row
    for name, module in base.named_modules():
        is_on_the_way = f"{inside}in_proj" in name or (must_stay_zero and inside not in f"{name}.")
        if is_on_the_way and getattr(module, "bias", None) is not None:
            raise UnsupportedError(
                f"The bias of {name} would carry the padding through the recurrent layers of {type(base).__name__}, "
                "into the tokens after it.\nPad on the right, or pass one row at a time without padding."
            )
