"""One call of a patched model, from top to bottom.

A head's call runs `_heads.begin`, then its `forward`, and in that the base model's call: `_begin_base`, the layers
and `_end_base`. `_heads.end` then makes the loss.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safeops._core import checks
from safeops._core.calls import cache_of, parameter_names
from safeops._core.torch_private import children, compile_only_callees, never_compiled
from safeops._hf import ERA, caches, origin
from safeops.attention.internal import choose_backend, why_sdpa_needs_padding
from safeops.errors import InputError
from safeops.llama import (
    _arguments,
    _decoding,
    _heads,
    _images,
    _inputs,
    _layers,
    _loss_rule,
    _outputs,
    _rotary,
)
from safeops.llama._record import CURRENT, MARK, Arguments, Call, Inputs, Mark, ModelPlan, Path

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
    layers = _decoding.attach_layers(call)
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

    inputs = _decoding.read(call)
    call.batch = inputs.batch
    if "logits_to_keep" in arguments and call.is_stock:
        arguments["logits_to_keep"] = 0  # A base model that heeds it would drop tokens between its layers.
    if patch.family.recurrent:
        _arguments.keep_rows_whole(call, inputs, arguments)
    why_own_mask = "the tokens of an image see each other" if image_masks else _why_own_mask(call, inputs)
    why_own_mask = why_own_mask or layers.mask_reader
    why_padded = why_own_mask or _why_padded(call, inputs)
    _heads.choose_strategy(call, inputs)
    plan = call.plan = ModelPlan(
        inputs.mask,
        inputs.batch.splits,
        inputs.device,
        is_unpadded=why_padded is None,
        needs_weights=bool(call.setting("output_attentions")),
    )
    if why_own_mask:
        _arguments.keep_mask(call, plan, inputs, arguments)
        arguments.update({"attention_mask": image_masks} if image_masks else {})
    else:
        _arguments.replace_mask(call, plan, inputs, arguments)
        call.rotates_fast = layers.rotate_fast
    # Attention would refuse too, but only after the first layer had filled its cache.
    why_dense = plan.why_dense(patch.settings.backend)
    if patch.settings.backend not in ("auto", "sdpa"):
        choose_backend(patch.settings.backend, _layers.likely_request(patch, base, arguments.get("inputs_embeds")))
    ERA.prepare_cache(base, cache_of(arguments), inputs.batch.past, inputs.batch.real.shape[1])
    path: Path = "per_layer" if why_padded else "whole_stack"
    _take_path(call, path, why_padded or "nothing in the call needs the padded layout")
    patch.report.tokens = int(plan.real.sum()), plan.real.size if why_padded else plan.tokens_computed
    if plan.decode_step is not None:
        patch.report.backend = "sdpa", dict.fromkeys(("flash_attn", "varlen"), str(why_dense))
    return arguments


def _take_path(call: Call, path: Path, reason: str) -> None:
    report = call.patch.report
    call.path = report.path = path
    report.reason, report.backend = reason, None  # A compiled layer notes no back end.
    if path != "whole_stack":
        report.tokens, report.why_not_shared = (0, 0), f"the call is not unpadded: {reason}"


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


def _why_padded(call: Call, inputs: Inputs) -> str | None:
    """What else keeps a call off the whole-stack path."""
    base, arguments = call.module, call.arguments
    is_learning = base.training and torch.is_grad_enabled()
    if call.patch.family.recurrent:
        return "its recurrent layers need whole rows"
    if cache_of(arguments) is not None:
        return "a cache was passed"
    if call.setting("use_cache") and not (
        is_learning and (arguments.get("use_cache") is None or base.gradient_checkpointing)
    ):
        return "a cache is returned; pass use_cache=False if it is not needed"
    if call.setting("output_attentions"):
        return "output_attentions needs the full weights"
    if inputs.mask.dense is not None:
        return "the 4-D mask is not causal plus padding"
    for name in (name for name in call.patch.family.padded_arguments if arguments.get(name)):
        return f"{name} was passed"
    if inputs.has_images_in_padding:
        return "the mask hides image tokens"
    return (
        why_sdpa_needs_padding()
        or _heads.outer_recorder(call)
        or _rotary.unknown_rotation(call.patch.family)
        or _layers.find_unknown(call.patch.family, base)
    )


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
