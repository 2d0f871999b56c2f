"""The loss rule: no token is predicted from padding or from another document.

Every head, every loss function and the Trainer's count get it from `targets`.
"""

import importlib
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from safeops._core import transforms
from safeops._core.checks import INTEGERS, Array, fetch, first, place, require_integers, upload
from safeops._core.torch_private import lazy_copy, never_compiled
from safeops._hf import ERA
from safeops.errors import InputError, UnsupportedError
from safeops.llama._state import Patch, Report, mark_of
from safeops.llama.call.values import Batch, current_causal_head
from safeops.loss.internal import summed_cross_entropy

IGNORED = -100

_Source = tuple[Batch | None, Array | None]
"""A batch, and the flat positions in it that have logits."""


class _DirectCall(NamedTuple):
    patch: weakref.ref[Patch]
    batch: Batch
    hidden: weakref.ref[Tensor] | None
    """The call's output, until a loss has been taken."""


_DIRECT_CALLS: ContextVar[tuple[_DirectCall, ...]] = ContextVar("safeops_direct_calls", default=())
"""The padding of base models that were called without a head. It alone outlasts a call."""


def label_name(arguments: Mapping[str, Any]) -> str:
    return "labels" if arguments.get("shift_labels") is None else "shift_labels"


def ignore_index_of(arguments: Mapping[str, Any]) -> int:
    return int(arguments.get("ignore_index", IGNORED))


def holds_ids(labels: object) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.dtype in INTEGERS


def _fit(name: str, shape: tuple[int, ...], positions: tuple[int, ...]) -> bool:
    """Whether labels of this shape have an entry for each position. `shift_labels` may be flat."""
    return shape == positions or (name != "labels" and math.prod(shape) == math.prod(positions))


def refuse(name: str, labels: Array, bad: Array, problem: str) -> None:
    """`bad` has an entry for each row of logits."""
    if bad.any():
        *rows, column = first(bad)
        at = (*rows, column + (name == "labels"))
        raise InputError(f"{name} has {labels[at]} at {place(at)}, {problem}")


def _next(values: Array, **end: Any) -> Array:
    """Each position's neighbour to the right."""
    moved: Array = np.pad(values, ((0, 0), (0, 1)), **end)[:, 1:]
    return moved


def shifted(name: str, labels: Array, shape: tuple[int, ...], ignore: int) -> Array:
    """For each row of logits, the id that stock would have it predict."""
    if not _fit(name, labels.shape, shape):
        raise InputError(
            f"{name} has shape {labels.shape} but there are logits for {shape} positions.\n"
            "Pass one label for each; with logits_to_keep, cut the labels to the kept positions."
        )
    shift, found = int(name == "labels"), np.full(shape, ignore)
    found[..., : shape[-1] - shift] = labels.reshape(shape)[..., shift:]
    return found


def inside_padding(batch: Batch) -> Array:
    """[B, S] bool: the padded positions whose next column is padding too, before or after a row's tokens."""
    real = batch.real
    is_outside = ~(np.logical_or.accumulate(real, 1) & np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1])
    inside: Array = ~real & _next(is_outside, constant_values=True)
    return inside


def targets(
    name: str, labels: Array, shape: tuple[int, ...], source: _Source, ignore: int, report: Report | None
) -> Array:
    """For each row of logits, the id that it should predict, or `ignore`. `report` says what differs from stock."""
    found, (batch, kept) = shifted(name, labels, shape, ignore), source
    if batch is None or kept is None:
        return found
    dropped = (found != ignore) & ~batch.predicts.ravel()[kept]
    if not dropped.any():
        return found
    strays = dropped & inside_padding(batch).ravel()[kept]
    if batch.ids is None or not (found == _next(batch.ids, mode="edge").ravel()[kept])[strays].all():
        is_pad_id = False
    else:
        is_pad_id = len(np.unique(found[strays])) <= 1
    refuse(
        name,
        labels.reshape(shape),
        strays & (not is_pad_id),
        "which is inside the padding. Labels there are skipped only if they are one pad id, as in input_ids.\n"
        f"Check the mask, and ignore the padding: labels = input_ids.masked_fill(attention_mask == 0, {ignore}).",
    )
    is_real = batch.real.ravel()[kept]
    kinds = {"lie inside the padding": strays, "would be predicted from padding": dropped & ~is_real & ~strays}
    for kind, where in {**kinds, "would be predicted from another document": dropped & is_real}.items():
        if report is not None and (count := int(where.sum())):
            report.warn_once(
                kind,
                f"The patched model skips {count} of this batch's {np.count_nonzero(found != ignore)} labels, which "
                f"{kind}. Its loss is that of each sequence alone, and so differs from the unpatched model's.",
            )
    return np.where(dropped, ignore, found)


def in_range(name: str, labels: Array, found: Array, vocabulary: int, ignore: int) -> Array:
    refuse(
        name,
        labels.reshape(found.shape),
        (found != ignore) & ((found < 0) | (found >= vocabulary)),
        f"but the vocabulary has {vocabulary} entries.\nMark positions to skip with {ignore}; if tokens were "
        "added to the tokenizer, call model.resize_token_embeddings(len(tokenizer)).",
    )
    return found


def as_labels(name: str, labels: Array, found: Array) -> Array:
    """Targets, spelt as the labels that they came from."""
    return np.concatenate((labels[..., :1], found[..., :-1]), -1) if name == "labels" else found.reshape(labels.shape)


def are_tokens(labels: Array, batch: Batch, kept: Array, ignore: int) -> bool:
    """Whether no real token is known to have a label other than its id. A negative id stands for an image."""
    if batch.ids is None:
        return True
    ids = batch.ids.ravel()[kept]
    return not (batch.real.ravel()[kept] & (labels != ignore) & (labels != ids) & (ids >= 0)).any()


def cross_entropy(logits: Tensor, found: Array, arguments: Mapping[str, Any], report: Report) -> Tensor:
    total = summed_cross_entropy(logits.flatten(0, -2), found.ravel(), ignore_index_of(arguments))
    return mean(total, found, arguments, report)


def mean(total: Tensor, found: Array, arguments: Mapping[str, Any], report: Report) -> Tensor:
    items = arguments.get("num_items_in_batch")
    if isinstance(items, Tensor):
        items = items.to(total.device)
        return total / torch.where(items == 0, 1, items)
    count = int(np.count_nonzero(found != ignore_index_of(arguments))) if items is None else items
    if count == 0:
        report.warn_once("empty", "0 of this batch's labels count. The patched model's loss is 0, and not NaN.")
    return total / (count or 1)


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
        given, sources = require_integers(name, given), _sources(self.patch, shape)

        def checked(values: Array) -> Array | None:
            is_open = self.function is not None and name == "labels" and sources
            if is_open and not any(are_tokens(values, batch, kept, ignore) for batch, kept in sources):
                return None  # The function may not shift them as the rule assumes.
            found = _agreed_targets(name, values, shape, sources, ignore, self.patch.report)
            return in_range(name, values, found, logits.shape[-1], ignore)

        def corrected(sample: dict[str, Any]) -> list[Tensor]:
            found = checked(values := fetch(sample)[name])
            return [sample[name].clone() if found is None else upload(as_labels(name, values, found), given.device)]

        if self.function is None and not transforms.is_vmapped(given):
            found = checked(fetch({name: given})[name])
            assert found is not None
            return cross_entropy(lazy_copy(logits), found, kwargs, self.patch.report)
        function = self.function or importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
        loss: Tensor = function(
            **{"logits": logits, "labels": labels, **kwargs, name: transforms.map_samples(corrected, {name: given})[0]}
        )
        return loss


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
    head = current_causal_head()
    if head is None or getattr(mark_of(head.module), "patch", None) is not patch:
        calls = _DIRECT_CALLS.get()
        batches, keep = [call.batch for call in calls if call.patch() is patch], 0
        _DIRECT_CALLS.set(tuple(call._replace(hidden=None) if call.patch() is patch else call for call in calls))
    else:
        rules, keep, head.results.has_loss = head.results.rules, ERA.logits_to_keep(head.arguments), True
        if rules and rules[-1].kept is not None and rules[-1].kept.shape == shape:
            return [(rules[-1].batch, rules[-1].kept)]
        batches = [rule.batch for rule in rules]
    last = slice(-keep if isinstance(keep, int) else 0, None)
    flat = ((batch, every_position(batch)) for batch in batches)
    return [(batch, kept) for batch, every in flat for kept in (every, every[:, last]) if kept.shape == shape]


def every_position(batch: Batch) -> Array:
    return np.arange(batch.real.size).reshape(batch.real.shape)


def _agreed_targets(
    name: str, labels: Array, shape: tuple[int, ...], sources: Sequence[_Source], ignore: int, report: Report
) -> Array:
    """The targets under every source that these labels fit."""
    found, refusals = [], []
    for source in sources or [(None, None)]:
        try:
            found.append((source, targets(name, labels, shape, source, ignore, None)))
        except InputError as error:
            refusals.append(error)
    if not found:
        raise refusals[-1]
    if not all(np.array_equal(other, found[0][1]) for _, other in found):
        raise UnsupportedError(
            "The base model has run on several batches of one shape, so it is not known whose padding this "
            "loss should skip.\nTake each batch's loss before running the next, or join the batches into one."
        )
    return targets(name, labels, shape, found[0][0], ignore, report)


def users_loss(head: Any) -> Callable[..., Tensor] | None:
    """A head's loss function, or None for the stock one."""
    ruled = getattr(head, "loss_function", None)
    return ruled.function if isinstance(ruled, RuledLoss) else ruled
