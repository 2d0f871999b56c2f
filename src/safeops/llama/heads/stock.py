"""What each of transformers' heads is given, and what is done with its output."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core import transforms
from safeops._core.backends import is_compiling
from safeops._core.calls import parameter_names
from safeops._core.checks import Array, first, place, upload
from safeops._core.torch_private import lazy_copy, reshape_new
from safeops._hf import ERA
from safeops.errors import InputError, UnsupportedError
from safeops.llama._state import Arguments
from safeops.llama.call import check, restore
from safeops.llama.call.values import BaseCall, Batch, Call, HeadCall, HeadRule, Route, current_causal_head
from safeops.llama.families.declared import projection_of
from safeops.llama.heads import experts, fused, projection, rule
from safeops.padding import SequenceLayout
from safeops.padding.internal import RepeatedRows, pad_and_watch

_LABELS = {"causal_lm": ("labels",), "question_answering": ("start_positions", "end_positions")}
_MOST_DISTINCT = 2 / 3
"""The share of its rows up to which a projection runs on distinct tokens. Their logits are held beside the copies."""


def takes_labels(call: Call) -> bool:
    """Whether the patch can read this call's labels. Those for a user's loss function may mean anything."""
    labels = call.arguments.get("labels")
    if check.is_vmapped(call.arguments) or transforms.is_vmapped(labels):
        return False
    return call.role != "causal_lm" or labels is None or rule.holds_ids(labels) or not rule.users_loss(call.module)


def held_back(call: Call) -> Arguments:
    labels = {name: call.arguments.get(name) for name in _LABELS.get(call.role, ())}
    return labels if all(x is not None for x in labels.values()) else {}


def make_rule(call: HeadCall | None, batch: Batch, route: Route) -> HeadRule | None:
    """Once the base model has checked the batch, so that bad labels are refused before any layer runs."""
    if call is None:
        return None
    if call.role != "causal_lm":
        if "labels" in batch.labels:
            _check_classes(call, batch.labels["labels"])
        if call.is_stock and call.role != "token_classifier" and batch.splits.any():
            raise UnsupportedError(
                f"The batch holds packed documents, but {type(call.module).__name__} gives one result for each row.\n"
                "Give each document a row of its own."
            )
        return HeadRule(batch=batch)
    module, targets = projection_of(call.module), None
    if route.checks_labels_early and batch.kept is not None and not rule.users_loss(call.module):
        name, ignore = rule.label_name(call.arguments), rule.ignore_index_of(call.arguments)
        if (classes := projection.classes(module)) is not None:
            found = rule.targets(
                name, batch.labels[name], batch.kept.shape, (batch, batch.kept), ignore, call.patch.report
            )
            targets = rule.in_range(name, batch.labels[name], found, classes, ignore)
    if route.strategy == "fused":
        fused.attach(call.module)
    elif route.strategy == "padded" and module is not None and _projects_padding(batch, batch.kept):
        projection.add_hook(module, zero_logits)
    return HeadRule(batch=batch, strategy=route.strategy, kept=batch.kept, targets=targets)


def _projects_padding(batch: Batch, kept: Array | None) -> bool:
    return not (batch.real if kept is None else batch.real.ravel()[kept]).all()


def zero_logits(module: nn.Module, args: tuple[Any, ...], logits: Any) -> Tensor | None:
    """A hook on the output projection. At padding its input is one constant, however a head has cut or scaled it."""
    if not is_compiling():
        rules = call.results.rules if (call := current_causal_head()) else []
        if not any(each.strategy == "padded" and _projects_padding(each.batch, each.kept) for each in rules):
            return None
    if not (args and isinstance(logits, Tensor) and logits.shape[:-1] == args[0].shape[:-1]):
        return None
    is_padding = (args[0] == args[0][..., :1]).all(-1, keepdim=True) & (args[0][..., :1] != 0)
    return logits.masked_fill(is_padding.to(logits.device), 0)


def _check_classes(call: Call, labels: Array) -> None:
    classes = call.module.config.num_labels
    if (bad := (labels != -100) & ((labels < 0) | (labels >= classes))).any():
        at = first(np.atleast_1d(bad))
        value = np.atleast_1d(labels)[at]
        fix = "Mark labels to skip with -100" if value < 0 else f"Load the model with num_labels={labels.max() + 1}"
        raise InputError(
            f"labels has {value} at {place(at)}, but the model has {classes} classes, numbered from 0.\n"
            f"{fix}, or number the classes from 0 to {classes - 1}."
        )


def input_of_head(base_call: BaseCall, hidden: Any) -> Tensor | None:
    """Hand the head its rule, and return what takes the place of the base model's last hidden state, if anything."""
    call, head_rule, plan = base_call.outer, base_call.rule, base_call.plan
    if call is None or head_rule is None or plan is None:
        return None
    batch = head_rule.batch
    is_pruned = not (plan.is_unpadded or (isinstance(hidden, Tensor) and hidden.shape[:-1] == batch.real.shape))
    if is_pruned:
        head_rule = replace(head_rule, strategy="padded", kept=None, targets=None)
        call.patch.report.why_unfused = "the number of tokens changed on the way to the head"
    distinct = None
    if base_call.route.shares_logits and plan.tokens_computed < plan.tokens_given and head_rule.kept is not None:
        distinct, head_rule = _distinct_tokens(head_rule, plan.sources()[head_rule.kept])
    results = call.results
    results.rules, results.has_loss = [head_rule] if results.has_loss else [*results.rules, head_rule], False
    if call.role == "classifier" and not (is_pruned or batch.real.all()):
        return _for_pooling(call, batch, hidden, plan.sources() if plan.is_unpadded else None)
    if head_rule.strategy == "padded" or head_rule.kept is None:
        return None
    rows, tokens = head_rule.kept[batch.real.ravel()[head_rule.kept]], hidden.flatten(0, 1)
    if plan.is_unpadded:
        tokens = plan.take(tokens, rows if distinct is None else rows[distinct])
    elif len(rows) < len(tokens):
        tokens = tokens.index_select(0, upload(rows, hidden.device))
    # The head will still keep its last columns, which changes nothing where there is one.
    for_head: Tensor = tokens[:, None] if ERA.logits_to_keep(call.arguments) else tokens[None]
    return for_head


def _distinct_tokens(head_rule: HeadRule, sources: Array) -> tuple[Array | None, HeadRule]:
    """If that pays: which of the real kept positions stand for all the others, and the rule that says so."""
    real = sources >= 0
    _, distinct, rows = np.unique(sources[real], return_index=True, return_inverse=True)
    if not 0 < len(distinct) <= _MOST_DISTINCT * len(rows):
        return None, head_rule
    projected = np.full(sources.shape, -1)
    projected[real] = rows
    return distinct, replace(head_rule, strategy="real_tokens", projected=projected)


def _copied(logits: Tensor, rows: Array) -> Tensor:
    """The logits of distinct tokens, in the shape of `rows`."""
    logits = logits.flatten(0, 1)
    return reshape_new(RepeatedRows(rows.ravel(), len(logits)).gather(logits), (*rows.shape, -1))


def _for_pooling(call: Call, batch: Batch, hidden: Tensor, sources: Array | None) -> Tensor:
    """Repeat each real token over the padding after it, where a classifier may pool."""
    real = batch.real
    source = np.maximum.accumulate(np.where(real, np.arange(real.size).reshape(real.shape), -1), axis=1)
    if ERA.pools_at_token_count and call.is_stock:
        source = np.broadcast_to(source[:, -1:], source.shape)
    rows = source if sources is None else sources[source]
    return restore.fill_padding(hidden.flatten(0, 1)[upload(rows.clip(min=0), hidden.device)], source >= 0, 0)


def end(call: HeadCall, output: Any) -> Any:
    if call.role == "causal_lm":
        output = _end_causal(call, output) if call.is_stock else output
        report, is_learning = call.patch.report, call.module.training and torch.is_grad_enabled()
        is_unfused = call.patch.settings.fused_loss and call.outer is None and call.results.fused_total is None
        if is_learning and is_unfused and report.why_unfused:  # Someone who asked for it may now run out of memory.
            report.warn_once(report.why_unfused, f"fused_loss=True has no effect on this call: {report.why_unfused}.")
        return output
    return _end_spans(call, output) if call.is_stock and call.role == "question_answering" else output


def _end_causal(call: HeadCall, output: Any) -> Any:
    results, report = call.results, call.patch.report
    head_rule = results.rules[-1] if results.rules else None
    at = "logits" if isinstance(output, dict) else int(results.balancing_loss is not None)
    logits, targets = output[at], None if head_rule is None else head_rule.targets
    padded, for_loss = logits, None
    if head_rule is not None and head_rule.strategy != "padded" and head_rule.kept is not None:
        real = head_rule.batch.real.ravel()[head_rule.kept]
        targets = None if targets is None else targets[real]
        if results.fused_total is not None and targets is not None:
            report.was_fused = True
            loss = rule.mean(logits + results.fused_total, targets, call.arguments, report)
            output = restore.with_item(output, at, fused.NoLogits())
            return restore.with_loss(output, experts.with_balancing_loss(call, loss))
        if head_rule.projected is not None:
            if targets is None:  # Nothing needs the real tokens' logits apart from the padded ones.
                logits, real = _copied(logits, head_rule.projected), np.ones_like(real)
            else:
                logits = _copied(logits, head_rule.projected[real][None])
            output = restore.with_item(output, at, padded := logits)  # This frees the distinct ones.
        if real.all():
            padded = reshape_new(logits, (*real.shape, -1)) if logits.shape[:2] != real.shape else logits
        else:
            padded, for_loss = pad_and_watch(SequenceLayout._from_host(real, None, logits.device), logits.flatten(0, 1))
        output = restore.with_item(output, at, padded)
    if not call.held_back:
        return output
    if targets is not None:
        # The loss keeps its logits for the backward, and the caller may edit those that it gets.
        loss = rule.cross_entropy(lazy_copy(padded) if for_loss is None else for_loss, targets, call.arguments, report)
    else:
        loss_function = rule.RuledLoss(call.patch, rule.users_loss(call.module))
        loss = loss_function(padded, call.held_back["labels"], padded.shape[-1], **_extra(call))
    return restore.with_loss(output, experts.with_balancing_loss(call, loss))


def _extra(call: HeadCall) -> Arguments:
    """The keyword arguments that a stock head hands on to its loss."""
    forwards = (vars(cls)["forward"] for cls in type(call.module).__mro__[:-2] if "forward" in vars(cls))
    taken = {"return_dict", *call.held_back, *(name for forward in forwards for name in parameter_names(forward))}
    return {name: value for name, value in call.arguments.items() if name not in taken}


def _end_spans(call: HeadCall, output: Any) -> Any:
    """Take the softmax over each row's real tokens, as for that row alone."""
    scores, spans = [output[0], output[1]], [x.reshape(-1).to(output[0].device) for x in call.held_back.values()]
    length = scores[0].shape[1]
    tokens = call.results.rules[-1].batch.real if call.results.rules else None
    if tokens is not None and tokens.shape == scores[0].shape and not tokens.all():
        real = upload(tokens, scores[0].device)
        scores = [x.masked_fill(~real, torch.finfo(x.dtype).min) for x in scores]
        # Stock moves a position before the row to its first token, and ignores one after it.
        spans = [torch.maximum(x, real.int().argmax(1)).clamp(max=length) for x in spans]
        spans = [x.where(F.pad(real, (0, 1)).gather(1, x[:, None])[:, 0], length) for x in spans]
        if isinstance(output, dict):
            output["start_logits"], output["end_logits"] = scores
        else:
            output = (*scores, *output[2:])
    if not spans:
        return output
    if (loss_function := getattr(call.module, "loss_function", None)) is not None:
        return restore.with_loss(output, loss_function(*scores, *spans, **_extra(call)))
    start, end = (
        F.cross_entropy(x, at.clamp(0, length), ignore_index=length) for x, at in zip(scores, spans, strict=True)
    )
    return restore.with_loss(output, (start + end) / 2)
