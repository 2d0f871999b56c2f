"""`eval_loss` where the Trainer's loss may be more than cross-entropy."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from safeops.evaluation.data._rows import IGNORE, Row, collate
from safeops.evaluation.run import _teacher
from safeops.evaluation.run._runner import Runner
from safeops.evaluation.run._teacher import Loss


class Step(NamedTuple):
    """One batch of the Trainer's own loop."""

    rows: list[Hashable]
    loss: float


def _key(ids: Any, labels: Any) -> Hashable:
    return np.asarray(ids, np.int64).tobytes(), np.asarray(labels[labels != IGNORE], np.int64).tobytes()


def _keys(inputs: Mapping[str, Any]) -> list[Hashable]:
    labels, ids, mask = (
        value.numpy(force=True) if isinstance(value := inputs.get(name), Tensor) and value.ndim == 2 else None
        for name in ("labels", "input_ids", "attention_mask")
    )
    if labels is None or ids is None:
        return [] if labels is None else [_key((), row) for row in labels]
    real = mask != 0 if mask is not None and mask.shape == ids.shape else np.ones(ids.shape, bool)
    return [_key(row[kept], targets) for row, kept, targets in zip(ids, real, labels, strict=False)]


def _pair(runner: Runner) -> list[Row]:
    """Two short rows that can share a batch and differ in their number of targets, if there are such."""
    rows = sorted(runner.data.scored, key=lambda row: row.length + len(row.tokens["labels"]))
    by_targets = {
        int((row.tokens["labels"] != IGNORE).sum()): row for row in rows[::-1] if row.layout() == rows[0].layout()
    }
    return [by_targets[count] for count in sorted(by_targets) if count][:2]


def watched(trainer: Any, loop: Callable[[], float], runner: Runner) -> tuple[float, list[Step]]:
    """The loss from the Trainer's own loop, and what it gave for each batch."""
    step, was_replaced = trainer.prediction_step, "prediction_step" in vars(trainer)
    steps: list[Step] = []
    wrapped: list[Any] = []

    def watch(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        rows, wrapped[:] = _keys(inputs), [model]  # First, since a loss may pop the labels.
        result = step(model, inputs, *args, **kwargs)
        steps.append(Step(rows, math.nan if result[0] is None else float(result[0].float().mean())))
        return result

    trainer.prediction_step = watch
    try:
        loss = loop()
        # On single rows, a mean over rows or an in-batch loss cannot be told from the mean over tokens.
        if trainer.args.eval_batch_size == 1 and steps and len(pair := _pair(runner)) == 2:
            try:
                watch(wrapped[0], collate(pair, runner.options.model, runner.options.pad), True)
            except Exception:  # The loss reads more than the model's inputs, or takes one row at a time.
                return loss, []
        return loss, steps
    finally:
        del trainer.prediction_step
        if was_replaced:
            trainer.prediction_step = step


def over_all_rows(runner: Runner, steps: list[Step]) -> tuple[float, list[Loss]] | None:
    """The model's loss for all rows as one batch, and each row's, if every step gave the model's loss for its rows."""
    model, scored = runner.options.model, runner.data.scored
    numbers = {_key(row.ids, row.tokens["labels"]): row.number for row in scored}
    rounds = list(zip(*runner.ranks.each(lambda: steps), strict=False))  # Each has one step of every rank.
    if not rounds or not all(
        step.rows and all(row in numbers for row in step.rows) for each in rounds for step in each
    ):
        return None

    def mean(losses: list[Loss]) -> float:
        # With smoothing, the Trainer takes its loss from the logits alone.
        return _teacher.mean(model, losses, with_balancing=not runner.label_smoothing)

    def fits(each: tuple[Step, ...], losses: Mapping[int, Loss]) -> bool:
        batches = [[losses[numbers[row]] for row in step.rows] for step in each]
        pairs = ((step, batch) for step, batch in zip(each, batches, strict=True) if any(loss.tokens for loss in batch))
        if all(_teacher.agree(model, step.loss, mean(batch)) for step, batch in pairs):
            return True
        # The Trainer may divide by the targets of all ranks.
        pooled = mean([loss for batch in batches for loss in batch])
        return _teacher.agree(model, sum(step.loss for step in each) / len(each), pooled)

    # Another loss mostly shows in the first batch, which spares a pass over the rest.
    first = sorted({numbers[row] for step in rounds[0] for row in step.rows})
    for rows, checked in ((first, rounds[:1]), (list(range(len(scored))), rounds)):
        losses = replace(runner, data=replace(runner.data, prompts=[], scored=[scored[row] for row in rows])).run()[1]
        by_row = dict(zip(rows, losses, strict=True))
        if not all(fits(each, by_row) for each in checked):
            return None
    return mean(losses), losses
