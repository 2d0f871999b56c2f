"""Hooks on the base model: check its input, choose a path, unpad, and pad its output again."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops import _checks
from safeops._calls import cache_of, parameter_names
from safeops._checks import Array, as_index, check_token_ids, fetch, in_range, on_host, require_integers, upload
from safeops.attention import _dispatch
from safeops.errors import InputError, UnsupportedError
from safeops.llama import _compat, _inputs, _layers, _rotary
from safeops.llama._attention import PLAN, PLANNED
from safeops.llama._decode_step import DecodeStep
from safeops.llama._inputs import PACKED_FROM, Inputs
from safeops.llama._plan import Plan
from safeops.llama._state import Call, Seen, State

Arguments = dict[str, Any]


@on_host
def before_base(
    state: State, base: nn.Module, args: tuple[Any, ...], kwargs: Arguments
) -> tuple[tuple[Any, ...], Arguments] | None:
    state.flight.call = state.flight.fused = None
    state.was_fused, state.why_unfused = False, "the call did not reach a plain nn.Linear head"
    names = parameter_names(type(base).forward)
    named = dict(zip(names, args, strict=False))
    arguments = {**named, **kwargs}
    is_stock = _layers.attach(state, base) and _compat.has_stock_stack(base)
    if not state.copies_verified:
        _checks.verify_copies(_checks.devices_of(base))
        state.copies_verified = True
    given = sum(arguments.get(name) is not None for name in ("input_ids", "inputs_embeds"))
    if is_stock and given != 1:
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    if given == 0 or len(args) > len(names) or named.keys() & kwargs.keys():
        # An interface of the subclass's own, or a call that Python will refuse. Attention still checks.
        state.path, state.reason = "per_layer", "the model has its own forward"
        return None

    inputs = _inputs.read_inputs(state, base, arguments, _vocabulary(base.embed_tokens) if is_stock else None)
    tokens = _inputs.tokens_of(arguments)
    weights = bool(_setting(base, arguments, "output_attentions"))
    why_padded = _why_padded(base, arguments, inputs, weights) if is_stock else "the model has its own layer loop"
    if isinstance(arguments.get("attention_mask"), dict):
        is_stock, why_padded = False, "each kind of layer has a mask of its own"
    plan = Plan(inputs.mask, inputs.batch.splits, tokens.device, packed=why_padded is None, weights=weights)
    is_contrasting = inputs.is_generating and bool(arguments.get("output_hidden_states"))
    call = Call(batch=inputs.batch, plan=plan, is_stock=is_stock, is_contrasting=is_contrasting)
    if is_stock:
        _rewrite_for_stock(state, base, call, inputs, arguments)
    else:
        _rewrite_for_subclass(state, base, call, inputs, arguments, names)
    if state.backend not in ("auto", "sdpa"):
        # Attention would refuse too, but only after the first layer had filled its cache.
        plan.why_dense(state.backend)
        _dispatch.choose(state.backend, _layers.likely_request(base, arguments.get("inputs_embeds")))
    state.path = "whole_stack" if plan.packed else "per_layer"
    state.reason = why_padded or "nothing in the call needs the padded layout"
    state.flight.call, state.chosen = call, None  # A compiled layer records no back end.
    if is_stock and plan.is_compilable and plan.reads_cache_in_place(state.backend) and plan.real.all():
        _prepare_decode_step(state, base, call, arguments)
    return tuple(arguments.pop(name) for name in named), arguments


def _prepare_decode_step(state: State, base: Any, call: Call, arguments: Arguments) -> None:
    plan = call.plan
    if capacity := _compat.static_capacity(cache_of(arguments), call.batch.past, base.config.num_hidden_layers):
        plan.decode_step = DecodeStep(plan.mask, capacity, arguments["inputs_embeds"].device)
        state.chosen = "sdpa", dict.fromkeys(("flash_attn", "varlen"), str(plan.why_dense(state.backend)))


def _setting(base: nn.Module, arguments: Arguments, name: str) -> Any:
    return getattr(base.config, name, None) if arguments.get(name) is None else arguments[name]


def _vocabulary(embedding: Any) -> int | None:
    return embedding.num_embeddings if _compat.is_plain_table(embedding) else None


def _why_padded(base: nn.Module, arguments: Arguments, inputs: Inputs, weights: bool) -> str | None:
    """What keeps a call off the whole-stack path."""
    learning = base.training and torch.is_grad_enabled()
    if cache_of(arguments) is not None:
        return "a cache was passed"
    if _setting(base, arguments, "use_cache") and not (
        learning and (arguments.get("use_cache") is None or base.gradient_checkpointing)
    ):
        return "a cache is returned; pass use_cache=False if it is not needed"
    if weights:
        return "output_attentions needs the full weights"
    if inputs.mask.dense is not None:
        return "the 4-D mask is not causal plus padding"
    if _layers.has_row_adapters(base):
        return "PEFT applies an adapter to each row"
    return None


def _positions(state: State, base: nn.Module, call: Call, inputs: Inputs) -> tuple[Array, Array | None]:
    """Each token's position and, where the rotary scaling follows it, the length of its document."""
    batch, positions = inputs.batch, inputs.positions
    by_length = _rotary.depends_on_length(base)
    if positions is not None:
        # Only distances matter, unless the scaling follows the length or the ids must carry the marks.
        if batch.splits.any() and (by_length or not call.is_stock):
            positions = _inputs.restart_positions(batch, positions)
    elif call.plan.packed or batch.splits.any() or (by_length and inputs.mask.dense is None):
        positions = _inputs.document_positions(inputs)
    else:  # As stock counts, so that a later call can continue the cache with ids of its own.
        positions = np.broadcast_to(np.arange(batch.real.shape[1]) + batch.past, batch.real.shape)
    lengths = _inputs.document_ends(batch.real, batch.splits, positions) if by_length else None
    if lengths is not None and inputs.is_generating and state.family.refills_cache:
        # A row that switched later than the refill would meet cached keys of the other scaling.
        lengths = np.full(lengths.shape, lengths.max())
    return positions.astype(np.int64), lengths


def _rewrite_for_stock(state: State, base: nn.Module, call: Call, inputs: Inputs, arguments: Arguments) -> None:
    plan, embeds = call.plan, arguments.get("inputs_embeds")
    if embeds is None:
        # Embedding before unpadding lets hooks such as NEFTune's see the batch that they expect.
        embeds = _embed(state, base, arguments["input_ids"], inputs.bad_ids_under_padding)
    elif not plan.packed and not plan.real.all():
        embeds = _zero_padding(embeds, plan.real)  # NaN there would reach the weights' gradients.
    positions, lengths = _positions(state, base, call, inputs)
    if plan.packed:
        layout = plan.queries
        embeds = layout.unpad(embeds) if layout._is_padded else embeds.flatten(0, 1)
        positions, lengths = positions[plan.real][None], None if lengths is None else lengths[plan.real][None]
        if layout.num_tokens == 0:
            # One stand-in token, so that this rank runs the same modules and collectives as the others.
            embeds = torch.cat((embeds, embeds.new_zeros(1, embeds.shape[1])))
            positions, lengths = np.zeros((1, 1), dtype=np.int64), None
        embeds = embeds[None]
        arguments["use_cache"] = False
        if "cache_position" in arguments:
            arguments["cache_position"] = None
    call.position_ids, plan.positions, plan.rope_lengths = upload(positions, embeds.device), positions, lengths
    arguments.update(input_ids=None, inputs_embeds=embeds, position_ids=call.position_ids)
    arguments.update({"attention_mask": plan} if _compat.IS_LEGACY else {"attention_mask": PLANNED, PLAN: plan})


def _embed(state: State, base: nn.Module, ids: Tensor, bad: Array | None) -> Tensor:
    embedding: Any = base.embed_tokens
    if bad is not None:
        ids = ids.masked_fill(upload(bad, ids.device), 0)
    state.flight.ids_are_checked = _vocabulary(embedding) is not None
    try:
        embeds: Tensor = embedding(as_index(ids))
    finally:
        state.flight.ids_are_checked = False
    return embeds


def _rewrite_for_subclass(
    state: State, base: nn.Module, call: Call, inputs: Inputs, arguments: Arguments, names: tuple[str, ...]
) -> None:
    """Spell the input as any layer loop understands it: a 0/1 mask, and ids that restart in each document."""
    device, packed = call.plan.device, inputs.batch.splits.any()
    takes = {*names, *arguments}
    if _compat.takes_any_keyword(type(base).forward):
        takes |= {"position_ids", "attention_mask"}
    positions, lengths = _positions(state, base, call, inputs)
    if (
        packed or inputs.positions_mended or (lengths is not None and not call.plan.real.all())
    ) and "position_ids" in takes:
        arguments["position_ids"] = upload(positions, device)
    call.position_ids = arguments.get("position_ids")
    call.plan.rope_lengths = lengths
    # Given ids and no mask, transformers would take every gap in the ids for a new document.
    gaps = arguments.get("attention_mask") is None and call.position_ids is not None
    if (not inputs.mask.is_binary or gaps) and "attention_mask" in takes:
        arguments["attention_mask"] = upload(inputs.mask.keys.astype(np.int64), device)
    if arguments.get("inputs_embeds") is not None and not call.plan.real.all():
        arguments["inputs_embeds"] = _zero_padding(arguments["inputs_embeds"], call.plan.real)


def _zero_padding(x: Tensor, real: Array) -> Tensor:
    return x.masked_fill(upload(~real, x.device)[..., None], 0)


def _repeat_into_padding(x: Tensor, real: Array) -> Tensor:
    """Contrastive search takes cosines with every column. Zeros would give NaN; a repeat changes no maximum."""
    source = np.where(real, np.arange(real.shape[1]), real.argmax(1)[:, None])
    return torch.take_along_dim(x, upload(source, x.device)[..., None], 1)


@on_host
def after_base(state: State, base: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    flight = state.flight
    call, previous = flight.call, flight.last
    flight.call = flight.last = None
    if call is None or output is None:
        return None
    plan, batch = call.plan, call.batch
    if plan.packed:
        output = _map_hidden_states(output, lambda x: _pad(x, plan))
    if not batch.real.all() and (call.is_contrasting or not plan.packed):
        fill = _repeat_into_padding if call.is_contrasting else _zero_padding
        output = _map_hidden_states(output, lambda x: fill(x, batch.real) if x.shape[:2] == batch.real.shape else x)

    values = list(output.values()) if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    for cache in map(_compat.cache_holder, values):
        if cache is None:
            continue
        if batch.splits.any():
            setattr(cache, PACKED_FROM, int(batch.splits.any(0).argmax()))
        elif getattr(cache, PACKED_FROM, -1) >= batch.past:  # It has been reset or cropped since.
            delattr(cache, PACKED_FROM)
    if isinstance(values[0], Tensor) and values[0].shape[:-1] == batch.real.shape:
        has_rival = previous is not None and previous.hidden is not None and previous.hidden.get() is not None
        flight.last = dataclasses.replace(batch, hidden=Seen(values[0]), has_rival=has_rival)
    return output


def _pad(x: Tensor, plan: Plan) -> Tensor:
    layout = plan.queries
    if x.shape[:2] != (1, max(layout.num_tokens, 1)):
        raise UnsupportedError(
            f"A hook changed the {layout.num_tokens} unpadded tokens into shape {tuple(x.shape)}.\n"
            "Pass use_cache=True to keep the padded layout between the layers."
        )
    return layout.pad(x.squeeze(0) if layout.num_tokens else x[0, :0])


def _map_hidden_states(output: Any, function: Callable[[Tensor], Tensor]) -> Any:
    done: dict[int, Tensor] = {}  # The last hidden state appears twice.

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 3:
            if id(value) not in done:
                done[id(value)] = function(value)
            return done[id(value)]
        if isinstance(value, dict):
            for name, item in list(value.items()):
                value[name] = visit(item)
        return type(value)(map(visit, value)) if type(value) in (tuple, list) else value

    return visit(output)


@on_host
def before_embedding(state: State, embedding: nn.Embedding, args: tuple[Any, ...]) -> None:
    """Check the ids of a caller that embeds them itself, as LLaVA-style models do."""
    if args and not state.flight.ids_are_checked:
        ids = require_integers("input_ids", args[0])
        if not in_range(ids, embedding.num_embeddings):
            values = np.atleast_1d(fetch({"ids": ids})["ids"])
            check_token_ids("input_ids", values, embedding.num_embeddings, "the embedding")
