"""Scores, and the statistics of each row that they were made from."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sacrebleu

Formula = Callable[[list[float]], float]
"""From the sum of some rows' counts to their score."""

# What each of sacrebleu's metrics reads once it has its counts.
_SACRE_SETTINGS = {
    "BLEU": ("smooth_method", "smooth_value", "max_ngram_order", "effective_order"),
    "CHRF": ("char_order", "word_order", "beta", "eps_smoothing"),
    "TER": (),
}


def ratio(sums: list[float]) -> float:
    return sums[0] / max(sums[1], 1)


def perplexity(sums: list[float]) -> float:
    return math.exp(ratio(sums)) if ratio(sums) < 700 else math.inf


def formula_of(metric: Any) -> Formula:
    """From a function of counts, or one of sacrebleu's metrics."""
    return metric if callable(metric) else lambda sums: metric._compute_score_from_stats(sums).score


def stored_formula(metric: Any) -> dict[str, Any] | None:
    """The same as JSON. A subclass of sacrebleu's may compute anything, and has none."""
    if callable(metric):
        return {"name": metric.__name__}
    name = type(metric).__name__
    if name not in _SACRE_SETTINGS or type(metric) is not getattr(sacrebleu, name):
        return None
    return {"name": name, **{setting: getattr(metric, setting) for setting in _SACRE_SETTINGS[name]}}


def read_formula(stored: Mapping[str, Any]) -> Formula:
    if (name := stored["name"]) not in _SACRE_SETTINGS:
        return {"ratio": ratio, "perplexity": perplexity}[name]
    return formula_of(getattr(sacrebleu, name)(**{setting: stored[setting] for setting in _SACRE_SETTINGS[name]}))


def digest(value: Any) -> str | None:
    """Of a row's text, messages or references."""
    text = json.dumps(value, sort_keys=True, default=str)
    return None if value is None else hashlib.sha256(text.encode()).hexdigest()[:12]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True, kw_only=True)
class Scores:
    scores: dict[str, float]
    signatures: dict[str, str] = field(repr=False)
    """How each score was computed."""
    intervals: dict[str, tuple[float, float]]
    """95% intervals of the scores, if `bootstrap` was given."""
    row_scores: dict[str, list[float]] = field(default_factory=dict, repr=False)
    """For each metric but a function, the score of each row alone."""
    statistics: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What `compare` reads: each row's counts, and digests of its input and references."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"row_scores": {}, "statistics": {}} | state)  # Earlier releases pickled neither.

    def summary(self) -> dict[str, Any]:
        """All but the rows, as strict JSON values: a score that is not finite becomes None."""
        return {
            "scores": {name: finite(value) for name, value in self.scores.items()},
            "intervals": {name: list(map(finite, ends)) for name, ends in self.intervals.items()},
            "signatures": self.signatures,
            "num_rows": len(self.statistics.get("references", ())),
        }
