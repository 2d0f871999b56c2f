"""Rewriting a base model's checked arguments for the path that its call takes."""

import inspect

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.calls import cache_of
from safeops._core.checks import Array, as_index, upload
from safeops._hf import ERA, caches
from safeops.errors import InputError, UnsupportedError
from safeops.llama import _outputs, _positions, _sharing
from safeops.llama._record import Arguments, Call, Inputs, ModelPlan


def keep_rows_whole(call: Call, inputs: Inputs, arguments: Arguments) -> None:
    base, real = call.module, inputs.batch.real
    if inputs.batch.splits.any():
        raise UnsupportedError(
            f"The batch holds packed documents, but the recurrent layers of {type(base).__name__} would carry their "
            "state from one to the next.\nGive each document a row of its own."
        )
    if (real[:, 1:] & ~real[:, :-1]).any() and _projects_padding(base, call.patch.family.recurrent):
        raise UnsupportedError(
            f"The recurrent layers of {type(base).__name__} have a bias on their input, which would carry the padding "
            "into the tokens after it.\nPad on the right, or generate for one row at a time."
        )
    # Each row is one document. Given offsets, recurrent kernels would take the batch for a single row.
    arguments.update(dict.fromkeys(arguments.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}))


def _projects_padding(base: nn.Module, recurrent: str | None) -> bool:
    """Those layers hide padding by zeroing their input."""
    modules = base.named_modules()
    return any(f".{recurrent}.in_proj" in name and getattr(x, "bias", None) is not None for name, x in modules)


def replace_mask(call: Call, plan: ModelPlan, inputs: Inputs, arguments: Arguments) -> None:
    """Give the layers the plan for a mask and, on the whole-stack path, only the real tokens."""
    base, family, embeds = call.module, call.patch.family, arguments.get("inputs_embeds")
    if embeds is None:
        embeds = _embed(call, inputs, arguments)  # Before unpadding, so that hooks such as NEFTune's see the batch.
    elif not plan.is_unpadded and not plan.real.all():
        embeds = _outputs.zero_padding(embeds, plan.real)  # NaN there would reach the weights' gradients.
    if inputs.positions_stay:
        call.position_ids = arguments["position_ids"]
    else:
        positions, lengths = _positions.for_layers(call, inputs, is_unpadded=plan.is_unpadded, marks_documents=False)
    if plan.is_unpadded:
        call.patch.report.why_not_shared = _share_prefixes(call, plan, inputs, positions, embeds.shape[-1])
        embeds, arguments["use_cache"] = _unpad(plan, embeds), False
        given = (name for name in family.per_token_inputs if arguments.get(name) is not None)
        arguments.update({name: _unpad(plan, arguments[name]) for name in given})
        if plan.real.any():
            positions = positions[..., plan.computed][..., None, :]
            lengths = None if lengths is None else lengths[plan.computed][None]
        else:
            positions, lengths = np.zeros((1, 1), dtype=np.int64), None
        if "cache_position" in arguments:
            arguments["cache_position"] = None
    elif plan.is_decode_step(call.patch.settings.backend) and caches.is_preallocated(cache := cache_of(arguments)):
        widths = caches.key_widths(cache, inputs.batch.past, 1, base.config.num_hidden_layers)
        plan.prepare_decode_step(max(widths), embeds.device)
    if not inputs.positions_stay:
        call.position_ids, plan.positions, plan.document_lengths = upload(positions, embeds.device), positions, lengths
    arguments.update(ERA.in_place_of_mask(plan), input_ids=None, inputs_embeds=embeds, position_ids=call.position_ids)
    if family.recurrent:  # They take the padding of their new tokens as a 0/1 mask.
        padding = None if plan.real.all() else upload(plan.real.astype(np.int64), embeds.device)
        arguments["attention_mask"] = ERA.mask_for_each_kind(base.config, arguments["attention_mask"], padding)


def _share_prefixes(call: Call, plan: ModelPlan, inputs: Inputs, positions: Array, width: int) -> str | None:
    if (reason := _sharing.why_not(call, inputs)) or inputs.batch.ids is None:
        return reason
    return plan.share_prefixes(inputs.batch.ids, positions, width, lambda: _sharing.why_not_in_model(call))


def _unpad(plan: ModelPlan, x: Tensor) -> Tensor:
    """[B, S, ...] to [1, T, ...]."""
    x = plan.unpad(x)
    if plan.tokens_computed == 0:
        # One stand-in token, so that this rank runs the same modules and collectives as the others.
        x = torch.cat((x, x.new_zeros(1, *x.shape[1:])))
    return x[None]


def _embed(call: Call, inputs: Inputs, arguments: Arguments) -> Tensor:
    """Also adds to `arguments` whatever else the base model would look up from its ids."""
    family, ids = call.patch.family, call.arguments["input_ids"]
    if inputs.bad_ids_under_padding is not None:
        ids = ids.masked_fill(upload(inputs.bad_ids_under_padding, ids.device), 0)
    call.ids_are_checked = inputs.vocabulary is not None
    embeds: Tensor = getattr(call.module, family.embedding)(as_index(ids))
    if family.from_ids is not None:
        if any(arguments.get(name) is not None for name in family.per_token_inputs):
            raise InputError(f"Pass {family.per_token_inputs[0]} with inputs_embeds, not with input_ids.")
        arguments.update(family.from_ids(call.module, as_index(ids)))
    call.ids_are_checked = False
    return embeds if family.embedding_scale is None else embeds * family.embedding_scale(call.module)


def keep_mask(call: Call, plan: ModelPlan, inputs: Inputs, arguments: Arguments) -> None:
    """Spell the input as any layer loop or hook understands it: a 0/1 mask, and ids that restart in each document."""
    plan.replaces_mask = False
    positions, plan.document_lengths = _positions.for_layers(call, inputs, is_unpadded=False, marks_documents=True)
    is_scaled = plan.document_lengths is not None and not plan.real.all()
    is_scaled |= call.patch.family.absolute_positions and not inputs.positions_stay
    if (plan.splits.any() or inputs.positions_were_mended or is_scaled) and _takes(call, "position_ids"):
        arguments["position_ids"] = upload(positions, plan.device)
    call.position_ids = arguments.get("position_ids")
    # Given ids and no mask, transformers would take every gap in the ids for a new document.
    has_gaps = arguments.get("attention_mask") is None and call.position_ids is not None
    if (not inputs.mask.is_binary or has_gaps) and _takes(call, "attention_mask"):
        arguments["attention_mask"] = upload(inputs.mask.keys.astype(np.int64), plan.device)
    if call.is_stock:
        arguments.update(ERA.beside_mask(plan))
    if call.is_stock and arguments.get("inputs_embeds") is None:
        arguments.update(input_ids=None, inputs_embeds=_embed(call, inputs, arguments))
    elif arguments.get("inputs_embeds") is not None and not plan.real.all():
        arguments["inputs_embeds"] = _outputs.zero_padding(arguments["inputs_embeds"], plan.real)


def _takes(call: Call, name: str) -> bool:
    if name in call.arguments:
        return True
    parameters = inspect.signature(call.module.forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
