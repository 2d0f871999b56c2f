"""Opens pickles of `EvaluationResult` and `Scores`, which name the modules that their release had."""

import sys

_MOVED = {"_evaluate": "fronts._evaluate", "_metrics": "metrics._scores"}


def register_old_names() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"safeops.evaluation.{old}"] = sys.modules[f"safeops.evaluation.{new}"]
