"""Reading a Trainer's data set into rows, through its collator."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from safeops.errors import InputError
from safeops.evaluation._options import Options
from safeops.evaluation.data import _chat, _data, _rows, _texts
from safeops.evaluation.data._data import Data
from safeops.evaluation.data._sources import Source


@dataclass(frozen=True, kw_only=True)
class Reader:
    options: Options
    collate: Callable[[list[Any]], Mapping[str, Any]]
    """It may be what tokenises, or makes the labels."""
    tokenizer: Any
    reference_column: str | None
    drops_unknown: bool
    """The collator may add what only the Trainer's own loss reads."""
    reads_raw_text: bool
    """TRL keeps a row's text beside ids that it may have cut, and labels that may cover the prompt."""

    def read(self, dataset: Any, generates: bool, needs_references: bool) -> Data:
        """Every row. Each rank reads them all."""
        options, source = self.options, Source("The data set", dataset)
        rows, references, raw = [], [], {}
        for number, features in enumerate(source):
            if self.reference_column is not None:
                if self.reference_column not in features:
                    raise InputError(
                        f"Row {number} has no column {self.reference_column!r}, only {', '.join(features)}."
                    )
                references.append(features[self.reference_column])
            again = functools.partial(self._again, source, number)
            rows.append(_rows.read(number, self._inputs(features), again, options.model))
            if generates and self.reads_raw_text and (pair := self._from_text(number, features)):
                raw[number] = pair
        labelled = sum("labels" in row.tokens for row in rows)
        if not rows or labelled not in (0, len(rows)):
            raise InputError(
                f"The data has {len(rows)} rows, {labelled} with labels. Pass rows with labels on all or none."
            )
        is_teacher_forced = _data.forces_teacher(rows)
        longest = options.model.input_context if options.model.has_position_table else None
        data = Data(inputs=source, references=_texts.read_references(references, len(rows)) if references else [])
        for number, row in enumerate(rows):
            if labelled:
                data.scored.append(_data.check_scored(options, _data.scored_of(options, row, is_teacher_forced)))
                data.labels.append(row.tokens["labels"])
            if generates:
                prompt = raw[number][0] if number in raw else _data.prompt_of(options, row, is_teacher_forced)
                data.prompts.append(_data.check_prompt(options, prompt, longest, "Truncate it when tokenising."))
            if needs_references and labelled and not references:
                answer_text = (
                    raw[number][1] if number in raw else _texts.reference_of(self.tokenizer, row.tokens["labels"])
                )
                data.references.append(answer_text)
            if number in raw and labelled:  # A function of ids should find the answer alone in the labels.
                data.labels[-1] = self._encoder.answer(raw[number][1])
        return data

    def _inputs(self, features: Any) -> Mapping[str, Any]:
        batch, model = self.collate([features]), self.options.model
        if not self.drops_unknown:
            return batch
        return {name: value for name, value in batch.items() if name in model.parameters or name in _rows.PACKING}

    def _again(self, source: Source, number: int) -> Mapping[str, Any]:
        return self._inputs(source[number])

    @functools.cached_property
    def _encoder(self) -> _texts.Encoder:
        return _texts.Encoder(self.tokenizer, self.options, _chat.Chat(template_kwargs={}))

    def _from_text(self, number: int, features: Mapping[str, Any]) -> tuple[_rows.Row, str] | None:
        """The prompt and reference in one of TRL's formats: `messages`, or `prompt` and `completion`."""
        if "input_ids" not in features:  # Rows with images are tokenised by the collator.
            return None
        prompt, completion, messages = (features.get(name, []) for name in ("prompt", "completion", "messages"))
        encoder = self._encoder
        if isinstance(prompt, str) and isinstance(completion, str):
            return encoder.text(number, prompt), completion.removesuffix(encoder.tokenizer.eos_token or "")
        if _chat.is_chat(prompt) and _chat.is_chat(completion):
            messages = prompt + completion
        if not _chat.is_chat(messages):
            return None
        tools = json.loads(tools) if isinstance(tools := features.get("tools"), str) else tools
        kwargs = ({"tools": tools} if tools else {}) | (features.get("chat_template_kwargs") or {})
        encoder.chat = replace(encoder.chat, template_kwargs=kwargs)
        row, turn = encoder.conversation(number, lambda: messages)
        if turn is None:
            raise InputError(
                f"Row {number} does not end with an assistant turn to score against.\nAdd one, or remove the row."
            )
        return row, _chat.text_of(number, turn)
