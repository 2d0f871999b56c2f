"""`compare`: whether two runs on the same rows differ by more than the choice of rows explains."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safeops._core.checks import Array, require_count
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation.metrics import _metrics, _scores
from safeops.evaluation.run._folder import FORMAT_VERSION, STATISTICS

Run = _scores.Scores | str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    metric: str
    a: float
    b: float
    difference: float
    """`a - b`."""
    interval: tuple[float, float]
    """The 95% interval of the difference."""
    p_value: float
    """Two-sided, by sacrebleu's paired bootstrap."""


class _Metric(NamedTuple):
    formula: _scores.Formula
    signature: str
    counts: Array

    def score(self, rows: Array) -> float:
        return float(self.formula(self.counts[rows].sum(0).tolist()))


class _Side(NamedTuple):
    name: str
    rows: list[tuple[str | None, str | None]]
    """Digests of each one's input and references."""
    metrics: dict[str, _Metric]


def compare(
    a: Run, b: Run, *, metric: str | None = None, bootstrap: int = 1000, seed: int = 12345, same_inputs: bool = True
) -> Comparison:
    """Compare two runs on the same rows, by resampling those rows. No model runs and no text is read.

    Args:
        a: A result of `evaluate` or `score`, or the `output_dir` of one.
        b: Another.
        metric: One that both have. By default the first of `a`'s.
        bootstrap: The number of resamples.
        seed: For those. The default is sacrebleu's.
        same_inputs: Pass False if the runs word their prompts differently. Their references must still be equal.
    """
    return compare_all(a, b, metric, bootstrap, seed, same_inputs, limit=1)[0]


def compare_all(
    a: Run, b: Run, metric: str | None, bootstrap: int, seed: int, same_inputs: bool, limit: int | None = None
) -> list[Comparison]:
    """With no `metric`, in each that both runs have."""
    require_count("bootstrap", bootstrap, 1)
    require_count("seed", seed)
    first, second = _read("a", a), _read("b", b)
    _require_same_rows(first, second, same_inputs)
    shared = [name for name in first.metrics if name in second.metrics]
    if not (names := [name for name in shared if metric in (None, name)]):
        has = (f"{side.name} has {', '.join(side.metrics) or 'none'}" for side in (first, second))
        raise InputError(
            f"The runs share no {f'metric {metric!r}' if metric else 'metric'} to compare: {', and '.join(has)}.\n"
            "Score both with one named metric. A function leaves no statistics."
        )
    return [_compare(name, first, second, bootstrap, seed) for name in names[:limit]]


def _compare(name: str, first: _Side, second: _Side, bootstrap: int, seed: int) -> Comparison:
    a, b, count = first.metrics[name], second.metrics[name], len(first.rows)
    if len({re.sub(r"(version|jiwer):[^|]*", "", side.signature) for side in (a, b)}) > 1:
        raise InputError(
            f"{name} is {a.signature} in {first.name}, but {b.signature} in {second.name}.\nScore both in the same way."
        )
    ours, theirs = (side.score(np.arange(count)) for side in (a, b))
    differences = np.array([a.score(rows) - b.score(rows) for rows in _metrics.resamples(count, bootstrap, seed)])
    by_chance = np.abs(differences) - np.abs(differences).mean()
    # sacrebleu counts only larger ones, and so finds that a run differs from itself.
    as_large = np.sum(~(by_chance < abs(ours - theirs))) if ours != theirs else bootstrap
    return Comparison(
        metric=name,
        a=ours,
        b=theirs,
        difference=ours - theirs,
        interval=_metrics.interval(differences),
        p_value=(int(as_large) + 1) / (bootstrap + 1),
    )


def _require_same_rows(first: _Side, second: _Side, same_inputs: bool) -> None:
    different = f"{first.name} and {second.name} were run on different rows"
    if len(first.rows) != len(second.rows):
        raise InputError(f"{different}: {len(first.rows)} and {len(second.rows)}.\nRun both on the same rows.")
    for row, (ours, theirs) in enumerate(zip(first.rows, second.rows, strict=True)):
        if ours[1] != theirs[1]:
            raise InputError(f"{different}: row {row} has other references.\nRun both on the same rows, in one order.")
        if same_inputs and ours[0] != theirs[0] and ours[0] and theirs[0]:
            raise InputError(
                f"{different}: row {row} has other inputs.\n"
                "If only the wording of the prompts differs, pass same_inputs=False (--other-inputs)."
            )


def _read(name: str, run: Run) -> _Side:
    if not isinstance(run, _scores.Scores | str | os.PathLike):
        raise InputError(f"{name} is a {type(run).__name__}. Pass a result of evaluate or score, or its output_dir.")
    name = name if isinstance(run, _scores.Scores) else str(run)
    try:
        stored: Any = (
            run.statistics if isinstance(run, _scores.Scores) else json.loads(Path(run, STATISTICS).read_bytes())
        )
        if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UnsupportedError(f"{name} was written by a later safeops.\nUpgrade this one.")
        rows = list(zip(stored["inputs"], stored["references"], strict=True))
        metrics = {
            key: _Metric(_scores.read_formula(entry["formula"]), entry["signature"], np.array(entry["counts"], float))
            for key, entry in stored["metrics"].items()
        }
        if not rows or any(metric.counts.shape[:-1] != (len(rows),) for metric in metrics.values()):
            raise ValueError("counts and rows differ in number")
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{name} has no statistics of a finished run.\n"
            "Make the call that wrote it again: with its output_dir, finished rows are only scored."
        ) from error
    return _Side(name, rows, metrics)
