"""Where a row's output ends: at an end token or a stop string."""

from collections.abc import Sequence
from typing import Any

from safeops.errors import InputError


class Stops:
    def __init__(self, eos: Sequence[int], strings: Sequence[str], tokenizer: Any) -> None:
        if strings and tokenizer is None:
            raise InputError("stop_strings need a tokenizer. Pass it to the Trainer or to its data collator.")
        self.eos, self.strings, self.tokenizer = frozenset(eos), strings, tokenizer
        # A token has at least a byte, and decoding drops the space before its first token.
        self._reach = max((len(string.encode()) for string in strings), default=0) + 1

    def is_end(self, tokens: list[int], count: int) -> bool:
        """Whether the output ends after `count` tokens."""
        if tokens[count - 1] in self.eos:
            return True
        if not self.strings:
            return False
        text = self.tokenizer.decode(tokens[max(count - self._reach, 0) : count])
        # A few tokens alone may decode otherwise than in their place.
        return self._holds_one(text) and self._holds_one(self.tokenizer.decode(tokens[:count]))

    def _holds_one(self, text: str) -> bool:
        return any(string in text for string in self.strings)

    def cut(self, text: str, start: int = 0) -> str:
        """The text before its first stop string from `start` on."""
        return text[: min((at for string in self.strings if (at := text.find(string, start)) >= 0), default=None)]

    def cut_tokens(self, tokens: list[int], text: str) -> list[int]:
        """Tokens for `text`, which is what `cut` left of theirs."""

        def spelt(ids: list[int]) -> str:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True))

        while not text.startswith(spelt(tokens)):
            tokens = tokens[:-1]
        # One token may hold both the end of the text and the start of the stop string.
        rest = self.tokenizer(text[len(spelt(tokens)) :], add_special_tokens=False)["input_ids"]
        return tokens + rest if spelt(tokens + rest) == text else tokens
