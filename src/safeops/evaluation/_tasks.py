"""The two jobs that the fronts run: generating and scoring tokenised rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation import _teacher
from safeops.evaluation._batches import Task
from safeops.evaluation._decode import decode
from safeops.evaluation._options import Options


class Generated(NamedTuple):
    tokens: list[int]
    hit_limit: bool


def check_prompt(options: Options, row: int, prompt: Array, longest: int | None, fix: str) -> None:
    if len(prompt) == 0:
        raise InputError(f"Row {row} has no prompt tokens to generate from.\nGive it some text, or remove it.")
    if longest is not None and len(prompt) > longest:
        raise InputError(f"Row {row} has {len(prompt)} tokens, but the model takes at most {longest}.\n{fix}")
    if options.limit(len(prompt)) < 1:
        raise InputError(
            f"Row {row} has {len(prompt)} tokens, which leaves no room for output within max_length or the "
            f"model's context.\nPass max_new_tokens in place of max_length. {fix}"
        )
    options.model.check_ids(row, prompt)


def check_scored(options: Options, row: int, ids: Array, labels: Array) -> None:
    model = options.model
    for length, most in ((len(ids), model.input_context), (len(labels), model.context)):
        if most and model.has_position_table and length > most:
            raise InputError(
                f"Row {row} needs {length} positions for its loss, but the model has {most}.\n"
                "Shorten it, or leave out loss and perplexity."
            )
    model.check_ids(row, ids)
    model.check_ids(row, np.where(labels == _teacher.IGNORE, 0, labels), is_target=True)


def generation(
    options: Options, prompts: Sequence[Array], rows: Sequence[int], tokenizer: Any, seed: int, budget: int | None
) -> Task[Generated]:
    def flagged(row: int, tokens: list[int]) -> Generated:
        is_forced = "forced_eos_token_id" in options.active
        at_limit = len(tokens) >= options.limit(len(prompts[row]))
        return Generated(tokens, at_limit and (is_forced or tokens[-1] not in options.eos))

    def compute(batch: list[int], more: bool) -> list[Generated | None]:
        row_seed = int(np.random.SeedSequence((seed, batch[0])).generate_state(1)[0])
        outputs = decode(options, [prompts[row] for row in batch], row_seed, tokenizer, more)
        return [None if own is None else flagged(row, own) for row, own in zip(batch, outputs, strict=True)]

    default = 8192 if options.model.device.type == "cpu" else 65536
    return Task(
        name="Generating",
        rows=rows,
        compute=compute,
        cost=lambda row: options.cost(len(prompts[row])),
        kind=lambda row: options.kind(len(prompts[row])),
        budget=1 if options.one_at_a_time else budget or default,
    )


def scoring(
    options: Options, inputs: Sequence[Array], labels: Sequence[Array], rows: Sequence[int], budget: int | None
) -> Task[tuple[float, int]]:
    model = options.model
    most = 1 if model.scales_by_length else _teacher.token_budget(model)
    return Task(
        name="Loss",
        rows=rows,
        compute=lambda batch, more: _teacher.losses(
            model, [inputs[n] for n in batch], [labels[n] for n in batch], options.pad
        ),
        cost=lambda row: max(len(inputs[row]), len(labels[row])),
        kind=lambda row: None,
        budget=min(budget or most, most),
    )
