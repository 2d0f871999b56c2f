"""The loss rule for a loss that someone else computes, applied to the labels that they will read."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from safeops._core.checks import upload
from safeops._hf import origin
from safeops.errors import UnsupportedError
from safeops.llama import _inputs
from safeops.llama._loss_rule import holds_ids, ignore_index_of
from safeops.llama._record import MARK, Arguments, Batch, Call, mark_of


def _label_tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    found = {name: arguments.get(name) for name in ("labels", "shift_labels")}
    return {name: x for name, x in found.items() if holds_ids(x) and x.ndim == 2}


def _dropped(
    name: str, labels: Tensor, batch: Batch, ids: Tensor | None, ignore: int, first_too: bool = False
) -> Tensor:
    """The labels that the rule drops; none if they follow a convention of the head's own. It costs no host sync.

    The usual convention has `ignore` inside the padding and, if `ids` are given, each token as its own label.
    """
    shift = int(name == "labels")
    predicted = np.pad(batch.predicts, ((0, 0), (shift, 0)), constant_values=not first_too)[:, : labels.shape[1]]
    follows_token = np.pad(batch.real, ((0, 0), (shift, 0)))[:, : labels.shape[1]]
    is_token = batch.real if shift else np.pad(batch.real[:, 1:], ((0, 0), (0, 1)))
    is_unusual = upload(~(is_token | follows_token), labels.device)
    if ids is not None and shift:
        ids = ids.to(labels.device)
        is_unusual = is_unusual | (upload(is_token, labels.device) & (labels != ids) & (ids >= 0))
    return upload(~predicted, labels.device) & ~(is_unusual & (labels != ignore)).any()


def _ruled(head: Any, arguments: Mapping[str, Any], shifts_labels: bool) -> Arguments:
    """New labels, if a head's own arguments say what batch its base model will get. It costs one host sync."""
    labels, ignore = _label_tensors(arguments), ignore_index_of(arguments)
    axes = vars(head)[MARK].patch.family.position_axes
    read = _inputs.read_documents(arguments, list(labels.values()), axes) if labels else None
    if read is None:
        return {}
    batch, ids = read
    image = getattr(head.config, "image_token_id", getattr(head.config, "image_token_index", -1))
    has_placeholders = ids is not None and bool(((ids < 0) | (ids == image)).any())
    others = (x for name, x in arguments.items() if name not in ("inputs_embeds", "attention_mask"))
    if not has_placeholders and any(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 for x in others):
        return {}  # The head may put images before the text, whose first token is then a target.
    tokens = None if shifts_labels else arguments.get("input_ids")
    # A head that expands placeholders may pad its longer rows on the left.
    return {
        name: x.masked_fill(_dropped(name, x, batch, tokens, ignore, first_too=has_placeholders), ignore)
        for name, x in labels.items()
    }


def for_head(call: Call) -> Arguments:
    """Labels for a head that may compute its loss by itself: copies, which `edit_in_place` may still change."""
    head, labels = call.module, _label_tensors(call.arguments)
    leaves_loss_to = origin.leaves_loss_to(head) if labels else set()
    if not labels or ("loss_function" in leaves_loss_to and origin.has_stock_forward(head)):
        return {}
    call.owns_labels = True
    early = {} if "super" in leaves_loss_to else _ruled(head, call.arguments, origin.predicts_next_token(head))
    return early or {name: x.clone() for name, x in labels.items()}


def edit_in_place(base_call: Call, batch: Batch) -> None:
    """Apply the rule to those copies once the base model knows the batch, whatever the head made it from."""
    call: Call | None = base_call
    while call is not None and (call := call.outer) is not None:
        if call.owns_labels:
            ids = None if origin.predicts_next_token(call.module) else base_call.arguments.get("input_ids")
            ignore, call.owns_labels = ignore_index_of(call.arguments), False  # For its first batch only.
            for name, labels in _label_tensors(call.arguments).items():
                if labels.shape == batch.real.shape:
                    labels.masked_fill_(_dropped(name, labels, batch, ids, ignore), ignore)


def refuse_unseen_head(call: Call, batch: Batch) -> None:
    """A head whose class got another `forward` after patching calls its base model with none of our code between."""
    if not (batch.real[:, 1:] & ~batch.predicts[:, :-1]).any():
        return
    for frame, _ in traceback.walk_stack(None):
        names = frame.f_code.co_varnames
        head: Any = frame.f_locals.get(names[0]) if "labels" in names[1:] else None
        mark = mark_of(head)
        if mark is None or mark.patch is not call.patch or mark.role != "causal_lm":
            continue
        labels = _label_tensors(frame.f_locals).get("labels")
        is_forward = frame.f_code is getattr(inspect.unwrap(type(head).forward), "__code__", None)
        if not is_forward or labels is None or labels.shape != batch.real.shape:
            continue
        if (_dropped("labels", labels, batch, None, -100) & (labels != -100)).any():
            raise UnsupportedError(
                f"{type(head).__name__}.forward was replaced after patching and then called directly, so its loss "
                "would predict tokens from padding or from another document.\nCall patch_flash_attn(model) again."
            )


def for_trainer(trainer: Any, batch: Any) -> Any:
    """Put a batch's labels under the rule, and return the batch as it should be counted."""
    model = trainer.model  # Its wrappers, from PEFT, FSDP or torch.compile, hand attributes on.
    if not hasattr(batch, "update") or getattr(getattr(model, MARK, None), "role", None) != "causal_lm":
        return batch
    head = next(module for module in model.modules() if MARK in vars(module))
    shifts_labels = origin.predicts_next_token(head) and getattr(trainer, "compute_loss_func", None) is None
    # In the batch itself, so that label smoothing and compute_loss_func follow the rule too.
    batch.update(_ruled(head, batch, shifts_labels))
    labels, adapter = _label_tensors(batch).get("labels"), getattr(model, "active_peft_config", None)
    if labels is None or not origin.predicts_next_token(head):
        return batch
    # Column 0 is a target only after virtual tokens. Some releases count it, and others skip it.
    has_prompt = getattr(adapter, "is_prompt_learning", False) and not hasattr(adapter, "prefix_projection")
    return {**batch, "labels": F.pad(labels if has_prompt else labels[:, 1:], (1, 0), value=-100)}
