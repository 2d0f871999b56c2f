"""Reading the inputs and references of `evaluate` into rows."""

import functools
from collections.abc import Mapping
from typing import Any

from safeops.errors import InputError
from safeops.evaluation.data import _chat, _data, _rows, _texts
from safeops.evaluation.data._data import Data
from safeops.evaluation.data._sources import Source


def read(
    encoder: _texts.Encoder, inputs: Any, references: Any, needs_loss: bool, needs_text: bool, generates: bool
) -> tuple[Data, bool]:
    """The rows, and whether to generate. Where only the loss is needed, rows may have no prompt to generate from."""
    options, source = encoder.options, Source("inputs", inputs)
    if not source:
        raise InputError("inputs is empty. Pass at least one row.")
    given = None if references is None else _texts.read_references(references, len(source))
    may_lack_prompts = needs_loss and not needs_text and not options.model.is_seq2seq
    is_plain = may_lack_prompts and given is None and not (encoder.chat.wraps_text or encoder.chat.continues)
    rows, texts, answers, mappings = [], [], {}, []
    for number, value in enumerate(source):
        texts.append(_chat.as_text(value))
        if isinstance(value, Mapping):
            rows.append(_mapping(encoder, source, number, value))
            mappings.append(number)
            if given is None and "labels" in rows[-1].tokens:
                answers[number] = _texts.reference_of(encoder.tokenizer, rows[-1].tokens["labels"])
        elif _chat.is_chat(value):
            row, turn = encoder.conversation(number, functools.partial(source.__getitem__, number))
            rows.append(row)
            if turn is not None and given is not None:
                raise InputError(
                    f"Row {number} ends with an assistant turn, and has a reference too.\nRemove one of them, or pass "
                    "continue_final_message=True if that turn is the start of the answer."
                )
            if turn is not None:
                answers[number] = _texts.check_text(f"The answer in row {number}", _chat.text_of(number, turn))
        else:
            rows.append(encoder.document(number, value) if is_plain else encoder.text(number, value))
    if 0 < len(answers) < len(rows):
        raise InputError(
            f"Row {min(answers)} holds its answer, as a final assistant turn or as labels, and row "
            f"{min(set(range(len(rows))) - answers.keys())} does not.\nGive every row an answer, or none."
        )
    data = Data(inputs=source, texts=texts, references=given or list(answers.values()))
    is_teacher_forced, prompts = _data.forces_teacher(rows), list(rows)
    is_labelled = all("labels" in row.tokens for row in rows)
    if may_lack_prompts and is_labelled and any((row.tokens["labels"][:1] != _rows.IGNORE).any() for row in rows):
        generates = False
    for number in mappings:
        if generates or "labels" not in rows[number].tokens:
            prompts[number] = encoder.checked(_data.prompt_of(options, rows[number], is_teacher_forced))
    data.prompts.extend(prompts)
    for number, row in enumerate(rows if needs_loss and (is_labelled or data.references) else ()):
        if "labels" in row.tokens:
            row = _data.scored_of(options, row, is_teacher_forced)
        else:
            reference = data.references[number]
            answer = encoder.answer(reference if isinstance(reference, str) else reference[0])
            row = _data.with_answer(options, prompts[number], answer)
        data.scored.append(_data.check_scored(options, row))
    return data, generates


def _mapping(encoder: _texts.Encoder, source: Source, number: int, value: Mapping[str, Any]) -> _rows.Row:
    if encoder.prefix or encoder.chat.wraps_text or encoder.chat.continues:
        raise InputError(
            f"Row {number} is a mapping of model inputs, to which prefix and the chat options cannot be applied.\n"
            "Apply them when you tokenise."
        )
    model = encoder.options.model
    batch = functools.partial(_rows.as_batch, number, model=model)
    return _rows.read(number, batch(value), lambda: batch(source[number]), model)
