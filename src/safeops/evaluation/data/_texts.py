"""Text: checking it, turning it into rows, and reading it back from labels."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation._options import Options
from safeops.evaluation.data import _chat, _data, _rows, _template
from safeops.evaluation.data._chat import Chat, Messages
from safeops.evaluation.data._rows import IGNORE, Row
from safeops.evaluation.data._sources import Source

MAX_CHARACTERS = 1_000_000
"""In one input or reference."""

UNKNOWN = "\N{CYRILLIC LETTER MULTIOCULAR O}"
"""Stands for an unknown token in a reference. Every metric counts it as one letter, and no model writes it."""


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


def read_references(references: Any, count: int) -> list[str | list[str]]:
    rows = list(Source("references", references))
    if len(rows) != count:
        raise InputError(
            f"There are {count} inputs but {len(rows)} references.\n"
            "Pass one string, or one list of strings, for each input."
        )
    for number, row in enumerate(rows):
        if _chat.is_chat(row):  # A completion in TRL's conversational form.
            rows[number] = row = _chat.completion_of(f"Row {number} of references", row)
        for text in row if isinstance(row, list | tuple) and row else [row]:
            check_text(f"Row {number} of references", text)
    return [row if isinstance(row, str) else list(row) for row in rows]


def tokenizer_in(holder: Any) -> Any:
    """A tokenizer itself, or that of a processor or a collator. None if there is none."""
    if holder is None or (hasattr(holder, "decode") and hasattr(holder, "convert_ids_to_tokens")):
        return holder
    return tokenizer_in(getattr(holder, "tokenizer", None) or getattr(holder, "processor", None))


def reference_of(tokenizer: Any, labels: Array) -> str:
    """The text of labels. Decoding would drop an unknown token with the special ones, and so flatter the model."""
    ids, unknown = labels[labels != IGNORE].tolist(), tokenizer.unk_token_id
    while ids and ids[-1] == tokenizer.pad_token_id:
        ids.pop()
    # Byte-level tokenizers spell everything, and give the name to their end-of-text token.
    if (
        unknown not in ids
        or unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        or "endoftext" in tokenizer.unk_token
    ):
        return str(tokenizer.decode(ids, skip_special_tokens=True))
    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {*tokenizer.all_special_ids, *(n for n, token in added.items() if getattr(token, "special", False))}
    text = tokenizer.decode([n for n in ids if n == unknown or n not in special])
    return str(text.replace(tokenizer.unk_token, UNKNOWN))


class Encoder:
    """Leaves the user's tokenizer as it is, though a call sets a fast one's padding, truncation and language."""

    def __init__(
        self,
        holder: Any,
        options: Options,
        chat: Chat,
        prefix: str = "",
        longest: int | None = None,
        truncation: bool = False,
    ) -> None:
        if tokenizer_in(holder) is None:
            raise InputError(
                f"tokenizer is a {type(holder).__name__}. Pass the model's transformers tokenizer or processor."
            )
        model = options.model
        backend: Any = getattr(holder, "backend_tokenizer", None)
        # A plain call sets nothing where nothing is set, and a copy takes as long as a short run.
        self._is_copy = backend is None or hasattr(holder, "src_lang")
        self._is_copy = self._is_copy or bool(truncation or backend.truncation or backend.padding)
        holder = copy.deepcopy(holder) if self._is_copy else holder
        self.tokenizer, self.options, self.chat = tokenizer_in(holder), options, chat
        self.processor = holder if getattr(holder, "chat_template", None) else self.tokenizer
        self.prefix, self.truncation, self.truncated = check_text("prefix", prefix), truncation, 0
        self._has_turns = False
        stated = model.input_context or getattr(model.config, "n_positions", None) or self.tokenizer.model_max_length
        self.longest = self.cut_to = self._longest_document = longest or (stated if stated < 10**9 else None)
        if not model.is_seq2seq:
            if truncation:
                self.tokenizer.truncation_side = "left"  # The end of a prompt is what gets continued.
            if longest is None and self.longest:
                self.cut_to = self.longest - min(options.active.get("max_new_tokens", 256), self.longest // 2)
                self.longest -= 1

    def text(self, number: int, text: str) -> Row:
        text = self.prefix + check_text(f"Row {number} of inputs", text)
        if not self.chat.wraps_text:
            if self.chat.continues:
                raise InputError(f"Row {number} is no chat, so continue_final_message has nothing to continue.")
            if self.chat.is_undecided and getattr(self.processor, "chat_template", None):
                self._require_templated(number, text)
            return self._tokenise(number, text, add_special_tokens=True)
        turn = _template.message("user", text, self.processor is not self.tokenizer)
        return self._messages(number, lambda: [turn])[0]

    @functools.cached_property
    def _signs(self) -> list[str]:
        return _template.signs(self.processor, self.tokenizer)

    def _require_templated(self, number: int, text: str) -> None:
        if not any(sign in text for sign in self._signs):
            raise InputError(
                f"Row {number} is plain text, but the tokenizer has a chat template.\n"
                "Pass chat=True (--chat) to make it a user's message, or chat=False (--no-chat) to use it as it is."
            )

    def document(self, number: int, text: str) -> Row:
        """Plain text as a row whose every token is predicted from those before it."""
        text, context = self.prefix + check_text(f"Row {number} of inputs", text), self._longest_document
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        if context and len(ids) > context:
            if not self.truncation:
                raise InputError(
                    f"Row {number} has {len(ids)} tokens, but the model takes at most {context}.\n"
                    "Split it, or ask for truncation."
                )
            ids, self.truncated = ids[:context], self.truncated + 1
        if len(ids) < 2:
            raise InputError(f"Row {number} has {len(ids)} tokens, so none to predict.\nLengthen it, or remove it.")
        row = Row.of_ids(number, ids)
        return replace(row.with_tokens(labels=row.ids), per_token=row.per_token | {"labels"})

    def conversation(self, number: int, read: Callable[[], Messages]) -> tuple[Row, Any]:
        """The prompt, and the final assistant turn that was kept out of it, if there is one."""
        if self.prefix:
            raise InputError(f"Row {number} is a list of messages, which has no place for prefix. Put it in a message.")
        return self._messages(number, read)

    def _messages(self, number: int, read: Callable[[], Messages]) -> tuple[Row, Any]:
        turns, answer = self.chat.split(number, read())
        if not self._has_turns:
            self._has_turns = True
            self.options.end_turns_at(_template.end_of_turn(self.processor, self.tokenizer, self.chat.template_kwargs))
        if not (media := _chat.media(turns)):
            check_text(f"Row {number} of inputs", "".join(str(turn.get("content")) for turn in turns))
            text = self.chat.apply(number, self.processor, turns, tokenize=False)
            return self._tokenise(number, text, add_special_tokens=False), answer
        if self.processor is self.tokenizer:
            raise InputError(
                f"Row {number} has a part of type {media[0]}, which a tokenizer would drop.\n"
                "Pass the model's processor, with a chat template, in its place."
            )
        process = functools.partial(
            self.chat.apply, number, self.processor, tokenize=True, return_dict=True, return_tensors="pt"
        )
        row = _rows.read(
            number, process(turns), lambda: process(self.chat.split(number, read())[0]), self.options.model
        )
        if not row.shapes:
            raise InputError(
                f"Row {number} has a part of type {media[0]} with no data.\nPut the {media[0]} in that part."
            )
        return self.checked(row), answer

    def _tokenise(self, number: int, text: str, **options: Any) -> Row:
        model = self.options.model
        if model.is_seq2seq and model.core.main_input_name != "input_ids":
            raise InputError(
                f"Row {number} is text, but {type(model.core).__name__} reads {model.core.main_input_name}.\n"
                "Pass what the model's processor returns for each example."
            )
        ids = self.tokenizer(text, verbose=False, **options)["input_ids"]
        if self.truncation and self.longest and len(ids) > self.longest:
            ids = self.tokenizer(text, truncation=True, max_length=self.cut_to, **options)["input_ids"]
            self.truncated += 1
        return _data.check_prompt(
            self.options, Row.of_ids(number, ids), self.longest, "Shorten it, or ask for truncation."
        )

    def checked(self, row: Row) -> Row:
        """A prompt that came as model inputs. Those are never cut, since the cut could fall inside an image."""
        return _data.check_prompt(self.options, row, self.longest, "Truncate it when tokenising.")

    @functools.cached_property
    def _for_targets(self) -> Any:
        return self.tokenizer if self._is_copy else copy.deepcopy(self.tokenizer)

    def answer(self, reference: str) -> Array:
        """The tokens of a reference, for its loss. Its end token counts."""
        options = self.options
        if not options.model.is_seq2seq:
            ids = self.tokenizer(reference, add_special_tokens=False, verbose=False)["input_ids"] + options.eos[:1]
        else:
            ids = self._for_targets(text_target=reference, verbose=False)["input_ids"]
            if options.model.config.model_type == "whisper" and ids[:1] == [options.start]:  # The model adds it again.
                ids = ids[1:]
        return np.array(ids, dtype=np.int32)
