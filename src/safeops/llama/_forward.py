"""One call of a patched model, from top to bottom.

A head's call runs `_heads.begin`, then its `forward`, and in that the base model's call: `_begin_base`, the layers
and `_end_base`. `_heads.end` then makes the loss.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core import checks
from safeops._core.calls import cache_of, parameter_names
from safeops._core.checks import as_index, upload
from safeops._core.torch_private import children, compile_only_callees, never_compiled
from safeops._hf import ERA, caches, origin
from safeops.attention.internal import choose_backend
from safeops.errors import InputError, UnsupportedError
from safeops.llama import _heads, _images, _inputs, _layers, _loss_rule, _outputs, _positions, _rotary
from safeops.llama._inputs import Inputs
from safeops.llama._record import CURRENT, MARK, Arguments, Call, Mark, ModelPlan, Path

Forward = Callable[..., Any]


@compile_only_callees
def run(mark: Mark, module: nn.Module, forward: Forward, owner: type | None, args: Any, kwargs: Arguments) -> Any:
    """`owner` is the class whose `forward` this is, or None if it is a `__call__` that would pass ours by."""
    call, by_position = _new_call(mark, module, forward, owner, args, kwargs)
    if call is None:
        return forward(module, *args, **kwargs)
    token = CURRENT.set(call)
    try:
        args, kwargs = _begin(call, by_position)
        return _end(call, forward(module, *args, **kwargs))
    finally:
        CURRENT.reset(token)


@never_compiled
def _new_call(
    mark: Mark, module: nn.Module, forward: Forward, owner: type | None, args: Any, kwargs: Arguments
) -> tuple[Call | None, tuple[str, ...]]:
    """The record, and the names of the positional arguments. None if there is nothing more to do at this level."""
    outer = CURRENT.get()
    if outer is not None and outer.patch is not mark.patch:
        if mark.role == "base" and outer.role != "base" and module in children(outer.module).values():
            outer.patch = vars(outer.module)[MARK].patch = mark.patch  # The head has been given another base model.
        else:
            outer = None
    if mark.role == "base":
        is_stock = origin.has_stock_forward(module) and ERA.has_stock_mask(module)
        is_stock = is_stock and (owner is not None or not _layers.has_hooks(module))  # They would run inside.
    else:
        is_stock = _heads.is_stock(mark, module, forward, owner)
    # A subclass's call of its parent's forward is a call of its own only where that is a stock head.
    if outer is not None and outer.module is module and (outer.is_stock or mark.role == "base" or not is_stock):
        return None, ()
    names = parameter_names(forward) if owner else _parameters(module.forward)
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        if len(args) <= len(names) or mark.role == "base":
            return None, ()  # Python will refuse the call, or the arguments have no names. Attention still checks.
        names = (*names, *(f"*{number}" for number in range(len(args))))
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    call = Call(patch=mark.patch, role=mark.role, module=module, arguments=arguments, is_stock=is_stock, outer=outer)
    if is_stock and mark.role == "causal_lm":
        call.head = _heads.declared(mark, module, owner)
    return call, names[: len(args)]


def _parameters(forward: Forward) -> tuple[str, ...]:
    return tuple(name for name, p in inspect.signature(forward).parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD)


@never_compiled
def _begin(call: Call, by_position: tuple[str, ...]) -> tuple[tuple[Any, ...], Arguments]:
    arguments = _begin_base(call) if call.role == "base" else _heads.begin(call)
    args = tuple(arguments.pop(name) for name in by_position)
    return args, arguments


@never_compiled
def _end(call: Call, output: Any) -> Any:
    return _end_base(call, output) if call.role == "base" else _heads.end(call, output)


def _begin_base(call: Call) -> Arguments:
    """Check the input, choose the path and the head's strategy, and return the arguments for that path."""
    image_masks = _images.take_given_mask(call.arguments)
    patch, base, arguments = call.patch, call.module, dict(call.arguments)
    patch.report.was_fused, patch.report.why_unfused = False, "the call did not go through the stock causal-LM forward"
    if caches.is_paged(cache_of(arguments)):
        _layers.detach(patch.family, base)
        _take_path(call, "stock", "continuous batching has no padding, and an attention of its own")
        return arguments
    layers = _layers.attach(patch, base)
    call.is_stock &= layers.are_stock
    if not patch.copies_verified:
        checks.verify_copies(checks.devices_of(base))
        patch.copies_verified = True
    given = sum(arguments.get(name) is not None for name in ("input_ids", "inputs_embeds"))
    if call.is_stock and given != 1:
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    if given == 0:  # An interface of the subclass's own. Attention still checks.
        _take_path(call, "per_layer", "the model has its own forward")
        return arguments

    inputs = _inputs.read(call)
    call.batch = inputs.batch
    if "logits_to_keep" in arguments and call.is_stock:
        arguments["logits_to_keep"] = 0  # A base model that heeds it would drop tokens between its layers.
    if patch.family.recurrent:
        _keep_rows_whole(inputs, arguments, base)
    why_own_mask = "the tokens of an image see each other" if image_masks else _why_own_mask(call, inputs)
    why_own_mask = why_own_mask or layers.mask_reader
    why_padded = why_own_mask or _why_padded(call, inputs)
    _heads.choose_strategy(call, inputs)
    plan = call.plan = ModelPlan(
        inputs.mask,
        inputs.batch.splits,
        inputs.device,
        is_unpadded=why_padded is None,
        needs_weights=bool(_setting(call, "output_attentions")),
    )
    if why_own_mask:
        _keep_mask(call, plan, inputs, arguments)
        arguments.update({"attention_mask": image_masks} if image_masks else {})
    else:
        _replace_mask(call, plan, inputs, arguments)
        call.rotates_fast = _layers.can_rotate_fast(patch.family, base, layers)
    if patch.settings.backend not in ("auto", "sdpa"):
        # Attention would refuse too, but only after the first layer had filled its cache.
        plan.why_dense(patch.settings.backend)
        choose_backend(
            patch.settings.backend, _layers.likely_request(patch.family, base, arguments.get("inputs_embeds"))
        )
    ERA.prepare_cache(base, cache_of(arguments), inputs.batch.past, inputs.batch.real.shape[1])
    path: Path = "per_layer" if why_padded else "whole_stack"
    _take_path(call, path, why_padded or "nothing in the call needs the padded layout")
    if plan.decode_step is not None:
        patch.report.backend = "sdpa", dict.fromkeys(("flash_attn", "varlen"), str(plan.why_dense("auto")))
    return arguments


def _take_path(call: Call, path: Path, reason: str) -> None:
    report = call.patch.report
    call.path = report.path = path
    report.reason, report.backend = reason, None  # A compiled layer notes no back end.


def _setting(call: Call, name: str) -> Any:
    value = call.arguments.get(name)
    return getattr(call.module.config, name, None) if value is None else value


def _why_own_mask(call: Call, inputs: Inputs) -> str | None:
    """Why the layers must get the padded batch, mask and angles that a stock model would give them."""
    if not call.is_stock:
        return "the model has its own layer loop"
    if isinstance(call.arguments.get("attention_mask"), dict):
        return "each kind of layer has a mask of its own"
    if inputs.mask.dense is not None and not inputs.mask.is_4d:
        return "the layers add their window to the 4-D mask"
    if call.patch.family.recurrent and not origin.takes_mask_for_each_kind(call.module):
        return "its recurrent layers read the model's own mask"
    return None


def _keep_rows_whole(inputs: Inputs, arguments: Arguments, base: nn.Module) -> None:
    if inputs.batch.splits.any():
        raise UnsupportedError(
            f"The batch holds packed documents, but the recurrent layers of {type(base).__name__} would carry their "
            "state from one to the next.\nGive each document a row of its own."
        )
    # Each row is one document. Given offsets, recurrent kernels would take the batch for a single row.
    arguments.update(dict.fromkeys(arguments.keys() & {"cu_seq_lens_q", "cu_seq_lens_k"}))


def _why_padded(call: Call, inputs: Inputs) -> str | None:
    """What else keeps a call off the whole-stack path."""
    base, arguments = call.module, call.arguments
    is_learning = base.training and torch.is_grad_enabled()
    if call.patch.family.recurrent:
        return "its recurrent layers need whole rows"
    if cache_of(arguments) is not None:
        return "a cache was passed"
    if _setting(call, "use_cache") and not (
        is_learning and (arguments.get("use_cache") is None or base.gradient_checkpointing)
    ):
        return "a cache is returned; pass use_cache=False if it is not needed"
    if _setting(call, "output_attentions"):
        return "output_attentions needs the full weights"
    if inputs.mask.dense is not None:
        return "the 4-D mask is not causal plus padding"
    for name in (name for name in call.patch.family.padded_arguments if arguments.get(name)):
        return f"{name} was passed"
    if inputs.has_images_in_padding:
        return "the mask hides image tokens"
    return _rotary.unknown_rotation(call.patch.family) or _layers.find_unknown(call.patch.family, base)


def _replace_mask(call: Call, plan: ModelPlan, inputs: Inputs, arguments: Arguments) -> None:
    """Give the layers the plan for a mask and, on the whole-stack path, only the real tokens."""
    base, family, embeds = call.module, call.patch.family, arguments.get("inputs_embeds")
    if embeds is None:
        embeds = _embed(call, inputs, arguments)  # Before unpadding, so that hooks such as NEFTune's see the batch.
    elif not plan.is_unpadded and not plan.real.all():
        embeds = _outputs.zero_padding(embeds, plan.real)  # NaN there would reach the weights' gradients.
    positions, lengths = _positions.for_layers(call, inputs, is_unpadded=plan.is_unpadded, marks_documents=False)
    if plan.is_unpadded:
        embeds, arguments["use_cache"] = _unpad(plan, embeds), False
        given = (name for name in family.per_token_inputs if arguments.get(name) is not None)
        arguments.update({name: _unpad(plan, arguments[name]) for name in given})
        if plan.real.any():
            positions = positions[..., plan.real][..., None, :]
            lengths = None if lengths is None else lengths[plan.real][None]
        else:
            positions, lengths = np.zeros((1, 1), dtype=np.int64), None
        if "cache_position" in arguments:
            arguments["cache_position"] = None
    elif plan.is_decode_step(call.patch.settings.backend) and caches.is_preallocated(cache := cache_of(arguments)):
        widths = caches.key_widths(cache, inputs.batch.past, 1, base.config.num_hidden_layers)
        plan.prepare_decode_step(max(widths), embeds.device)
    call.position_ids, plan.positions, plan.document_lengths = upload(positions, embeds.device), positions, lengths
    arguments.update(ERA.in_place_of_mask(plan), input_ids=None, inputs_embeds=embeds, position_ids=call.position_ids)
    if family.recurrent:  # They take the padding of their new tokens as a 0/1 mask.
        padding = None if plan.real.all() else upload(plan.real.astype(np.int64), embeds.device)
        arguments["attention_mask"] = ERA.mask_for_each_kind(base.config, arguments["attention_mask"], padding)


def _unpad(plan: ModelPlan, x: Tensor) -> Tensor:
    """[B, S, ...] to [1, T, ...]."""
    layout = plan.queries
    x = layout.unpad(x) if layout._is_padded else x.flatten(0, 1)
    if layout.num_tokens == 0:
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


def _keep_mask(call: Call, plan: ModelPlan, inputs: Inputs, arguments: Arguments) -> None:
    """Spell the input as any layer loop or hook understands it: a 0/1 mask, and ids that restart in each document."""
    plan.replaces_mask = False
    positions, plan.document_lengths = _positions.for_layers(call, inputs, is_unpadded=False, marks_documents=True)
    is_scaled = plan.document_lengths is not None and not plan.real.all()
    is_scaled |= call.patch.family.absolute_positions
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


def _end_base(call: Call, output: Any) -> Any:
    """Give every output its stock shape, but for the one that a stock head will project."""
    batch, plan = call.batch, call.plan
    if batch is None or plan is None or output is None:
        return output
    _outputs.note_documents_on_caches(output, batch)
    for_head = _heads.input_of_head(call, _outputs.first(output))
    # Contrastive search takes cosines with every column. Zeros would give NaN; a repeat changes no maximum.
    repeats = bool(call.arguments.get("output_hidden_states")) and _inputs.is_generating(call)
    if plan.is_unpadded or for_head is not None or not batch.real.all():
        output = _outputs.with_stock_shapes(output, call.patch.family, plan, for_head, repeats)
    if call.outer is None:
        _loss_rule.note_direct_call(call.patch, batch, _outputs.first(output))
    return output
