"""Corpus scores. Each named metric is a sum of counts over rows, which is also what a bootstrap resamples."""

import inspect
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import regex
import sacrebleu
from sacrebleu.metrics.base import Metric as SacreMetric

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation._packages import require_package

LOSS_METRICS = ("loss", "perplexity")
_SACRE = {"bleu": sacrebleu.BLEU, "chrf": sacrebleu.CHRF, "ter": sacrebleu.TER}
NAMES = (*_SACRE, "wer", "cer", "rouge1", "rouge2", "rougeL", "exact_match", *LOSS_METRICS)
_PACKAGES = {"wer": "jiwer", "cer": "jiwer", "rougeL": "rapidfuzz"}

# Scripts that are written without spaces give a token for each character.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+")


@dataclass(frozen=True, kw_only=True)
class Corpus:
    predictions: Sequence[str]
    references: Sequence[str | list[str]]
    losses: Sequence[tuple[float, int]] = ()
    inputs: Sequence[Any] | None = None
    """Indexed by row, and only for a metric function that asks for them: it may be a lazy view."""

    def pairs(self) -> Iterable[tuple[str, list[str]]]:
        lists = ([own] if isinstance(own, str) else own for own in self.references)
        return zip(self.predictions, lists, strict=True)


@dataclass(frozen=True, kw_only=True)
class Scores:
    scores: dict[str, float]
    signatures: dict[str, str]
    """How each score was computed."""
    intervals: dict[str, tuple[float, float]]
    """95% intervals of the scores, if `bootstrap` was given."""


_Scorer = Callable[[Array], dict[str, float]]
"""The scores of some rows, given by number."""


def resolve(metrics: Any) -> dict[str, Any]:
    """Each metric under its name: a known name, a sacrebleu metric or a callable."""
    if isinstance(metrics, str):
        metrics = [name.strip() for name in metrics.split(",")]
    elif not isinstance(metrics, Iterable):
        metrics = [metrics]
    known = {name.lower(): name for name in NAMES}
    resolved: dict[str, Any] = {}
    for name, metric in metrics.items() if isinstance(metrics, Mapping) else ((None, own) for own in metrics):
        if isinstance(metric, str) and metric.lower() in known:
            metric = known[metric.lower()]
            name = name or metric
            if metric in _PACKAGES:  # Found out now, and not after hours of generation.
                require_package(_PACKAGES[metric], f"The metric {metric}")
        elif callable(metric) or isinstance(metric, SacreMetric):
            name = name or getattr(metric, "__name__", type(metric).__name__.lower())
        else:
            raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(NAMES)}.")
        if resolved.setdefault(name, metric) != metric:
            raise InputError(f"Two metrics are both called {name!r}. Pass a dict that gives each a name.")
    return resolved


def needs_loss(metrics: dict[str, Any]) -> bool:
    return any(metric in LOSS_METRICS for metric in metrics.values())


def score(metrics: dict[str, Any], corpus: Corpus, bootstrap: int = 0, seed: int = 0) -> Scores:
    """With `bootstrap` resamples, also 95% percentile intervals."""
    scores, count = Scores(scores={}, signatures={}, intervals={}), len(corpus.predictions or corpus.losses)
    for name, metric in metrics.items():
        scorer, signature = _scorer(name, metric, corpus)
        values = scorer(np.arange(count))
        if clash := values.keys() & scores.scores.keys():
            raise InputError(f"Two metrics both give a score called {min(clash)!r}. Rename one.")
        rng = np.random.default_rng(seed)
        samples = [scorer(rng.integers(count, size=count)) for _ in range(bootstrap)]
        for key, value in values.items():
            scores.scores[key], scores.signatures[key] = value, signature
            if samples:
                low, high = np.percentile([sample[key] for sample in samples], (2.5, 97.5))
                scores.intervals[key] = float(low), float(high)
    return scores


def _scorer(name: str, metric: Any, corpus: Corpus) -> tuple[_Scorer, str]:
    if callable(metric):
        columns = {"inputs": corpus.inputs, "indices": range(len(corpus.predictions))}
        asked = inspect.signature(metric).parameters
        extras = {key: column for key, column in columns.items() if key in asked and column is not None}

        def call(rows: Array) -> dict[str, float]:
            value = metric(
                [corpus.predictions[row] for row in rows],
                [corpus.references[row] for row in rows],
                **{key: [column[row] for row in rows.tolist()] for key, column in extras.items()},
            )
            try:
                return {
                    str(key): float(own)
                    for key, own in (value if isinstance(value, Mapping) else {name: value}).items()
                }
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"The metric {name} returned {value!r:.60}. Return a number, or a dict of them."
                ) from error

        return call, f"callable:{getattr(metric, '__qualname__', name)}"
    counts, finish, signature = _counts(metric, corpus)
    table = np.array(counts)
    return lambda rows: {name: float(finish(table[rows].sum(0).tolist()))}, signature


def _ratio(sums: list[float]) -> float:
    return sums[0] / max(sums[1], 1)


def _counts(metric: Any, corpus: Corpus) -> tuple[Sequence[Any], Callable[[list[float]], float], str]:
    """Each row's counts, the score of their sum, and the signature."""
    if isinstance(metric, SacreMetric) or metric in _SACRE:
        sacre = metric if isinstance(metric, SacreMetric) else _SACRE[metric]()
        # A row at a time: on a whole corpus, sacrebleu first keeps every reference's n-grams.
        counts = [sacre._extract_corpus_statistics([text], [[own] for own in refs])[0] for text, refs in corpus.pairs()]
        sizes = {len(refs) for _, refs in corpus.pairs()}
        sacre.num_refs = sizes.pop() if len(sizes) == 1 else -1
        return counts, lambda sums: sacre._compute_score_from_stats(sums).score, str(sacre.get_signature())
    if metric in LOSS_METRICS:
        finish = _ratio if metric == "loss" else lambda sums: math.exp(_ratio(sums)) if _ratio(sums) < 700 else math.inf
        return corpus.losses, finish, "token-weighted|reference:first"
    if metric in ("wer", "cer"):
        import jiwer

        process = jiwer.process_words if metric == "wer" else jiwer.process_characters

        def edits(reference: str, text: str) -> list[float]:
            out = process(reference, text)
            return [out.substitutions + out.deletions + out.insertions, out.hits + out.substitutions + out.deletions]

        counts = [min((edits(own, text) for own in refs), key=_ratio) for text, refs in corpus.pairs()]
        return counts, _ratio, f"jiwer:{version('jiwer')}|reference:closest"
    if metric == "exact_match":
        return (
            [(text.strip() in map(str.strip, refs), 1) for text, refs in corpus.pairs()],
            _ratio,
            "strip:yes|case:mixed",
        )
    counts = [(max(_rouge(metric, words(text), words(own)) for own in refs), 1) for text, refs in corpus.pairs()]
    return counts, _ratio, "f1|tok:unicode|stem:no|reference:best"


def words(text: str) -> list[str]:
    """For ASCII text, rouge-score's tokens. For other scripts, which that drops, their words or characters."""
    found: list[str] = _WORD.findall(unicodedata.normalize("NFC", text).lower())
    return found


def _rouge(kind: str, text: list[str], reference: list[str]) -> float:
    if kind == "rougeL":
        from rapidfuzz.distance import LCSseq

        shared, total = LCSseq.similarity(text, reference), len(text) + len(reference)
    else:
        n = int(kind[-1])
        ours, theirs = (Counter(zip(*(own[k:] for k in range(n)), strict=False)) for own in (text, reference))
        shared, total = (ours & theirs).total(), ours.total() + theirs.total()
    return 2 * shared / max(total, 1)
