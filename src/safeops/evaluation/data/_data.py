"""What a run works on: each row's prompt, the sequence for its loss, and its reference, all checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safeops._core.checks import Array
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import DECODER_INPUTS, IGNORE, PACKING, Row


@dataclass(frozen=True, kw_only=True)
class Data:
    inputs: Sequence[Any]
    """As the user gave them."""
    texts: list[Any] = field(default_factory=list)
    """Each one's text or messages, for a reader of the run folder. None for tensors and images."""
    prompts: list[Row] = field(default_factory=list)
    scored: list[Row] = field(default_factory=list)
    """Rows with labels."""
    references: list[Any] = field(default_factory=list)
    labels: list[Array] = field(default_factory=list)
    """For a Trainer's function of ids."""


def forces_teacher(rows: Sequence[Row]) -> bool:
    """Whether decoder_input_ids are the labels, shifted by a collator, and no prompt. Seq2SeqTrainer judges so too."""
    pairs = [(row.tokens["decoder_input_ids"], row.tokens.get("labels")) for row in rows if _has_decoder_ids(row)]
    return all(labels is not None and len(ids) == len(labels) for ids, labels in pairs)


def _has_decoder_ids(row: Row) -> bool:
    return "decoder_input_ids" in row.tokens


def prompt_of(options: Options, row: Row, is_teacher_forced: bool) -> Row:
    """What is generated from. For a decoder-only model that is the leading part which is labelled -100."""
    number, labels, end = row.number, row.tokens.get("labels"), row.length
    answer = np.flatnonzero(labels != IGNORE) if labels is not None and not options.model.is_seq2seq else np.zeros(0)
    if row.second_document is not None and row.second_document <= (answer[-1] if len(answer) else end):
        raise InputError(
            f"Row {number} packs several documents, as its position_ids or their like show, but one prompt gives one "
            "answer.\nEvaluate rows that are not packed (in TRL, eval_packing=False), or only the loss."
        )
    if len(answer):
        if answer[-1] - answer[0] >= len(answer):
            raise InputError(
                f"Row {number} has several labelled spans, but one prompt gives one answer.\n"
                "For evaluation, label the last turn alone, or give each turn a row."
            )
        if answer[0] == 0 or (answer[0] == 1 and "position_ids" in row.tokens):  # Packing never labels a first token.
            raise InputError(
                f"Row {number} has a label on its first token, so it has no prompt.\nLabel the prompt -100."
            )
        row = row.head(int(answer[0]))
    for name in ("attention_mask", "position_ids"):
        if len(row.shapes.get(name) or ()) > 2 and (row.length or name == "position_ids"):
            raise InputError(
                f"Row {number} has {name} of shape {row.shapes[name]}, which cannot be extended to new tokens.\n"
                "Pass one entry for each token, or evaluate only the loss."
            )
    if is_teacher_forced and _has_decoder_ids(row):
        _require_made_from_labels(options, row)
    is_default = np.array_equal(row.tokens.get("position_ids", ()), np.arange(row.length))
    row = replace(row, second_document=None).without("labels", *PACKING, *["position_ids"] * is_default)
    return row.without(*DECODER_INPUTS) if is_teacher_forced else _unpad_decoder_prompt(row)


def _require_made_from_labels(options: Options, row: Row) -> None:
    """Equal lengths alone would also fit a prompt, which must not be dropped."""
    ids, labels = row.tokens["decoder_input_ids"], row.tokens["labels"]
    # A single label leaves nothing of itself in its shifted form, which is then the start token.
    shifted = (labels[:-1], ids[1:]) if len(ids) != 1 else (options.decoder_prompt(row.without(*DECODER_INPUTS)), ids)
    if not any(((source == given) | (source == IGNORE)).all() for source, given in (shifted, (labels, ids))):
        raise InputError(
            f"Row {row.number} has decoder_input_ids that are as long as its labels but not made from them, so they "
            "may be a prompt.\nIf they are, begin the labels with that prompt too. Otherwise leave them out."
        )


def _unpad_decoder_prompt(row: Row) -> Row:
    if not _has_decoder_ids(row):
        return row
    ids, mask = (row.tokens.get(name) for name in DECODER_INPUTS)
    assert ids is not None
    if mask is not None and len(mask) != len(ids):
        raise InputError(
            f"Row {row.number} has {len(ids)} decoder_input_ids but {len(mask)} entries in decoder_attention_mask.\n"
            "Pass one entry for each token."
        )
    row, ids = row.without(*DECODER_INPUTS), ids if mask is None else ids[mask != 0]
    return row.with_tokens(decoder_input_ids=ids) if len(ids) else row


def scored_of(options: Options, row: Row, is_teacher_forced: bool) -> Row:
    """A row with labels, ready for its loss."""
    if is_teacher_forced or not _has_decoder_ids(row):
        return row
    labels = row.tokens["labels"]
    return with_answer(options, _unpad_decoder_prompt(row.without("labels")), labels[labels != IGNORE])


def with_answer(options: Options, prompt: Row, answer: Array) -> Row:
    """The prompt and its answer as one row, in which only the answer is labelled."""
    tokens = dict(prompt.tokens)
    if options.model.is_seq2seq:
        if _has_decoder_ids(prompt):
            start = options.decoder_prompt(prompt)
            # A prediction repeats its decoder's prompt, so a reference usually does.
            skipped = 0 if np.array_equal(answer[: len(start) - 1], start[1:]) else len(start) - 1
            tokens["decoder_input_ids"] = np.concatenate((start[: skipped + 1], answer[:-1]))
            answer = np.concatenate((np.full(skipped, IGNORE), answer))
        return replace(prompt, tokens=tokens | {"labels": answer})
    fixed = prompt.per_token - {"input_ids", "token_type_ids", "mm_token_type_ids"}
    if fixed or "input_ids" not in tokens:
        raise InputError(
            f"Row {prompt.number} has {', '.join(sorted(fixed or prompt.names))}, to which its reference cannot be "
            "added for the loss.\nPut the answer in the row, with labels that are -100 over the prompt."
        )
    for name in prompt.per_token:  # As generate() extends them.
        filler = tokens[name][-1] if name == "token_type_ids" else 0
        tokens[name] = np.append(tokens[name], answer if name == "input_ids" else np.full(len(answer), filler))
    tokens["labels"] = np.append(np.full(prompt.length, IGNORE), answer)
    return replace(prompt, tokens=tokens, per_token=prompt.per_token | {"labels"})


def check_prompt(options: Options, row: Row, longest: int | None, fix: str) -> Row:
    number, length = row.number, row.length
    if length == 0 and (not row.shapes or "input_ids" in row.tokens):
        raise InputError(f"Row {number} has no prompt tokens to generate from.\nGive it some text, or remove it.")
    if longest is not None and length > longest:
        raise InputError(f"Row {number} has {length} tokens, but the model takes at most {longest}.\n{fix}")
    if options.limit(row) < 1:
        raise InputError(
            f"Row {number} has {options.tokens_before(row)} tokens, which leaves no room for output within "
            f"max_length or the model's context.\nPass max_new_tokens in place of max_length. {fix}"
        )
    return _check_inputs(options, row)


def check_scored(options: Options, row: Row) -> Row:
    model, labels = options.model, row.tokens["labels"]
    positions = row.tokens.get("position_ids")
    length = row.length if positions is None else int(positions.max(initial=-1)) + 1
    for needed, most in ((length, model.input_context), (len(labels) * model.is_seq2seq, model.context)):
        if most and model.has_position_table and needed > most:
            raise InputError(
                f"Row {row.number} needs {needed} positions for its loss, but the model has {most}.\n"
                "Shorten it, or leave out loss and perplexity."
            )
    model.check_ids(row.number, np.where(labels == IGNORE, 0, labels), is_target=True)
    return _check_inputs(options, row)


def _check_inputs(options: Options, row: Row) -> Row:
    model = options.model
    if model.is_sharded and (media := sorted(row.shapes.keys() - {"attention_mask", *PACKING})):
        raise UnsupportedError(
            f"Row {row.number} has {', '.join(media)}, and the ranks of a sharded model stay in step only on tokens.\n"
            "Evaluate a gathered copy, such as a saved checkpoint."
        )
    if (row.tokens.get("position_ids", np.zeros(0)) < 0).any():
        raise InputError(f"Row {row.number} has negative position_ids.\nCount positions from 0.")
    if len(row.ids):
        model.check_ids(row.number, row.ids[~np.isin(row.ids, model.placeholders)] if row.shapes else row.ids)
    if _has_decoder_ids(row):
        model.check_ids(row.number, row.tokens["decoder_input_ids"], is_target=True)
    return row
