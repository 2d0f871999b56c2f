"""Normalisers, which predictions and references both go through."""

import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from safeops.errors import InputError

NAMES = ("lower", "squad", "whisper_basic", "whisper_english")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def squad(text: str) -> str:
    """Lower case, with no ASCII punctuation, no English articles and single spaces."""
    return " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


class Normalizer(NamedTuple):
    name: str
    """For signatures."""
    function: Callable[[str], str]


def resolve(normalize: Any, tokenizer: Any = None) -> Normalizer | None:
    if normalize is None:
        return None
    if callable(normalize):
        return Normalizer(f"callable:{getattr(normalize, '__qualname__', type(normalize).__name__)}", normalize)
    if normalize not in NAMES:
        raise InputError(f"normalize is {normalize!r:.40}. Pass a function from text to text, or {', '.join(NAMES)}.")
    if normalize in ("lower", "squad"):
        return Normalizer(normalize, str.lower if normalize == "lower" else squad)
    from transformers.models.whisper import english_normalizer

    whisper: Any = english_normalizer
    if normalize == "whisper_basic":
        return Normalizer(normalize, whisper.BasicTextNormalizer())
    # The table of British spellings comes with Whisper's tokenizer, and not with transformers.
    spellings = getattr(tokenizer, "english_spelling_normalizer", None) or {}
    return Normalizer(normalize + "+spellings" * bool(spellings), whisper.EnglishTextNormalizer(spellings))


def apply(name: str, function: Callable[[str], str], row: int, text: str) -> str:
    if not isinstance(result := function(text), str):
        raise InputError(f"{name} returned {result!r:.40} for row {row}. Return a string.")
    return result
