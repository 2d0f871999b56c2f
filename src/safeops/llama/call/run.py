"""One call of a patched model, from top to bottom.

A head's call begins, and runs its `forward`. In that the base model's call begins, runs the layers and ends. Then the
head's call ends, with the loss.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from safeops._core import checks
from safeops._core.calls import cache_of, parameter_names
from safeops._core.torch_private import children, compile_only_callees, has_hooks, never_compiled
from safeops._hf import ERA, caches, origin
from safeops.attention.internal import choose_backend
from safeops.llama._state import MARK, Arguments, Mark
from safeops.llama.attach import survey as surveying
from safeops.llama.call import check, decoding, images, recurrent, restore, rewrite
from safeops.llama.call.decide import decide
from safeops.llama.call.values import CURRENT, BaseCall, Call, HeadCall, Route
from safeops.llama.families.declared import declared_head, projection_of
from safeops.llama.heads import custom, rule, stock

Forward = Callable[..., Any]


@compile_only_callees
def run(mark: Mark, module: nn.Module, forward: Forward, owner: type | None, args: Any, kwargs: Arguments) -> Any:
    """`owner` is the class whose `forward` this is, or None if it is a `__call__` that would pass ours by."""
    call, args, kwargs = _begin(mark, module, forward, owner, args, kwargs)
    if call is None:
        return forward(module, *args, **kwargs)
    token = CURRENT.set(call)
    try:
        return _end(call, forward(module, *args, **kwargs))
    finally:
        CURRENT.reset(token)


@never_compiled
def _begin(
    mark: Mark, module: nn.Module, forward: Forward, owner: type | None, args: Any, kwargs: Arguments
) -> tuple[Call | None, Any, Arguments]:
    """The call, or None if there is nothing more to do at this level, and the arguments for `forward`."""
    outer, is_stock = _call_around(mark, module), _is_stock(mark, module, forward, owner)
    # A subclass's call of its parent's forward is a call in its own right only where that is a stock head.
    if outer is not None and outer.module is module and (outer.is_stock or mark.role == "base" or not is_stock):
        return None, args, kwargs
    if (names := _names(mark, module, forward, owner, args, kwargs)) is None:
        return None, args, kwargs
    call = Call(
        patch=mark.patch,
        role=mark.role,
        module=module,
        arguments={**dict(zip(names, args, strict=True)), **kwargs},
        is_stock=is_stock,
        outer=outer if isinstance(outer, HeadCall) else None,
    )
    begun, arguments = _begin_base(call) if mark.role == "base" else _begin_head(call, owner)
    return begun, tuple(arguments.pop(name) for name in names), arguments


def _begin_head(call: Call, owner: type | None) -> tuple[HeadCall, Arguments]:
    """Hold back a stock head's labels, since we make its loss. A custom head gets labels under the loss rule."""
    rule.forget_direct_calls(call.patch)
    fields = {**vars(call), **decoding.take_loop(call)}
    if call.is_stock and stock.takes_labels(call):
        held_back = stock.held_back(call)
        head = declared_head(owner or origin.forward_owner(type(call.module)), call.patch.family)
        return HeadCall(**fields, head=head, held_back=held_back), {**call.arguments, **dict.fromkeys(held_back)}
    lent = custom.lend_labels(call) if call.role == "causal_lm" else None
    fields["is_stock"] = False
    return HeadCall(**fields, lent=lent), {**call.arguments, **(lent.tensors if lent else {})}


def _begin_base(call: Call) -> tuple[BaseCall, Arguments]:
    """Survey, check, decide and rewrite. Every refusal comes before a layer has run or filled a cache."""
    patch, base = call.patch, call.module
    image_masks = images.take_given_mask(call.arguments)
    if caches.is_paged(cache_of(call.arguments)):
        return _leave_to_stock(call, "continuous batching has no padding, and an attention of its own")

    survey = decoding.survey(call)
    if not patch.copies_verified:
        checks.verify_copies(checks.devices_of(base))
        patch.copies_verified = True
    if not check.has_tokens(call.arguments, survey):  # An interface of the subclass's. Attention still checks.
        return _unread(call, Route(path="per_layer", reason="the model has its own forward"))
    if check.is_vmapped(call.arguments):
        check.each_sample(call, survey)
        return _leave_to_stock(call, "under vmap each sample has a batch of its own")
    batch = decoding.next_batch(call, survey) or check.read(call, survey, has_image_masks=bool(image_masks))
    decoding.note_batch(call, batch)

    route = decide(survey, batch, patch.settings)
    if reason := rewrite.why_nothing_to_skip(call, survey, batch, route):
        route = decide(survey, replace(batch, needs_padding=reason), patch.settings)

    recurrent.require_separable(call, batch, route)
    custom.check_labels(call, batch)
    head_rule = stock.make_rule(call.outer, batch, route)
    plan, arguments, why_not_shared = rewrite.for_layers(call, survey, batch, route, image_masks)
    why_dense = plan.why_dense(patch.settings.backend)
    if patch.settings.backend not in ("auto", "sdpa"):
        choose_backend(patch.settings.backend, surveying.likely_request(patch, base, arguments.get("inputs_embeds")))
    ERA.prepare_cache(base, cache_of(call.arguments), batch.past, batch.real.shape[1])

    computed = plan.tokens_computed if plan.is_unpadded else batch.real.size
    _report(call, route, (int(batch.real.sum()), computed), why_not_shared)
    if plan.decode_step is not None:
        patch.report.backend = "sdpa", dict.fromkeys(("flash_attn", "varlen"), str(why_dense))
    begun = BaseCall(
        **vars(replace(call, is_stock=survey.has_stock_loop)),
        route=route,
        batch=batch,
        plan=plan,
        rule=head_rule,
        position_ids=arguments.get("position_ids"),
        rotates_fast=survey.rotates_fast and not route.keeps_mask,
    )
    restore.watch_layers(begun)
    return begun, arguments


@never_compiled
def _end(call: Call, output: Any) -> Any:
    if isinstance(call, HeadCall):
        return stock.end(call, output)
    if not isinstance(call, BaseCall) or call.batch is None or output is None:
        return output
    # Every output gets its stock shape back, but for the one that a stock head will project.
    output = restore.caches_of(call, output)
    for_head = stock.input_of_head(call, restore.last_hidden_state(call, output))
    output = restore.with_stock_shapes(call, output, for_head)
    if call.outer is None:
        rule.note_direct_call(call.patch, call.batch, restore.first(output))
    return output


def _leave_to_stock(call: Call, reason: str) -> tuple[BaseCall, Arguments]:
    surveying.detach_attention(call.patch.family, call.module)
    return _unread(call, Route(path="stock", reason=reason))


def _unread(call: Call, route: Route) -> tuple[BaseCall, Arguments]:
    _report(call, route, (0, 0), f"the call is not unpadded: {route.reason}")
    return BaseCall(**vars(replace(call, is_stock=False)), route=route), dict(call.arguments)


def _report(call: Call, route: Route, tokens: tuple[int, int], why_not_shared: str | None) -> None:
    report = call.patch.report
    report.path, report.reason, report.why_unfused = route.path, route.reason, route.why_unfused
    report.tokens, report.why_not_shared = tokens, why_not_shared
    report.backend, report.was_fused = None, False  # A compiled layer notes no back end.


def _call_around(mark: Mark, module: nn.Module) -> Call | None:
    outer = CURRENT.get()
    if outer is None or outer.patch is mark.patch:
        return outer
    if mark.role == "base" and outer.role != "base" and module in children(outer.module).values():
        vars(outer.module)[MARK].patch = mark.patch  # The head has been given another base model.
        return outer
    return None


def _is_stock(mark: Mark, module: nn.Module, forward: Forward, owner: type | None) -> bool:
    """Without an `owner`, the module's hooks run inside the call, and would see what we change."""
    if mark.role == "base":
        is_stock = origin.has_stock_forward(module) and ERA.has_stock_mask(module)
        return is_stock and (owner is not None or not has_hooks(module))
    if owner is None:
        is_stock = origin.has_stock_forward(module) and not origin.unknown_hook(module)
    else:
        is_stock = origin.is_upstream_method(forward)
    if not is_stock or mark.role != "causal_lm":
        return is_stock
    return (
        bool(declared_head(owner or origin.forward_owner(type(module)), mark.patch.family))
        and projection_of(module) is not None
    )


def _names(
    mark: Mark, module: nn.Module, forward: Forward, owner: type | None, args: Any, kwargs: Arguments
) -> tuple[str, ...] | None:
    """Of the positional arguments. None if Python will refuse the call, or a base model's have no names."""
    if not args:
        return ()
    if owner is None:
        parameters = inspect.signature(module.forward).parameters
        names = tuple(name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    else:
        names = parameter_names(forward)
    if len(args) <= len(names):
        return names[: len(args)] if kwargs.keys().isdisjoint(names[: len(args)]) else None
    return None if mark.role == "base" else (*names, *(f"*{number}" for number in range(len(args) - len(names))))
