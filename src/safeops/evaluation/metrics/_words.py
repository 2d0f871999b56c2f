"""Words in any script, for the metrics that count them."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

# Scripts that are written without spaces give a token for each character.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+")
# Tibetan has no spaces either, though a mark between its syllables is enough for `words`.
_STARTS_UNSPACED = regex.compile(rf"{_UNSPACED}|\p{{Tibetan}}")
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


def words(text: str) -> list[str]:
    """For ASCII text, rouge-score's tokens. For other scripts, which that drops, their words or characters."""
    found: list[str] = _WORD.findall(unicodedata.normalize("NFC", text).lower())
    return found


def bleu_tokenizer(references: Iterable[str]) -> str:
    """sacrebleu's name for the tokenizer that suits most of the references."""
    votes = Counter(map(_tokenizer_for, references))
    if votes["zh"] + votes["char"] <= votes["13a"]:
        return "13a"
    return "zh" if votes["zh"] > votes["char"] else "char"


def _tokenizer_for(text: str) -> str | None:
    """By words and not by letters, or a few product names would outweigh a Chinese sentence."""
    tokens = [token for token in words(text) if not token.isdigit()]
    if not tokens:
        return None
    unspaced = [token for token in tokens if _STARTS_UNSPACED.match(token)]
    if 2 * len(unspaced) <= len(tokens):
        return "13a"
    is_chinese = 2 * len(_HAN.findall(text)) > len(unspaced) and not _KANA.search(text)
    return "zh" if is_chinese else "char"
