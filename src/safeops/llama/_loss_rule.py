"""The loss rule: no token is predicted from padding or from another document."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import INTEGERS, Array, fetch, first, place, require_integers, upload
from safeops._core.torch_private import never_compiled
from safeops._hf import ERA
from safeops.errors import InputError, UnsupportedError
from safeops.llama import _projection
from safeops.llama._families import projection_of
from safeops.llama._record import Batch, Call, Patch, current
from safeops.loss.internal import summed_cross_entropy


class _DirectCall(NamedTuple):
    patch: weakref.ref[Patch]
    batch: Batch
    hidden: weakref.ref[Tensor] | None
    """The call's output, until a loss has been taken."""


_DIRECT_CALLS: ContextVar[tuple[_DirectCall, ...]] = ContextVar("safeops_direct_calls", default=())
"""The padding of base models that were called without a head. It alone outlasts a call, and holds no labels."""


def label_name(arguments: Mapping[str, Any]) -> str:
    return "labels" if arguments.get("shift_labels") is None else "shift_labels"


def ignore_index_of(arguments: Mapping[str, Any]) -> int:
    return int(arguments.get("ignore_index", -100))


def holds_ids(labels: object) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.dtype in INTEGERS


def _fit(name: str, shape: tuple[int, ...], positions: tuple[int, ...]) -> bool:
    """Whether labels of this shape have an entry for each position. `shift_labels` may be flat."""
    return shape == positions or (name != "labels" and math.prod(shape) == math.prod(positions))


def _refuse(name: str, labels: Array, bad: Array, problem: str) -> None:
    """`bad` has an entry for each row of logits."""
    if bad.any():
        *rows, column = first(bad)
        at = (*rows, column + (name == "labels"))
        raise InputError(f"{name} has {labels[at]} at {place(at)}, {problem}")


def _targets(
    name: str, labels: Array, shape: tuple[int, ...], batch: Batch | None, kept: Array | None, ignore: int
) -> Array:
    """For each row of logits, the id that it should predict, or `ignore`. `kept` are those rows' flat positions."""
    shift = int(name == "labels")
    if not _fit(name, labels.shape, shape):
        raise InputError(
            f"{name} has shape {labels.shape} but there are logits for {shape} positions.\n"
            "Pass one label for each; with logits_to_keep, cut the labels to the kept positions."
        )
    labels, targets = labels.reshape(shape), np.full(shape, ignore)
    targets[..., : shape[-1] - shift] = labels[..., shift:]
    if batch is not None and kept is not None:
        real = batch.real
        is_outside = ~(np.logical_or.accumulate(real, 1) & np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1])
        predicts_outside = ~real & np.pad(is_outside[:, 1:], ((0, 0), (0, 1)), constant_values=True)
        _refuse(
            name,
            labels,
            (targets != ignore) & predicts_outside.ravel()[kept],
            "which is inside the padding, as labels=input_ids gives.\n"
            f"Ignore the padding: labels = input_ids.masked_fill(attention_mask == 0, {ignore}).",
        )
        targets[~batch.predicts.ravel()[kept]] = ignore
    return targets


def _in_range(name: str, labels: Array, targets: Array, vocabulary: int, ignore: int) -> Array:
    _refuse(
        name,
        labels.reshape(targets.shape),
        (targets != ignore) & ((targets < 0) | (targets >= vocabulary)),
        f"but the vocabulary has {vocabulary} entries.\nMark positions to skip with {ignore}; if tokens were "
        "added to the tokenizer, call model.resize_token_embeddings(len(tokenizer)).",
    )
    return targets


def early_targets(call: Call, name: str, labels: Array, batch: Batch) -> Array | None:
    """A stock head's targets, before it has logits. None if its loss function, or its classes, are the user's own."""
    vocabulary, ignore = _projection.classes(projection_of(call.module)), ignore_index_of(call.arguments)
    if vocabulary is None or call.kept is None or not has_stock_loss(call.module):
        return None
    return _in_range(
        name, labels, _targets(name, labels, call.kept.shape, batch, call.kept, ignore), vocabulary, ignore
    )


def cross_entropy(logits: Tensor, targets: Array, arguments: Mapping[str, Any]) -> Tensor:
    return mean(
        summed_cross_entropy(logits.flatten(0, -2), targets.ravel(), ignore_index_of(arguments)), targets, arguments
    )


def mean(total: Tensor, targets: Array, arguments: Mapping[str, Any]) -> Tensor:
    """0, and not NaN, when nothing counts."""
    items = arguments.get("num_items_in_batch")
    if isinstance(items, Tensor):
        items = items.to(total.device)
        return total / torch.where(items == 0, 1, items)
    return total / ((int(np.count_nonzero(targets != ignore_index_of(arguments))) if items is None else items) or 1)


class RuledLoss:
    """What a patched causal head has for its `loss_function`. None stands for the stock one."""

    def __init__(self, patch: Patch, function: Callable[..., Tensor] | None) -> None:
        self.patch, self.function = patch, function

    @never_compiled
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> Tensor:
        optional = {"vocab_size": vocab_size, "num_items_in_batch": num_items_in_batch}
        kwargs |= {name: value for name, value in optional.items() if value is not None}
        name, ignore, shape = label_name(kwargs), ignore_index_of(kwargs), tuple(logits.shape[:-1])
        given = kwargs.get(name, labels)
        if self.function is not None and not (holds_ids(given) and _fit(name, given.shape, shape)):
            # Not a token for each position, so the rule has nothing to say: a score for each row, for example.
            return self.function(logits=logits, labels=labels, **kwargs)
        given = require_integers(name, given)
        values, sources = fetch({name: given})[name], _sources(self.patch, shape)
        if self.function is not None and name == "labels" and _differ_from_tokens(values, sources, ignore):
            return self.function(logits=logits, labels=labels, **kwargs)  # It may not shift them as the rule assumes.
        targets = _agreed_targets(name, values, shape, sources, ignore)
        if self.function is None:
            return cross_entropy(logits, _in_range(name, values, targets, logits.shape[-1], ignore), kwargs)
        _in_range(name, values, targets, logits.shape[-1], ignore)
        if name == "labels":
            labels = upload(np.concatenate((values[..., :1], targets[..., :-1]), -1), given.device)
        else:
            kwargs[name] = upload(targets, given.device).view_as(given)
        return self.function(logits=logits, labels=labels, **kwargs)


def _differ_from_tokens(labels: Array, sources: Sequence[tuple[Batch, Array]], ignore: int) -> bool:
    """Whether, in every batch that they may belong to, some real token has a label other than its own id."""
    return bool(sources) and all(
        batch.ids is not None
        and (batch.real.ravel()[kept] & (labels != ignore) & (labels != batch.ids.ravel()[kept])).any()
        for batch, kept in sources
    )


def note_direct_call(patch: Patch, batch: Batch, hidden: object) -> None:
    """The caller may go on to `loss_function` by itself. An earlier batch waits only while its output lives."""
    if isinstance(hidden, Tensor):
        waiting = [call for call in _DIRECT_CALLS.get() if call.hidden is not None and call.hidden() is not None]
        _DIRECT_CALLS.set((*waiting[-7:], _DirectCall(weakref.ref(patch), batch, weakref.ref(hidden))))


def forget_direct_calls(patch: Patch) -> None:
    if calls := _DIRECT_CALLS.get():
        _DIRECT_CALLS.set(tuple(call for call in calls if call.patch() is not patch))


def _sources(patch: Patch, shape: tuple[int, ...]) -> list[tuple[Batch, Array]]:
    """The batches from which logits of this shape may have come, and their flat positions in each."""
    if (head := current(patch, "causal_lm")) is None:
        calls = _DIRECT_CALLS.get()
        batches, keep = [call.batch for call in calls if call.patch() is patch], 0
        _DIRECT_CALLS.set(tuple(call._replace(hidden=None) if call.patch() is patch else call for call in calls))
    else:
        batches, keep, head.has_loss = head.batches, ERA.logits_to_keep(head.arguments), True
        if head.kept is not None and head.kept.shape == shape:
            return [(batches[-1], head.kept)]
    last = slice(-keep if isinstance(keep, int) else 0, None)
    flat = ((batch, np.arange(batch.real.size).reshape(batch.real.shape)) for batch in batches)
    return [(batch, kept) for batch, every in flat for kept in (every, every[:, last]) if kept.shape == shape]


def _agreed_targets(
    name: str, labels: Array, shape: tuple[int, ...], sources: Sequence[tuple[Batch | None, Array | None]], ignore: int
) -> Array:
    """The targets under every source that these labels fit."""
    found, refusals = [], []
    for source in sources or [(None, None)]:
        try:
            found.append(_targets(name, labels, shape, *source, ignore))
        except InputError as error:
            refusals.append(error)
    if not found:
        raise refusals[-1]
    if not all(np.array_equal(targets, found[0]) for targets in found):
        raise UnsupportedError(
            "The base model has run on several batches of one shape, so it is not known whose padding this "
            "loss should skip.\nTake each batch's loss before running the next, or join the batches into one."
        )
    return found[0]


def unruled_loss(head: Any) -> Callable[..., Tensor] | None:
    """A head's own loss function, or None for the stock one."""
    ruled = getattr(head, "loss_function", None)
    return ruled.function if isinstance(ruled, RuledLoss) else ruled


def has_stock_loss(head: Any) -> bool:
    return unruled_loss(head) is None
