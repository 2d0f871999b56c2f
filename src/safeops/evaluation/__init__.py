"""Generation and scoring in flat memory, surviving out-of-memory errors and interruption."""

import sys
from typing import TYPE_CHECKING, Any

from safeops.evaluation.fronts._compare import Comparison, compare
from safeops.evaluation.fronts._evaluate import EvaluationResult, evaluate
from safeops.evaluation.fronts._score import score
from safeops.evaluation.metrics._scores import Scores

if TYPE_CHECKING:
    from safeops.evaluation.fronts._trainer import GenerationTrainer

__all__ = ["Comparison", "EvaluationResult", "GenerationTrainer", "Scores", "compare", "evaluate", "score"]

# Where pickles of released versions look for EvaluationResult and Scores.
sys.modules[f"{__name__}._evaluate"] = sys.modules[EvaluationResult.__module__]
sys.modules[f"{__name__}._metrics"] = sys.modules[Scores.__module__]


def __getattr__(name: str) -> Any:
    if name == "GenerationTrainer":  # transformers' Trainer is slow to import.
        from safeops.evaluation.fronts._trainer import GenerationTrainer

        return GenerationTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
