"""transformers' `Trainer` divides a step's loss by its count of labels, which must be those that the rule leaves."""

from typing import Any

import torch.nn.functional as F

from safeops._hf import origin, trainer
from safeops.llama._state import MARK
from safeops.llama.heads import custom


def install() -> None:
    trainer.correct_label_count(_as_counted)


def _as_counted(run: Any, batch: Any) -> Any:
    model = run.model  # Its wrappers, from PEFT, FSDP or torch.compile, hand attributes on.
    mark = getattr(model, MARK, None)
    if mark is None or mark.role != "causal_lm" or not hasattr(batch, "update"):
        return batch
    head = next(module for module in model.modules() if MARK in vars(module))
    is_known = origin.predicts_next_token(head)
    lent = custom.correct_early(mark.patch, head, batch, is_known and getattr(run, "compute_loss_func", None) is None)
    counted = {**batch, **(lent.tensors if lent else {})}
    # A loss that the Trainer makes needs them in the batch itself. A custom head corrects its own, and checks that.
    if is_known or trainer.computes_loss(run):
        batch.update(counted)
    labels, adapter = custom.label_tensors(counted).get("labels"), getattr(model, "active_peft_config", None)
    if labels is None or not is_known:
        return counted
    # Column 0 is a target only after virtual tokens. Some releases count it, and others skip it.
    has_prompt = getattr(adapter, "is_prompt_learning", False) and not hasattr(adapter, "prefix_projection")
    return {**counted, "labels": F.pad(labels if has_prompt else labels[:, 1:], (1, 0), value=-100)}
