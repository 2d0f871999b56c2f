"""ROUGE F1 as the rouge-score package has it, in any script."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from safeops.errors import InputError
from safeops.evaluation.metrics._words import words

_STEM = "_stem"
NAMES = tuple(kind + ending for ending in ("", _STEM) for kind in ("rouge1", "rouge2", "rougeL", "rougeLsum"))

MAX_LINE_WORDS = 50_000
"""For rougeLsum, which keeps a bit for each pair of words in two lines."""


def packages(name: str) -> list[str]:
    return ["rapidfuzz"] * (name.removesuffix(_STEM) == "rougeL") + ["nltk"] * name.endswith(_STEM)


class Rouge:
    def __init__(self, name: str) -> None:
        self._kind, self._stem = name.removesuffix(_STEM), None
        if name.endswith(_STEM):
            from nltk.stem.porter import PorterStemmer  # type: ignore[import-untyped]

            self._stem = functools.cache(PorterStemmer().stem)
        self.signature = f"f1|tok:unicode|stem:{'porter' if self._stem else 'no'}|reference:best"

    def f1(self, prediction: str, reference: str) -> float:
        texts = prediction, reference
        if self._kind == "rougeLsum":
            lines = [[self._tokens(line) for line in text.split("\n")] for text in texts]
            shared, total = _summary_overlap(*lines), sum(map(len, chain(*lines)))
        elif self._kind == "rougeL":
            from rapidfuzz.distance import LCSseq

            tokens = list(map(self._tokens, texts))
            shared, total = LCSseq.similarity(*tokens), sum(map(len, tokens))
        else:
            ours, theirs = (_ngrams(self._tokens(text), int(self._kind[-1])) for text in texts)
            shared, total = (ours & theirs).total(), ours.total() + theirs.total()
        return 2 * shared / max(total, 1)

    def _tokens(self, text: str) -> list[str]:
        return [self._stem(word) if self._stem and len(word) > 3 else word for word in words(text)]


def _ngrams(tokens: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[k:] for k in range(n)), strict=False))


def _summary_overlap(prediction: list[list[str]], reference: list[list[str]]) -> int:
    """Reference words in a longest common subsequence with some predicted line. A predicted word counts once."""
    if (longest := max(map(len, prediction + reference))) > MAX_LINE_WORDS:
        raise InputError(
            f"A line has {longest:,} words, and the limit for rougeLsum is {MAX_LINE_WORDS:,}.\n"
            "Put each sentence on its own line, or use rougeL."
        )
    matched: Counter[str] = Counter()
    for line in reference:
        places: dict[str, int] = defaultdict(int)
        for place, word in enumerate(line):
            places[word] |= 1 << place
        matched.update(
            line[place] for place in {n for predicted in prediction for n in _common(line, places, predicted)}
        )
    return (matched & Counter(chain(*prediction))).total()


def _common(reference: list[str], places: dict[str, int], prediction: list[str]) -> Iterator[int]:
    """The places in `reference` of a longest common subsequence. `places` has each word's as the bits of a number.

    The usual table is kept a column to a number (Hyyrö 2004): bit i of column j is set where reference word i
    adds nothing to the length for the first j predicted words.
    """
    every = (1 << len(reference)) - 1
    columns = [every]
    for word in prediction:
        hits = columns[-1] & places.get(word, 0)
        columns.append(((columns[-1] + hits) | (columns[-1] - hits)) & every)
    i, j = len(reference), len(prediction)
    while i and j:  # Ties are broken as rouge-score breaks them, since the union depends on it.
        if reference[i - 1] == prediction[j - 1]:
            i, j = i - 1, j - 1
            yield i
        elif columns[j] >> (i - 1) & 1:
            i -= 1
        else:
            j -= 1
