"""Checking a base model's arguments, in one host sync and before anything is changed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from safeops._calls import cache_of
from safeops._checks import Array, check_token_ids, fetch, first, require_integers, require_tensor
from safeops.errors import InputError, MaskError, PositionError
from safeops.llama import _compat, _loss
from safeops.llama._state import Batch, Seen, State
from safeops.padding._documents import find_splits, read_offsets, require_offsets, require_position_ids
from safeops.padding._masks import Mask, MaskReader
from safeops.rope._positions import FP32_LIMIT

PACKED_FROM = "_safeops_packed_from"
"""On a cache: the first column at which a row has a second document."""


@dataclass(frozen=True, kw_only=True)
class Inputs:
    batch: Batch
    mask: Mask
    positions: Array | None
    """[B, S] checked ids, if the caller gave any."""
    positions_mended: bool
    bad_ids_under_padding: Array | None
    is_generating: bool


def tokens_of(arguments: dict[str, Any]) -> Tensor:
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


def offsets_wanted(arguments: dict[str, Any]) -> dict[str, Tensor]:
    names = (name for name in ("cu_seq_lens_q", "cu_seq_lens_k") if arguments.get(name) is not None)
    return {name: require_offsets(name, arguments[name]) for name in names}


def read_document_offsets(host: dict[str, Array]) -> Array | None:
    given = [read_offsets(name, host[name]) for name in ("cu_seq_lens_q", "cu_seq_lens_k") if name in host]
    if len(given) == 2 and not np.array_equal(given[0], given[1]):
        raise MaskError("cu_seq_lens_q and cu_seq_lens_k differ.\nPass the same offsets for both.")
    return given[0] if given else None


def read_inputs(state: State, base: nn.Module, arguments: dict[str, Any], vocabulary: int | None) -> Inputs:
    """`vocabulary` is the size of the table that `input_ids` will certainly index, if there is one."""
    tokens, cache, outer = tokens_of(arguments), cache_of(arguments), state.flight.outer
    rows, length = tokens.shape[:2]
    slots = _compat.cache_position(state.family, arguments)
    position_ids = arguments.get("position_ids")
    if position_ids is None and slots is not None:
        position_ids = slots[None]  # transformers 4 takes these for the ids.
    if position_ids is not None:
        require_position_ids(position_ids, rows, length)
    for_head = _loss.wanted(outer)
    wanted = {
        **offsets_wanted(arguments),
        **for_head,
        "position_ids": position_ids,
        "input_ids": tokens if vocabulary is not None and tokens.ndim == 2 else None,
    }
    given_mask, cached, host = arguments.get("attention_mask"), _compat.cached_tokens(cache, slots), {}
    if isinstance(cached, Tensor):
        # Reading the mask takes this count. A 2-D one comes along, and only a 4-D one costs a second sync.
        is_flat = isinstance(given_mask, Tensor) and require_tensor("attention_mask", given_mask, MaskError).ndim == 2
        host = fetch({**wanted, "cached": cached, "attention_mask": given_mask if is_flat else None})
        cached = int(host["cached"])
    reader = _mask_reader(given_mask, rows, length, cache, cached, base)
    host |= fetch({name: x for name, x in {**reader.wanted, **wanted}.items() if name not in host})

    mask = reader.read(host)
    real = mask.keys[:, reader.past :]
    offsets = read_document_offsets(host)
    given = positions = trusted = None
    if position_ids is not None:
        given = np.broadcast_to(host["position_ids"], real.shape)
        positions = state.positions.on_array(given, real, FP32_LIMIT, position_ids.device)
        trusted = None if positions is given else positions == given  # A clamped id starts no document.
        _refuse_all_zero(given, real, mask, offsets)
    splits = np.zeros(real.shape, dtype=bool)
    if mask.dense is None and (length > 1 or offsets is not None):
        segments = None if mask.segments is None else mask.segments[:, reader.past :]
        splits = find_splits(real, segments=segments, offsets=offsets, positions=given, trusted=trusted)
    if cached:
        _refuse_bad_continuation(cache, cached, mask, splits, given)
    is_generating = outer is not None and _compat.is_generating(outer.arguments)
    if is_generating and (length > 1 or not cached):
        _refuse_right_padding(mask.keys)

    bad_ids = None
    if vocabulary is not None and "input_ids" in host:
        bad_ids = check_token_ids("input_ids", host["input_ids"], vocabulary, "the embedding", real)
    labels = [(Seen(for_head[name]), host[name]) for name in _loss.LABELS if name in host]
    batch = Batch(real=real, splits=splits, past=cached, labels=labels, kept=_loss.kept_positions(outer, host, real))
    return Inputs(
        batch=replace(batch, targets=_loss.early_targets(outer, batch, host)),
        mask=mask,
        positions=positions,
        positions_mended=positions is not given,
        bad_ids_under_padding=bad_ids,
        is_generating=is_generating,
    )


def _mask_reader(mask: object, rows: int, length: int, cache: Any, past: int, base: nn.Module) -> MaskReader:
    config: Any = base.config
    capacity = None
    if isinstance(mask, dict) and mask:  # One for each kind of layer, as generate() builds for a static cache.
        mask = mask.get("full_attention", next(iter(mask.values())))
    if isinstance(mask, Tensor) and mask.ndim in (2, 4) and mask.shape[-1] != past + length and _compat.is_cache(cache):
        widths, width = _compat.mask_widths(cache, past, length, config.num_hidden_layers), mask.shape[-1]
        if width in widths and width > past + length:
            capacity = width
        elif width in widths and mask.ndim == 4:  # It covers only what a sliding cache still holds.
            past = width - length
    return MaskReader(mask, rows, length, past=past, capacity=capacity, heads=config.num_attention_heads)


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
        getattr(_compat.cache_holder(cache), PACKED_FROM, cached) < cached or splits.any() or mask.segments is not None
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


def document_positions(inputs: Inputs) -> Array:
    """[B, S] columns, counted from the first real token of each document."""
    batch, keys = inputs.batch, inputs.mask.keys
    columns = np.arange(keys.shape[1] - batch.real.shape[1], keys.shape[1])
    starts = np.maximum.accumulate(np.where(batch.splits, columns, keys.argmax(1)[:, None]), axis=1)
    positions: Array = (columns - starts).clip(min=0) + (batch.past - columns[0])
    return positions


def document_ends(real: Array, splits: Array, positions: Array) -> Array:
    """[B, S]: for each token, one more than the highest position in its document."""
    starts = splits.copy()
    starts[:, 0] = True
    ends = np.maximum.reduceat(np.where(real, positions, 0).ravel(), np.flatnonzero(starts)) + 1
    per_token: Array = ends[starts.cumsum() - 1].reshape(starts.shape)
    return per_token


def restart_positions(batch: Batch, positions: Array) -> Array:
    """The same distances within each document, with every further document starting at 0."""
    start = np.maximum.accumulate(np.where(batch.splits, np.arange(positions.shape[1]), 0), axis=1)
    restarted: Array = (positions - np.where(start > 0, np.take_along_axis(positions, start, 1), 0)).clip(min=0)
    return restarted
