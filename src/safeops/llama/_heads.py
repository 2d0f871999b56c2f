"""What each kind of head is given, and what is done with its output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core.calls import parameter_names
from safeops._core.checks import Array, first, place, upload
from safeops._core.torch_private import child, reshape_new
from safeops._hf import ERA, origin
from safeops.errors import InputError, UnsupportedError
from safeops.llama import _decoding, _experts, _fused_loss, _labels, _layers, _loss_rule, _outputs
from safeops.llama._families import declared_head, projection_of
from safeops.llama._family import Head
from safeops.llama._record import Arguments, Batch, Call, Inputs, Mark
from safeops.padding import SequenceLayout

_SPANS = ("start_positions", "end_positions")


def is_stock(mark: Mark, head: nn.Module, forward: Callable[..., Any], owner: type | None) -> bool:
    if owner is None:  # The head's own hooks would run inside the call, and see what we hold back.
        if not origin.has_stock_forward(head) or origin.unknown_hook(head):
            return False
    elif not origin.is_upstream_method(forward):
        return False
    if mark.role != "causal_lm":
        return True
    return declared(mark, head, owner) is not None and projection_of(head) is not None


def declared(mark: Mark, head: nn.Module, owner: type | None) -> Head | None:
    return declared_head(owner or next(cls for cls in type(head).__mro__ if "forward" in vars(cls)), mark.patch.family)


def begin(call: Call) -> Arguments:
    """Hold back a stock head's labels, since we make its loss. Any other head gets labels under the loss rule."""
    arguments = call.arguments
    _decoding.join_loop(call)
    _loss_rule.forget_direct_calls(call.patch)
    if call.role == "causal_lm" and arguments.get("labels") is not None and not _loss_rule.has_stock_loss(call.module):
        call.is_stock &= _loss_rule.holds_ids(arguments["labels"])  # Others mean what the user's function says.
    if not call.is_stock:
        arguments.update(_labels.for_head(call) if call.role == "causal_lm" else {})
        return dict(arguments)
    required = {"causal_lm": ("labels",), "question_answering": _SPANS}.get(call.role, ())
    if required and all(arguments.get(name) is not None for name in required):
        call.held_back = {name: arguments[name] for name in required}
    return {**arguments, **dict.fromkeys(call.held_back)}


def choose_strategy(base_call: Call, inputs: Inputs) -> None:
    """Once the base model has checked the batch, and before any layer runs."""
    call, batch = base_call.outer, inputs.batch
    if call is None:
        _labels.refuse_unseen_head(base_call, batch)
    if call is None or call.role == "base":
        return
    call.batches, call.has_loss = [batch] if call.has_loss else [*call.batches, batch], False
    if call.role != "causal_lm":
        if "labels" in inputs.for_head:
            _check_classes(call, inputs.for_head["labels"])
        if call.is_stock and call.role != "token_classifier" and batch.splits.any():
            raise UnsupportedError(
                f"The batch holds packed documents, but {type(call.module).__name__} gives one result for each row.\n"
                "Give each document a row of its own."
            )
        return
    _labels.edit_in_place(base_call, batch)
    if not call.is_stock:
        return
    call.kept = _kept_positions(inputs.for_head.get("keep", ERA.logits_to_keep(call.arguments)), batch.real)
    name = _loss_rule.label_name(call.arguments)
    is_short = call.held_back and call.arguments[name].shape[-1:] < call.kept.shape[-1:]
    may_be_pruned = is_short and (not base_call.is_stock or _layers.find_unknown(call.patch.family, base_call.module))
    if call.held_back and not may_be_pruned:
        # Now, so that bad labels are refused before the layers run and fill a cache.
        call.targets = _loss_rule.early_targets(call, name, inputs.for_head[name], batch)
    is_whole = not call.patch.settings.fused_loss and batch.real.ravel()[call.kept].all()
    why_padded = "no token is padding" if is_whole else outer_recorder(base_call) or _why_padded(call, base_call.module)
    why_unfused = (why_padded or _fused_loss.why_not(call)) if call.patch.settings.fused_loss else "it is off"
    call.strategy = "padded" if why_padded else "real_tokens" if why_unfused else "fused"
    call.patch.report.why_unfused = why_unfused
    if call.strategy == "fused":
        _fused_loss.attach(call)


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


def _kept_positions(keep: Any, real: Array) -> Array:
    flat = np.arange(real.size).reshape(real.shape)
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
            f"logits_to_keep does not fit {real.shape[0]} rows of {real.shape[1]} tokens: {error}.\n"
            "Pass a count, or the columns to keep."
        ) from error
    return kept


def outer_recorder(base_call: Call) -> str | None:
    """A model around the base model that would collect outputs before they have their stock shapes back."""
    if not (base_call.setting("output_hidden_states") or base_call.setting("output_router_logits")):
        return None
    family, head = base_call.patch.family, base_call.outer.module if base_call.outer else None
    around = [type(module) for module in (head, head and child(head, "model")) if module is not None]
    for cls in [*around, *([family.cls(family.merger)] if family.merger else [])]:
        if not isinstance(base_call.module, cls) and origin.records_outputs(cls.forward):
            return f"{cls.__name__} collects the outputs of its layers"
    return None


def _why_padded(call: Call, base: nn.Module) -> str | None:
    """What would notice if the last hidden state reached the output projection without its padding."""
    if not isinstance(ERA.logits_to_keep(call.arguments), int):
        return "logits_to_keep names columns"
    between = [module for module in (child(call.module, "model"),) if module is not None and module is not base]
    unknown = origin.unknown_hook(None) or origin.unknown_hook(base)
    for module in (*between, *projection_of(call.module).modules()):
        unknown = unknown or origin.unknown_part(module)
    return unknown and f"the head or the base model has {unknown}"


def input_of_head(base_call: Call, hidden: Any) -> Tensor | None:
    """What takes the place of the base model's last hidden state, if anything."""
    call, batch, plan = base_call.outer, base_call.batch, base_call.plan
    if call is None or batch is None or plan is None or call.role == "base":
        return None
    if not (plan.is_unpadded or (isinstance(hidden, Tensor) and hidden.shape[:-1] == batch.real.shape)):
        call.strategy, call.kept, call.targets = "padded", None, None  # A hook or a subclass has pruned tokens.
        call.patch.report.why_unfused = "the number of tokens changed on the way to the head"
        return None
    if call.role == "classifier" and not batch.real.all():
        return _for_pooling(call, batch, hidden, plan.sources() if plan.is_unpadded else None)
    if call.strategy == "padded" or call.kept is None:
        return None
    real = batch.real.ravel()
    rows, tokens = call.kept[real[call.kept]], hidden.flatten(0, 1)
    if plan.is_unpadded:
        tokens = plan.take(tokens, rows)
    elif len(rows) < len(tokens):
        tokens = tokens.index_select(0, upload(rows, hidden.device))
    # The head will still keep its last columns, which changes nothing where there is one.
    for_head: Tensor = tokens[:, None] if ERA.logits_to_keep(call.arguments) else tokens[None]
    return for_head


def _for_pooling(call: Call, batch: Batch, hidden: Tensor, sources: Array | None) -> Tensor:
    """Repeat each real token over the padding after it, where a classifier may pool."""
    real = batch.real
    source = np.maximum.accumulate(np.where(real, np.arange(real.size).reshape(real.shape), -1), axis=1)
    if ERA.pools_at_token_count and call.is_stock:
        source = np.broadcast_to(source[:, -1:], source.shape)
    rows = source if sources is None else sources[source]
    return _outputs.zero_padding(hidden.flatten(0, 1)[upload(rows.clip(min=0), hidden.device)], source >= 0)


def end(call: Call, output: Any) -> Any:
    if call.role == "causal_lm":
        output = _end_causal(call, output) if call.is_stock else output
        is_learning = call.module.training and torch.is_grad_enabled() and call.outer is None
        if call.patch.settings.fused_loss and is_learning and call.fused_total is None:
            call.patch.report.warn_unfused()
        return output
    if call.is_stock and call.role == "question_answering":
        return _end_spans(call, output)
    return output


def _end_causal(call: Call, output: Any) -> Any:
    at = "logits" if isinstance(output, dict) else int(call.balancing_loss is not None)
    logits, targets, kept = output[at], call.targets, call.kept
    padded = logits
    if call.strategy != "padded" and kept is not None:
        real = call.batches[-1].real.ravel()[kept]
        targets = None if targets is None else targets[real]
        if call.fused_total is not None and targets is not None:
            call.patch.report.was_fused = True
            loss = _loss_rule.mean(logits + call.fused_total, targets, call.arguments)
            output = _outputs.with_item(output, at, _fused_loss.NoLogits())
            return _outputs.with_loss(output, _experts.with_balancing_loss(call, loss))
        if real.all():
            padded = reshape_new(logits, (*real.shape, -1)) if logits.shape[:2] != real.shape else logits
        else:
            padded = SequenceLayout._from_host(real, None, logits.device).pad(logits.flatten(0, 1))
        output = _outputs.with_item(output, at, padded)
    if not call.held_back:
        return output
    if targets is not None and _loss_rule.has_stock_loss(call.module):
        loss = _loss_rule.cross_entropy(logits, targets, call.arguments)
    else:
        loss_function = _loss_rule.RuledLoss(call.patch, _loss_rule.unruled_loss(call.module))
        loss = loss_function(padded, call.held_back["labels"], padded.shape[-1], **_extra(call))
    return _outputs.with_loss(output, _experts.with_balancing_loss(call, loss))


def _extra(call: Call) -> Arguments:
    """The keyword arguments that a stock head hands on to its loss."""
    forwards = (vars(cls)["forward"] for cls in type(call.module).__mro__[:-2] if "forward" in vars(cls))
    taken = {"return_dict", *call.held_back, *(name for forward in forwards for name in parameter_names(forward))}
    return {name: value for name, value in call.arguments.items() if name not in taken}


def _end_spans(call: Call, output: Any) -> Any:
    """Take the softmax over each row's real tokens, as for that row alone."""
    scores, spans = [output[0], output[1]], [x.reshape(-1).to(output[0].device) for x in call.held_back.values()]
    length = scores[0].shape[1]
    if call.batches and call.batches[-1].real.shape == scores[0].shape and not call.batches[-1].real.all():
        real = upload(call.batches[-1].real, scores[0].device)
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
        return _outputs.with_loss(output, loss_function(*scores, *spans, **_extra(call)))
    start, end = (
        F.cross_entropy(x, at.clamp(0, length), ignore_index=length) for x, at in zip(scores, spans, strict=True)
    )
    return _outputs.with_loss(output, (start + end) / 2)
