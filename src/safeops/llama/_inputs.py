"""Checking a base model's arguments, in one host sync and before anything is changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.calls import cache_of
from safeops._core.checks import (
    INTEGERS,
    Array,
    check_token_ids,
    fetch,
    first,
    in_range,
    require_integers,
    require_tensor,
)
from safeops._core.torch_private import never_compiled
from safeops._hf import ERA, caches, origin
from safeops.errors import InputError, MaskError, PositionError
from safeops.llama import _axes
from safeops.llama._outputs import DOCUMENTS_FROM
from safeops.llama._record import CURRENT, Batch, Call, Inputs
from safeops.padding.internal import Mask, MaskReader, as_tensor, find_splits, read_offsets, require_offsets
from safeops.rope.internal import FP32_LIMIT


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


def offsets_wanted(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    names = (name for name in ("cu_seq_lens_q", "cu_seq_lens_k") if arguments.get(name) is not None)
    return {name: require_offsets(name, arguments[name]) for name in names}


def read_document_offsets(host: dict[str, Array]) -> Array | None:
    given = [read_offsets(name, host[name]) for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in host]
    if len(given) == 2 and not np.array_equal(given[0], given[1]):
        raise MaskError("cu_seq_lens_q and cu_seq_lens_k differ.\nPass the same offsets for both.")
    return given[0] if given else None


def is_generating(call: Call) -> bool:
    while call.outer is not None:
        call = call.outer
    return call.role == "causal_lm" and ERA.is_generating(call.arguments)


def wanted_by_head(head: Call | None) -> dict[str, Tensor]:
    if head is None or not head.is_stock:
        return {}
    if head.role != "causal_lm":
        labels = head.arguments.get("labels")
        return {"labels": labels} if isinstance(labels, Tensor) and _are_classes(head, labels) else {}
    names = ("labels", "shift_labels") if head.held_back else ()
    given = {name: head.arguments[name] for name in names if head.arguments.get(name) is not None}
    wanted = {name: require_integers(name, labels) for name, labels in given.items()}
    if isinstance(keep := ERA.logits_to_keep(head.arguments), Tensor):
        wanted["keep"] = require_tensor("logits_to_keep", keep)
    return wanted


def _are_classes(head: Call, labels: Tensor) -> bool:
    """Whether a classifier will index its scores with these labels, and not regress on them."""
    config = head.module.config
    if labels.dtype not in INTEGERS or "_loss_function" in vars(head.module):
        return False
    is_single = config.problem_type == "single_label_classification" or (
        config.problem_type is None and config.num_labels > 1
    )
    return head.role == "token_classifier" or (head.role == "classifier" and is_single)


def _vocabulary(call: Call) -> int | None:
    family = call.patch.family
    second = getattr(call.module, family.second_embedding, None) if family.second_embedding else None
    tables = [getattr(call.module, family.embedding), *([] if second is None else [second])]
    if call.is_stock and all(map(origin.is_plain_table, tables)):
        return int(min(table.num_embeddings for table in tables))
    return None


def read(call: Call) -> Inputs:
    patch, base, arguments, family = call.patch, call.module, call.arguments, call.patch.family
    tokens, cache, vocabulary = tokens_of(arguments), cache_of(arguments), _vocabulary(call)
    rows, length = tokens.shape[:2]
    slots = ERA.cache_slots(family.cls(family.base), arguments)
    position_ids = arguments.get("position_ids")
    if position_ids is None and slots is not None:
        position_ids = slots[None]  # transformers 4 takes these for the ids.
    if position_ids is not None:
        position_ids = _axes.require_positions(position_ids, rows, length, family.position_axes)
    for_head = wanted_by_head(call.outer)
    images = _image_masks(arguments, family.per_token_inputs, rows, length)
    wanted = {
        **images,
        **offsets_wanted(arguments),
        **for_head,
        "position_ids": position_ids,
        "input_ids": tokens if vocabulary is not None and tokens.ndim == 2 else None,
    }
    given_mask, cached, host = as_tensor(arguments.get("attention_mask")), caches.length(cache, slots), {}
    if isinstance(cached, Tensor):
        # Reading the mask takes this count. A 2-D one comes along, and only a 4-D one costs a second sync.
        is_flat = isinstance(given_mask, Tensor) and require_tensor("attention_mask", given_mask, MaskError).ndim == 2
        host = fetch({**wanted, "cached": cached, "attention_mask": given_mask if is_flat else None})
        cached = int(host["cached"])
    caches.require_room(cache, cached, length)
    reader = _mask_reader(given_mask, rows, length, cache, cached, base.config)
    host |= fetch({name: x for name, x in {**reader.wanted, **wanted}.items() if name not in host})

    mask = reader.read(host)
    if mask.is_4d and ERA.adds_window_to_mask(getattr(base, family.layers)):
        mask = replace(mask, is_4d=False)
    real = mask.keys[:, reader.past :]
    offsets = read_document_offsets(host)
    given = positions = trusted = checked = None
    if position_ids is not None:
        ids = np.broadcast_to(host["position_ids"], (*position_ids.shape[:-2], *real.shape))
        checked = patch.positions.on_array(ids, real, FP32_LIMIT, position_ids.device)
        given, positions = (_axes.along_text(each, family.position_axes) for each in (ids, checked))
        trusted = None if checked is ids else positions == given  # A clamped id starts no document.
        _refuse_all_zero(given, real, mask, offsets)
    splits = np.zeros(real.shape, dtype=bool)
    if mask.dense is None and (length > 1 or offsets is not None):
        segments = None if mask.segments is None else mask.segments[:, reader.past :]
        splits = find_splits(real, segments=segments, offsets=offsets, positions=given, trusted=trusted)
    if cached:
        _refuse_bad_continuation(cache, cached, mask, splits, given)
    if (length > 1 or not cached) and is_generating(call):
        _refuse_right_padding(mask.keys)

    bad_ids = None
    if vocabulary is not None and "input_ids" in host:
        bad_ids = check_token_ids("input_ids", host["input_ids"], vocabulary, "the embedding", real)
    return Inputs(
        batch=Batch(real=real, splits=splits, past=cached, ids=host.get("input_ids")),
        mask=mask,
        device=tokens.device,
        positions=positions,
        position_axes=checked if checked is not None and checked.ndim == 3 else None,
        positions_were_mended=trusted is not None,
        has_images_in_padding=any((host[name] & ~real).any() for name in images),
        vocabulary=vocabulary,
        bad_ids_under_padding=bad_ids,
        for_head={name: host[name] for name in for_head},
    )


def _image_masks(arguments: Mapping[str, Any], names: tuple[str, ...], rows: int, length: int) -> dict[str, Tensor]:
    """Checks the shapes of a family's own per-token inputs, and returns those that are masks."""
    given = {name: require_tensor(name, arguments[name]) for name in names if arguments.get(name) is not None}
    for name, x in given.items():
        if x.shape[:2] != (rows, length):
            raise InputError(
                f"{name} has shape {tuple(x.shape)} but the input has {rows} rows of {length} tokens.\n"
                "Pass one entry for each new token."
            )
    return {name: x for name, x in given.items() if x.dtype == torch.bool}


def _mask_reader(mask: object, rows: int, length: int, cache: Any, past: int, config: Any) -> MaskReader:
    capacity = None
    if isinstance(mask, dict) and mask:  # One for each kind of layer.
        mask = as_tensor(mask.get("full_attention", next(iter(mask.values()))))
    if isinstance(mask, Tensor) and mask.ndim in (2, 4) and mask.shape[-1] != past + length and caches.is_object(cache):
        widths, width = caches.key_widths(cache, past, length, config.num_hidden_layers), mask.shape[-1]
        if width > past + length and (width in widths or (caches.is_preallocated(cache) and caches.only_slides(cache))):
            capacity = width
        elif width in widths and mask.ndim == 4:  # It covers only what a sliding cache still holds.
            past = width - length
    return MaskReader(mask, rows, length, past=past, capacity=capacity, heads=config.num_attention_heads)


def read_documents(arguments: Mapping[str, Any], labels: list[Tensor], axes: int) -> tuple[Batch, Array | None] | None:
    """The batch that a head's own arguments describe, and its token ids. None if they describe none."""
    (rows, length), mask = labels[0].shape, arguments.get("attention_mask")
    try:
        tokens, ids = tokens_of(arguments), arguments.get("position_ids")
        if any(x.shape[:2] != (rows, length) for x in (tokens, *labels)):
            return None
        shape = (rows, length) if mask is None else require_tensor("attention_mask", mask).shape
        if len(shape) not in (2, 4):
            return None
        reader = MaskReader(mask, rows, length, past=max(shape[-1] - length, 0), heads=shape[1])
        marks = {"position_ids": None if ids is None else _axes.require_positions(ids, rows, length, axes)}
        marks |= {"input_ids": tokens if tokens.ndim == 2 else None, **offsets_wanted(arguments)}
        host = fetch({**reader.wanted, **marks})
        meaning = reader.read(host)
        real, splits = meaning.keys[:, reader.past :], np.zeros((rows, length), dtype=bool)
        if meaning.dense is None and reader.past == 0:
            positions, offsets = host.get("position_ids"), read_document_offsets(host)
            positions = None if positions is None else _axes.along_text(positions, axes)
            trusted = None if positions is None else positions >= 0
            splits = find_splits(real, segments=meaning.segments, offsets=offsets, positions=positions, trusted=trusted)
    except InputError:  # The head may have a spelling of its own. What it hands on is checked in the base model.
        return None
    return Batch(real=real, splits=splits), host.get("input_ids")


@never_compiled
def check_lookup(embedding: Any, args: tuple[Any, ...]) -> None:
    """A pre-hook that checks the ids of a caller who embeds them itself, as LLaVA-style models do."""
    call = CURRENT.get()
    if args and not (call is not None and (call.ids_are_checked or call.path == "stock")):
        ids = require_integers("input_ids", args[0])
        if not in_range(ids, embedding.num_embeddings):
            values = np.atleast_1d(fetch({"ids": ids})["ids"])
            check_token_ids("input_ids", values, embedding.num_embeddings, "the embedding")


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
    length = splits.shape[1]
    old, new = mask.keys[:, :-length], mask.keys[:, -length:]
    packed = (
        getattr(caches.note_holder(cache), DOCUMENTS_FROM, cached) < cached or splits.any() or mask.segments is not None
    )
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
