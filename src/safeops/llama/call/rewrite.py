"""Rewriting a base model's checked arguments for the route that its call takes."""

import inspect

import numpy as np

from safeops._core.calls import cache_of
from safeops._core.checks import Array, as_index, upload
from safeops._hf import ERA, caches
from safeops.errors import InputError
from safeops.llama._state import Arguments
from safeops.llama.call import recurrent, restore, rotary
from safeops.llama.call.check import IS_LOOKUP_CHECKED, tokens_of
from safeops.llama.call.values import Batch, Call, ModelPlan, Route, Survey


def for_layers(
    call: Call, survey: Survey, batch: Batch, route: Route, image_masks: Arguments | None
) -> tuple[ModelPlan, Arguments, str | None]:
    """The plan, the new arguments, and why no prefix is shared."""
    arguments, why_not_shared = dict(call.arguments), route.why_not_shared
    plan = ModelPlan(
        batch.mask,
        batch.splits,
        tokens_of(arguments).device,
        is_unpadded=route.path == "whole_stack",
        needs_weights=batch.wanted.attentions,
    )
    plan.needs_one_graph = batch.wanted.gradients and survey.family.shares_keys(call.module.config)
    if survey.has_stock_loop and "logits_to_keep" in arguments:
        arguments["logits_to_keep"] = 0  # A base model that heeds it would drop tokens between its layers.
    if survey.family.recurrent:  # Given offsets, its kernels would take the batch for a single row.
        arguments.update(dict.fromkeys(arguments.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}))
    if survey.has_stock_loop and not batch.has_embeddings:
        # Before unpadding, so that hooks such as NEFTune's see the batch.
        arguments.update(_embed(call, survey, batch))
    # The caller's NaN would reach the weights' gradients. Some releases' recurrent layers do not mask a batch of one.
    needs_zeros = batch.has_embeddings or (survey.family.recurrent and survey.has_stock_loop)
    if needs_zeros and not plan.is_unpadded and not batch.real.all():
        arguments["inputs_embeds"] = restore.fill_padding(arguments["inputs_embeds"], batch.real, 0)

    if route.keeps_mask:
        _keep_mask(call, survey, batch, plan, arguments)
        arguments.update({"attention_mask": image_masks} if image_masks else {})
        return plan, arguments, why_not_shared
    embeds = arguments["inputs_embeds"]
    if not batch.positions_stay:
        # Cached keys are rotated, and a later call counts on from the positions of a padded one.
        may_shift = plan.is_unpadded and not route.needs_cache
        positions, lengths = _positions(survey, batch, is_unpadded=may_shift, marks_documents=False)
        if plan.is_unpadded:
            if why_not_shared is None and batch.ids is not None:
                why_not_shared = plan.share_prefixes(batch.ids, positions, embeds.shape[-1], embeds.dtype)
                if why_not_shared and not may_shift and batch.positions is None and np.ptp(batch.real.argmax(1)):
                    why_not_shared += "; with a cache, rows with different left padding match only by position_ids"
            if route.fills_cache == "if possible":
                as_padded, _ = _positions(survey, batch, is_unpadded=False, marks_documents=False)
                positions = positions if why_not_shared is None else as_padded
                plan.shifts_positions = bool((positions != as_padded)[..., batch.real].any())
            positions, lengths = _unpad(call, route, plan, arguments, positions, lengths)
        plan.positions, plan.document_lengths = positions, lengths
        arguments["position_ids"] = upload(positions, embeds.device)
    if plan.is_decode_step(call.patch.settings.backend) and caches.is_preallocated(cache := cache_of(arguments)):
        widths = caches.key_widths(cache, batch.past, 1, call.module.config.num_hidden_layers)
        plan.prepare_decode_step(max(widths), embeds.device)
    arguments.update(ERA.in_place_of_mask(plan))
    if survey.family.recurrent:  # They take the padding of their new tokens as a 0/1 mask.
        padding: object = None
        if batch.splits.any():
            padding = recurrent.separate(call, batch)
        elif not batch.real.all():
            padding = upload(batch.real.astype(np.int64), embeds.device)
        arguments["attention_mask"] = ERA.mask_for_each_kind(call.module.config, arguments["attention_mask"], padding)
    return plan, arguments, why_not_shared


def why_nothing_to_skip(call: Call, survey: Survey, batch: Batch, route: Route) -> str | None:
    """Why unpadded layers would compute every token of a batch, and only put off the filling of its cache."""
    if not (route.needs_cache and batch.real.all()):
        return None
    why_not_shared = route.why_not_shared
    if why_not_shared is None and batch.ids is not None:
        plan = ModelPlan(batch.mask, batch.splits, tokens_of(call.arguments).device, is_unpadded=True)
        positions, _ = _positions(survey, batch, is_unpadded=False, marks_documents=False)
        why_not_shared = plan.share_prefixes(batch.ids, positions, call.module.config.hidden_size, call.module.dtype)
    return why_not_shared and f"a cache is filled, there is no padding, and {why_not_shared}"


def _embed(call: Call, survey: Survey, batch: Batch) -> Arguments:
    """The embeddings, and whatever else the base model would look up from its ids."""
    family, ids, looked_up = survey.family, as_index(call.arguments["input_ids"]), {}
    if getattr(call.module, family.embedding, None) is None:
        raise InputError(f"{type(call.module).__name__} has no {family.embedding}. Pass inputs_embeds.")
    if family.from_ids is not None and any(call.arguments.get(name) is not None for name in family.per_token_inputs):
        raise InputError(f"Pass {family.per_token_inputs[0]} with inputs_embeds, not with input_ids.")
    if batch.bad_ids_under_padding is not None:
        ids = ids.masked_fill(upload(batch.bad_ids_under_padding, ids.device), 0)
    token = IS_LOOKUP_CHECKED.set(survey.vocabulary is not None)
    try:
        embeds = getattr(call.module, family.embedding)(ids)
        looked_up = {} if family.from_ids is None else family.from_ids(call.module, ids)
    finally:
        IS_LOOKUP_CHECKED.reset(token)
    embeds = embeds if family.embedding_scale is None else embeds * family.embedding_scale(call.module)
    return {"input_ids": None, "inputs_embeds": embeds, **looked_up}


def _unpad(
    call: Call, route: Route, plan: ModelPlan, arguments: Arguments, positions: Array, lengths: Array | None
) -> tuple[Array, Array | None]:
    """Leave the arguments only the computed tokens, and return those tokens' positions and document lengths."""
    names = ("inputs_embeds", *call.patch.family.per_token_inputs)
    arguments.update({name: restore.unpad(plan, arguments[name]) for name in names if arguments.get(name) is not None})
    has_cache = route.fills_cache != "never"
    arguments |= ERA.unpadded_cache(call.module, arguments, route.needs_cache) if has_cache else {"use_cache": False}
    if "cache_position" in arguments:
        arguments["cache_position"] = None
    if not plan.real.any():
        return np.zeros((1, 1), dtype=np.int64), None
    return positions[..., plan.computed][..., None, :], None if lengths is None else lengths[plan.computed][None]


def _keep_mask(call: Call, survey: Survey, batch: Batch, plan: ModelPlan, arguments: Arguments) -> None:
    """Spell the input as any layer loop or hook understands it: a 0/1 mask, and ids that restart in each document."""
    plan.replaces_mask = False
    positions, plan.document_lengths = _positions(survey, batch, is_unpadded=False, marks_documents=True)
    is_scaled = plan.document_lengths is not None and not batch.real.all()
    is_scaled |= survey.family.absolute_positions and not batch.positions_stay
    if (batch.splits.any() or batch.positions_were_mended or is_scaled) and _takes(call, "position_ids"):
        arguments["position_ids"] = upload(positions, plan.device)
    # Given ids and no mask, transformers would take every gap in the ids for a new document.
    has_gaps = not batch.mask.is_given and arguments.get("position_ids") is not None
    if (not batch.mask.is_binary or has_gaps) and _takes(call, "attention_mask"):
        arguments["attention_mask"] = upload(batch.mask.keys.astype(np.int64), plan.device)
    if survey.has_stock_loop:
        arguments.update(ERA.beside_mask(plan))


def _takes(call: Call, name: str) -> bool:
    if name in call.arguments:
        return True
    parameters = inspect.signature(call.module.forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _positions(survey: Survey, batch: Batch, *, is_unpadded: bool, marks_documents: bool) -> tuple[Array, Array | None]:
    """[B, S] or [axes, B, S] positions, and document lengths where the rotary scaling follows them."""
    positions, by_length = batch.positions, survey.scales_by_length
    if batch.position_axes is not None:
        rotated = batch.position_axes[-survey.family.position_axes :]  # Without the one that only marks.
        lengths = rotary.document_lengths(batch.real, batch.splits, rotated.max(0)) if by_length else None
        return (batch.position_axes if marks_documents else rotated).astype(np.int64), lengths
    is_absolute = by_length or survey.family.absolute_positions  # Otherwise only distances matter.
    stay = batch.mask.blocks is not None and (is_absolute or not is_unpadded)  # A 4-D mask moves no position.
    if positions is not None:
        if batch.splits.any() and (is_absolute or marks_documents) and not stay:
            positions = _restarted(batch, positions)
    elif not stay and (is_unpadded or batch.splits.any() or (is_absolute and batch.mask.dense is None)):
        positions = _within_documents(batch)
    else:  # As stock counts, so that a later call can continue the cache with ids of its own.
        positions = np.broadcast_to(np.arange(batch.real.shape[1]) + batch.past, batch.real.shape)
    lengths = rotary.document_lengths(batch.real, batch.splits, positions) if by_length else None
    return positions.astype(np.int64), lengths


def _within_documents(batch: Batch) -> Array:
    """Columns, counted from the first real token of each document."""
    keys = batch.mask.keys
    columns = np.arange(keys.shape[1] - batch.real.shape[1], keys.shape[1])
    starts = np.maximum.accumulate(np.where(batch.splits, columns, keys.argmax(1)[:, None]), axis=1)
    positions: Array = (columns - starts).clip(min=0) + (batch.past - columns[0])
    return positions


def _restarted(batch: Batch, positions: Array) -> Array:
    """The same distances within each document, with every further document starting at 0."""
    start = np.maximum.accumulate(np.where(batch.splits, np.arange(positions.shape[1]), 0), axis=1)
    restarted: Array = (positions - np.where(start > 0, np.take_along_axis(positions, start, 1), 0)).clip(min=0)
    return restarted
