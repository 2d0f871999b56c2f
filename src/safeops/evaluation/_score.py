"""`score`: the metrics of `evaluate` for text that exists already."""

from collections.abc import Iterable
from typing import Any

from safeops._core.checks import require_count
from safeops.evaluation import _metrics


def score(
    predictions: Iterable[str],
    references: Iterable[Any],
    *,
    metrics: Any = None,
    inputs: Iterable[Any] | None = None,
    bootstrap: int = 0,
    seed: int = 0,
) -> _metrics.Scores:
    """Score text that exists already, as `evaluate` scores what it generates.

    Args:
        predictions: A string for each row.
        references: A string, or a list of strings, for each row.
        metrics: As in `evaluate`, but for the loss, which needs a model. BLEU and chrF by default.
        inputs: Anything, one item a row, for a metric function that asks for `inputs`.
        bootstrap: Resamples for 95% intervals.
        seed: For those.
    """
    corpus = _metrics.Corpus(
        predictions=list(predictions), references=list(references), inputs=None if inputs is None else list(inputs)
    )
    resolved = _metrics.resolve(("bleu", "chrf") if metrics is None else metrics)
    return _metrics.score(resolved, corpus, require_count("bootstrap", bootstrap), require_count("seed", seed))
