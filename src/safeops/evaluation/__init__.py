"""Generation and scoring in flat memory, surviving out-of-memory errors and interruption."""

from typing import TYPE_CHECKING, Any

from safeops._stored import evaluation_results
from safeops.evaluation.fronts._compare import Comparison, compare
from safeops.evaluation.fronts._evaluate import EvaluationResult, evaluate
from safeops.evaluation.fronts._score import score
from safeops.evaluation.metrics._scores import Scores

if TYPE_CHECKING:
    from safeops.evaluation.fronts._trainer import GenerationTrainer

__all__ = ["Comparison", "EvaluationResult", "GenerationTrainer", "Scores", "compare", "evaluate", "score"]

evaluation_results.register_old_names()


def __getattr__(name: str) -> Any:
    if name == "GenerationTrainer":  # transformers' Trainer is slow to import.
        from safeops.evaluation.fronts._trainer import GenerationTrainer

        return GenerationTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
