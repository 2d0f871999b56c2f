"""`score`: the metrics of `evaluate` for text that exists already."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from safeops._core.checks import require_count
from safeops.errors import InputError
from safeops.evaluation.data import _chat, _texts
from safeops.evaluation.data._sources import Source
from safeops.evaluation.metrics import _metrics, _normalize
from safeops.evaluation.metrics._scores import Scores
from safeops.evaluation.run._folder import Folder


def score(
    predictions: Iterable[str],
    references: Iterable[Any],
    *,
    metrics: Any = None,
    inputs: Iterable[Any] | None = None,
    normalize: str | Callable[[str], str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    bootstrap: int = 0,
    seed: int = 0,
) -> Scores:
    """Score text that exists already, as `evaluate` scores what it generates.

    Args:
        predictions: A string for each row.
        references: A string, or a list of strings, for each row.
        metrics: As in `evaluate`, but for the loss, which needs a model. BLEU and chrF by default.
        inputs: Anything, one item a row, for a metric function that asks for `inputs`.
        normalize: As in `evaluate`.
        output_dir: Write the scores there, each row's too, as `evaluate` does.
        bootstrap: Resamples for 95% intervals.
        seed: For those.
    """
    resolved = _metrics.resolve(_metrics.DEFAULT_METRICS if metrics is None else metrics)
    if _metrics.needs_loss(resolved):
        raise InputError("The loss and the perplexity need a model. Use evaluate for them.")
    texts, answers = list(Source("predictions", predictions)), list(Source("references", references))
    sources = None if inputs is None else list(Source("inputs", inputs))
    if not texts:
        raise InputError("predictions is empty. Pass at least one row.")
    for name, rows in (("references", answers), ("inputs", sources)):
        if rows is not None and len(rows) != len(texts):
            raise InputError(f"There are {len(texts)} predictions but {len(rows)} {name}. Pass one item for each row.")
    corpus = _metrics.Corpus(
        predictions=[_texts.check_text(f"Row {row} of predictions", text) for row, text in enumerate(texts)],
        references=_texts.read_references(answers, len(texts)),
        inputs=sources,
        texts=[_chat.as_text(value) for value in sources or [None] * len(texts)],
    )
    normalizer, folder = _normalize.resolve(normalize), None if output_dir is None else Folder(output_dir, corpus.texts)
    if folder is not None:
        folder.require_only_scores()
    result = _metrics.score(
        resolved, corpus, require_count("bootstrap", bootstrap), require_count("seed", seed), normalizer
    )
    if folder is not None:
        settings = {"bootstrap": bootstrap, "seed": seed, "normalize": normalizer and normalizer.name}
        folder.write_scores(result, settings, prediction=corpus.predictions, reference=corpus.references)
    return result
