"""Checking and tokenising the rows of `evaluate`."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation import _tasks, _teacher
from safeops.evaluation._chat import Chat
from safeops.evaluation._options import Options

MAX_CHARACTERS = 1_000_000
"""In one input or reference."""

Input = str | list[dict[str, Any]]


def check_text(where: str, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"{where} is {type(text).__name__} {text!r:.40}. Pass text.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{where} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} holds half of a surrogate pair at character {error.start}. Remove it.") from error
    return str(text)


def _rows(name: str, values: Any) -> list[Any]:
    if hasattr(values, "columns"):
        raise InputError(f'{name} is a table. Pass one of its columns, as in table["text"].')
    if isinstance(values, str | bytes | Mapping | set) or not (
        isinstance(values, Iterable) or hasattr(values, "__getitem__")
    ):
        raise InputError(f"{name} is a {type(values).__name__}. Pass a list, an iterator or a column, one item a row.")
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


def read_inputs(inputs: Any) -> list[Input]:
    rows = _rows("inputs", inputs)
    if not rows:
        raise InputError("inputs is empty. Pass at least one row.")
    for number, row in enumerate(rows):
        is_chat = isinstance(row, list) and row and all(isinstance(m, Mapping) and "role" in m for m in row)
        check_text(f"Row {number} of inputs", "".join(str(m.get("content")) for m in row) if is_chat else row)
    return rows


def read_references(references: Any, count: int) -> list[str | list[str]]:
    rows = _rows("references", references)
    if len(rows) != count:
        raise InputError(
            f"There are {count} inputs but {len(rows)} references.\n"
            "Pass one string, or one list of strings, for each input."
        )
    for number, row in enumerate(rows):
        for text in row if isinstance(row, list | tuple) and row else [row]:
            check_text(f"Row {number} of references", text)
    return [row if isinstance(row, str) else list(row) for row in rows]


class Encoder:
    """Tokenises with a copy, because every call resets a fast tokenizer's padding and truncation."""

    def __init__(
        self, tokenizer: Any, options: Options, prefix: str, longest: int | None, truncation: bool, chat: Chat
    ) -> None:
        self.chat = chat
        if not (callable(tokenizer) and hasattr(tokenizer, "decode")):
            raise InputError(f"tokenizer is a {type(tokenizer).__name__}. Pass the model's transformers tokenizer.")
        model = options.model
        self.tokenizer, self.options = copy.deepcopy(tokenizer), options
        self.prefix, self.truncation, self.truncated = check_text("prefix", prefix), truncation, 0
        stated = model.input_context or getattr(model.config, "n_positions", None) or tokenizer.model_max_length
        self.longest = self.cut_to = longest or (stated if stated < 10**9 else None)
        if not model.is_seq2seq:
            self.tokenizer.truncation_side = "left"  # The end of a prompt is what gets continued.
            if longest is None and self.longest:
                self.cut_to = self.longest - min(options.active.get("max_new_tokens", 256), self.longest // 2)
                self.longest -= 1

    def prompt(self, row: int, value: Input) -> Array:
        if isinstance(value, str) and self.chat.wraps_text:
            value = [{"role": "user", "content": self.prefix + value}]
        elif self.prefix and not isinstance(value, str):
            raise InputError(f"Row {row} is a list of messages, which has no place for prefix. Put it in a message.")
        is_chat = not isinstance(value, str)
        text = self._chat_text(row, value) if not isinstance(value, str) else self.prefix + value
        ids = self.tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        if self.truncation and self.longest and len(ids) > self.longest:
            ids = self.tokenizer(text, add_special_tokens=not is_chat, truncation=True, max_length=self.cut_to)[
                "input_ids"
            ]
            self.truncated += 1
        prompt = np.array(ids, dtype=np.int32)
        _tasks.check_prompt(self.options, row, prompt, self.longest, "Shorten it, or ask for truncation.")
        return prompt

    def _chat_text(self, row: int, messages: list[dict[str, Any]]) -> str:
        turns, answer = self.chat.split(row, messages)
        if answer is not None:
            raise InputError(f"Row {row} ends with an assistant turn.\nRemove it, and pass it as the reference.")
        return str(self.chat.apply(row, self.tokenizer, turns, tokenize=False))

    def scored(self, row: int, prompt: Array, reference: str) -> tuple[Array, Array]:
        """The ids and labels for a reference's loss. Its end token counts."""
        if self.options.model.is_seq2seq:
            ids, labels = (
                prompt,
                np.array(self.tokenizer(text_target=reference, verbose=False)["input_ids"], dtype=np.int32),
            )
        else:
            answer = (
                self.tokenizer(reference, add_special_tokens=False, verbose=False)["input_ids"] + self.options.eos[:1]
            )
            ids = np.append(prompt, answer).astype(np.int32)
            labels = np.where(np.arange(len(ids)) < len(prompt), _teacher.IGNORE, ids)
        _tasks.check_scored(self.options, row, ids, labels)
        return ids, labels
