"""Corpus scores. Each named metric is a sum of counts over rows, which is also what a bootstrap resamples."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import sacrebleu
from sacrebleu.metrics.base import Metric as SacreMetric

from safeops._core.checks import Array
from safeops.errors import InputError
from safeops.evaluation._packages import require_package
from safeops.evaluation.metrics import _normalize, _rouge, _scores, _words
from safeops.evaluation.metrics._normalize import Normalizer
from safeops.evaluation.metrics._scores import Scores, ratio

DEFAULT_METRICS = ("bleu", "chrf")
LOSS_METRICS = ("loss", "perplexity")
_SACRE = ("bleu", "chrf", "ter")
NAMES = (*_SACRE, "wer", "cer", *_rouge.NAMES, "exact_match", "f1", *LOSS_METRICS)
_PACKAGES = {"wer": ["jiwer"], "cer": ["jiwer"], **{name: _rouge.packages(name) for name in _rouge.NAMES}}


@dataclass(frozen=True, kw_only=True)
class Corpus:
    predictions: Sequence[str]
    references: Sequence[str | list[str]]
    losses: Sequence[tuple[float, int]] = ()
    inputs: Sequence[Any] | None = None
    """Indexed by row, and only for a metric function that asks for them: it may be a lazy view."""
    texts: Sequence[Any] = ()
    """Each row's input, where that is text or messages."""

    def __len__(self) -> int:
        return len(self.predictions or self.losses)

    def normalized(self, normalizer: Normalizer) -> "Corpus":
        def apply(row: int, text: Any) -> Any:
            if not isinstance(text, str):
                return [apply(row, reference) for reference in text]
            return _normalize.apply("normalize", normalizer.function, row, text)

        predictions, references = (
            [apply(*row) for row in enumerate(side)] for side in (self.predictions, self.references)
        )
        return replace(self, predictions=predictions, references=references)

    def pairs(self) -> Iterable[tuple[str, list[str]]]:
        lists = ([given] if isinstance(given, str) else given for given in self.references)
        return zip(self.predictions, lists, strict=True)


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
    for name, metric in metrics.items() if isinstance(metrics, Mapping) else ((None, item) for item in metrics):
        if isinstance(metric, str) and metric.lower() in known:
            metric = known[metric.lower()]
            name = name or metric
            for package in _PACKAGES.get(metric, ()):  # Found out now, and not after hours of generation.
                require_package(package, f"The metric {metric}")
        elif callable(metric) or isinstance(metric, SacreMetric):
            name = name or getattr(metric, "__name__", type(metric).__name__.lower())
            if callable(metric):
                _keywords(name, metric)
        else:
            raise InputError(f"There is no metric {metric!r}. Choose from {', '.join(NAMES)}.")
        if resolved.setdefault(name, metric) != metric:
            raise InputError(f"Two metrics are both called {name!r}. Pass a dict that gives each a name.")
    return resolved


def needs_loss(metrics: dict[str, Any]) -> bool:
    return any(metric in LOSS_METRICS for metric in metrics.values())


def needs_text(metrics: dict[str, Any]) -> bool:
    return any(metric not in LOSS_METRICS for metric in metrics.values())


def resamples(count: int, number: int, seed: int) -> Iterable[Array]:
    rng = np.random.default_rng(seed)
    return (rng.integers(count, size=count) for _ in range(number))


def interval(samples: Sequence[float] | Array) -> tuple[float, float]:
    low, high = np.percentile(samples, (2.5, 97.5))
    return float(low), float(high)


def score(
    metrics: dict[str, Any], corpus: Corpus, bootstrap: int = 0, seed: int = 0, normalizer: Normalizer | None = None
) -> Scores:
    """With `bootstrap` resamples, also 95% percentile intervals."""
    count = len(corpus)
    references = [[text] if isinstance(text, str) else text for text in corpus.references]
    sides = {"inputs": corpus.texts, "references": references}
    statistics: dict[str, Any] = {
        name: list(map(_scores.digest, side or [None] * count)) for name, side in sides.items()
    }
    scores = Scores(scores={}, signatures={}, intervals={}, statistics=statistics | {"metrics": {}})
    corpus = corpus.normalized(normalizer) if normalizer else corpus
    for name, metric in metrics.items():
        suffix = f"|normalize:{normalizer.name}" if normalizer and metric not in LOSS_METRICS else ""
        if callable(metric):
            scorer = _function_scorer(name, metric, corpus)
            signature = f"callable:{getattr(metric, '__qualname__', name)}{suffix}"
        else:
            counts, formula, signature = _counts(metric, corpus)
            signature += suffix
            scorer = _add_counts(scores, name, np.array(counts), formula, signature)
        values = scorer(np.arange(count))
        if clash := values.keys() & scores.scores.keys():
            raise InputError(f"Two metrics both give a score called {min(clash)!r}. Rename one.")
        samples = [scorer(rows) for rows in resamples(count, bootstrap, seed)]
        for key, value in values.items():
            scores.scores[key], scores.signatures[key] = value, signature
            if samples:  # A score for a group of rows is absent from a resample that has none of them.
                scores.intervals[key] = interval([sample[key] for sample in samples if key in sample] or [math.nan])
    return scores


def _add_counts(scores: Scores, name: str, table: Array, formula: Any, signature: str) -> _Scorer:
    """Keep each row's counts and score, and return the scorer."""
    of_row, counts = copy.copy(formula), table.tolist()
    if isinstance(of_row, sacrebleu.BLEU):  # As in sentence_bleu, or a row with no 4-gram would score 0.
        of_row.effective_order = True
    scores.row_scores[name] = list(map(float, map(_scores.formula_of(of_row), counts)))
    if stored := _scores.stored_formula(formula):
        scores.statistics["metrics"][name] = {"formula": stored, "signature": signature, "counts": counts}
    finish = _scores.formula_of(formula)
    return lambda rows: {name: float(finish(table[rows].sum(0).tolist()))}


def _keywords(name: str, function: Any) -> dict[str, bool]:
    """Which of `inputs` and `indices` a metric function asks for, and whether it can do without each."""
    try:
        outermost, parameters = (
            inspect.signature(function, follow_wrapped=False),
            inspect.signature(function).parameters,
        )
    except ValueError:  # A builtin.
        return {}
    asked = {
        key: parameter.default is None
        for place, (key, parameter) in enumerate(parameters.items())
        if key in ("inputs", "indices")
        and (place >= 2 or parameter.kind is parameter.KEYWORD_ONLY)
        and (
            parameter.default is None or parameter.default is parameter.empty
        )  # Any other, as partial() leaves, is the user's value.
    }
    try:
        outermost.bind("predictions", "references", **asked)
    except TypeError as error:
        raise InputError(
            f"The metric {name} cannot be called with predictions and references: {error}.\n"
            "Take those two first. A function may also ask for inputs and indices by keyword."
        ) from error
    return asked


def _function_scorer(name: str, function: Any, corpus: Corpus) -> _Scorer:
    extras: dict[str, Any] = {"inputs": corpus.inputs, "indices": range(len(corpus.predictions))}
    keywords = _keywords(name, function)
    if corpus.inputs is None and not keywords.pop("inputs", True):
        raise InputError(f"The metric {name} asks for inputs, and there are none. Pass inputs.")

    def call(rows: Array) -> dict[str, float]:
        def pick(column: Sequence[Any]) -> list[Any]:
            return [column[row] for row in rows.tolist()]

        value = function(
            pick(corpus.predictions), pick(corpus.references), **{key: pick(extras[key]) for key in keywords}
        )
        try:
            named = value if isinstance(value, Mapping) else {name: value}
            return {str(key): float(number) for key, number in named.items()}
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The metric {name} returned {value!r:.60}. Return a number, or a dict of them."
            ) from error

    return call


def _squad_f1(prediction: str, reference: str) -> float:
    ours, theirs = (Counter(_normalize.squad(text).split()) for text in (prediction, reference))
    return 2 * (ours & theirs).total() / total if (total := ours.total() + theirs.total()) else 1.0


def _sacre_metric(name: str, corpus: Corpus) -> SacreMetric:
    """sacrebleu's defaults split at spaces, and so take a Chinese sentence for one word."""
    if name == "chrf":
        return sacrebleu.CHRF()
    tokenizer = _words.bleu_tokenizer(text for _, refs in corpus.pairs() for text in refs)
    if name == "bleu":
        return sacrebleu.BLEU(tokenize=tokenizer)
    return sacrebleu.TER(normalized=tokenizer != "13a", asian_support=tokenizer != "13a")


def _counts(metric: Any, corpus: Corpus) -> tuple[Sequence[Any], Any, str]:
    """Each row's counts, the function or sacrebleu metric that scores their sum, and the signature."""
    if isinstance(metric, SacreMetric) or metric in _SACRE:
        sacre = copy.copy(metric) if isinstance(metric, SacreMetric) else _sacre_metric(metric, corpus)
        # A row at a time: on a whole corpus, sacrebleu first keeps every reference's n-grams.
        counts = [sacre._extract_corpus_statistics([text], [[ref] for ref in refs])[0] for text, refs in corpus.pairs()]
        sizes = {len(refs) for _, refs in corpus.pairs()}
        sacre.num_refs = sizes.pop() if len(sizes) == 1 else -1
        return counts, sacre, str(sacre.get_signature())
    if metric in LOSS_METRICS:
        formula = ratio if metric == "loss" else _scores.perplexity
        return corpus.losses, formula, "token-weighted|reference:" + ("first" if corpus.references else "none")
    if metric in ("wer", "cer"):
        import jiwer

        process = jiwer.process_words if metric == "wer" else jiwer.process_characters

        def edits(reference: str, text: str) -> list[float]:
            out = process(reference, text)
            return [out.substitutions + out.deletions + out.insertions, out.hits + out.substitutions + out.deletions]

        counts = [min((edits(ref, text) for ref in refs), key=ratio) for text, refs in corpus.pairs()]
        return counts, ratio, f"jiwer:{version('jiwer')}|reference:closest"
    if metric == "exact_match":
        return (
            [(text.strip() in map(str.strip, refs), 1) for text, refs in corpus.pairs()],
            ratio,
            "strip:yes|case:mixed",
        )
    if metric == "f1":
        f1, signature = _squad_f1, "squad|reference:best"
    else:
        rouge = _rouge.Rouge(metric)
        f1, signature = rouge.f1, rouge.signature
    return [(max(f1(text, reference) for reference in refs), 1) for text, refs in corpus.pairs()], ratio, signature
