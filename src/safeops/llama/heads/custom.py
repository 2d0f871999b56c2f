"""The loss rule for a head that may compute its loss by itself, applied to the labels that it will read.

Such a head may pad or copy its labels before its base model runs, so they are corrected first, for the batch that
the head's arguments describe. That correction is then checked against the batch that the base model really gets.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from safeops._core import transforms
from safeops._core.checks import Array, fetch, first, upload
from safeops._hf import origin
from safeops.errors import UnsupportedError
from safeops.llama._state import Patch
from safeops.llama.call import check
from safeops.llama.call.values import Batch, Call, HeadCall, LentLabels
from safeops.llama.families.declared import PLACEHOLDERS
from safeops.llama.heads import rule


def label_tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: arguments.get(name) for name in ("labels", "shift_labels")}
    return {name: x for name, x in found.items() if rule.holds_ids(x) and x.ndim == 2}


def _corrected(patch: Patch, name: str, labels: Array, batch: Batch, ignore: int, is_known: bool) -> Array:
    """Labels that follow a convention of the head's stay as they are, unless it `is_known` to predict next tokens."""
    kept = rule.every_position(batch)
    if not is_known:
        if name == "labels" and not rule.are_tokens(labels, batch, kept, ignore):
            return labels
        rule.refuse(
            name,
            labels,
            _strays(name, labels, batch, ignore),
            "which is inside the padding. The patched model's logits are 0 there, and your own code may take a loss "
            f"from them.\nSet those labels to {ignore}: labels.masked_fill(attention_mask == 0, {ignore}). If your "
            "code skips them or leaves the loss to transformers, pass correct_labels=False to patch_flash_attn().",
        )
    return rule.as_labels(name, labels, rule.targets(name, labels, kept.shape, (batch, kept), ignore, patch.report))


def _strays(name: str, labels: Array, batch: Batch, ignore: int) -> Array:
    strays: Array = (rule.shifted(name, labels, batch.real.shape, ignore) != ignore) & rule.inside_padding(batch)
    return strays


def correct_early(patch: Patch, head: Any, arguments: Mapping[str, Any], is_known: bool) -> LentLabels | None:
    """New labels, if a head's arguments say what batch its base model will get. It costs one host sync."""
    labels, ignore = label_tensors(arguments), rule.ignore_index_of(arguments)
    if not (labels and (is_known or patch.settings.correct_labels)):
        return None
    if (batch := check.read_for_head(patch.family, arguments, labels)) is None:
        return None
    placeholders = [value for name in PLACEHOLDERS if isinstance(value := getattr(head.config, name, None), int)]
    has_placeholders = batch.ids is not None and bool(((batch.ids < 0) | np.isin(batch.ids, placeholders)).any())
    others = (x for name, x in arguments.items() if name not in ("inputs_embeds", "attention_mask"))
    if not has_placeholders and any(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 for x in others):
        return None  # The head may put images before the text, whose first token is then a target.
    new = {name: _corrected(patch, name, old, batch, ignore, is_known) for name, old in batch.labels.items()}
    without_first = None
    if "labels" in new and new["labels"] is not batch.labels["labels"]:
        if has_placeholders:  # A head that expands them may pad its longer rows on the left.
            new["labels"][:, 0] = ignore
        else:
            without_first = (new["labels"] != batch.labels["labels"])[np.arange(len(batch.real)), batch.real.argmax(1)]
    tensors = {name: upload(new[name], x.device).to(x.dtype) for name, x in labels.items()}
    return LentLabels(tensors=tensors, expected=batch, rows_without_first=without_first)


def lend_labels(call: Call) -> LentLabels | None:
    labels, is_known = label_tensors(call.arguments), origin.predicts_next_token(call.module)
    if not (labels and (is_known or call.patch.settings.correct_labels)):
        return None

    def early(arguments: Mapping[str, Any]) -> LentLabels:
        copies = ((name, arguments[name].clone()) for name in labels)
        return correct_early(call.patch, call.module, arguments, is_known) or LentLabels(tensors=dict(copies))

    if not transforms.is_vmapped(*call.arguments.values()):
        return early(call.arguments)
    corrected = transforms.map_samples(lambda sample: list(early(sample).tensors.values()), call.arguments)
    return LentLabels(tensors=dict(zip(labels, corrected, strict=True)))


def lent_arguments(call: Call, lent: LentLabels) -> dict[str, Tensor]:
    """Some of transformers' heads pick their loss's tokens where the mask is not 0, so they get no additive one."""
    mask = None if lent.expected is None else lent.expected.mask
    if mask is None or mask.is_binary or mask.segments is not None or not origin.predicts_next_token(call.module):
        return dict(lent.tensors)
    plain = upload(mask.keys.astype(np.int64), call.arguments["attention_mask"].device)
    return {**lent.tensors, "attention_mask": plain}


def check_labels(base_call: Call, batch: Batch) -> None:
    """Once the base model knows its batch, whatever a head made that from."""
    call = base_call.outer
    if call is None:
        _refuse_unseen_head(base_call.patch, batch)
    while call is not None:
        if call.lent is not None and not call.results.rules:  # For its first batch only.
            _check_lent(call, call.lent, batch)
        call = call.outer


def _check_lent(call: HeadCall, lent: LentLabels, batch: Batch) -> None:
    expected = lent.expected
    if expected is not None and lent.rows_without_first is not None and len(expected.real) == len(batch.real):
        for row in np.flatnonzero(lent.rows_without_first).tolist():
            if _may_follow_new_tokens(expected, batch, row):
                raise UnsupportedError(
                    f"The patch set the first label of row {row} to be skipped, since it follows padding. But "
                    f"{type(call.module).__name__}.forward has lengthened that row, and if it put tokens before the "
                    "text, that label counts.\nIf it did, pass correct_labels=False to patch_flash_attn(). If not, "
                    "set each row's first label to -100 yourself."
                )
    if expected is not None and np.array_equal(expected.predicts, batch.predicts):
        return
    fitting = {name: x for name, x in lent.tensors.items() if x.shape == batch.real.shape}
    if batch.predicts.all() or transforms.is_vmapped(*fitting.values()):
        return
    ignore, is_known = rule.ignore_index_of(call.arguments), origin.predicts_next_token(call.module)
    for name, labels in fetch(fitting).items():
        # Labels that fitted the head's own mask, and not this one, are those of rows that it has moved since.
        if is_known or expected is None or not _strays(name, labels, batch, ignore).any():
            new = _corrected(call.patch, name, labels, batch, ignore, is_known)
            fitting[name].copy_(upload(new, fitting[name].device))


def _may_follow_new_tokens(expected: Batch, batch: Batch, row: int) -> bool:
    length = int(expected.real[row].sum())
    if batch.real[row].sum() <= length:
        return False
    if expected.ids is None or batch.ids is None:
        return True
    return not np.array_equal(batch.ids[row, batch.real[row]][:length], expected.ids[row, expected.real[row]])


def _refuse_unseen_head(patch: Patch, batch: Batch) -> None:
    """A head whose class got another `forward` after patching may call its base model with none of our code between."""
    unseen = [cls for cls in patch.head_classes if not origin.runs_our_code(cls.forward)]
    if unseen and (at_risk := batch.real[:, 1:] & ~batch.predicts[:, :-1]).any():
        raise UnsupportedError(
            f"{unseen[0].__name__}.forward was replaced after patching. If this call comes from it, its loss would "
            f"predict a token of row {first(at_risk)[0]} from padding or from another document.\n"
            "Call patch_flash_attn(model) again."
        )
