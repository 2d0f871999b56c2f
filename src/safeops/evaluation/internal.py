"""What the commands use of this package, beside its public names."""

from safeops.evaluation._packages import require_package
from safeops.evaluation.data._chat import completion_of, is_chat
from safeops.evaluation.data._texts import MAX_CHARACTERS, check_text
from safeops.evaluation.fronts._compare import compare_all
from safeops.evaluation.metrics._metrics import DEFAULT_METRICS, needs_text
from safeops.evaluation.metrics._metrics import resolve as resolve_metrics
from safeops.evaluation.metrics._normalize import resolve as resolve_normalizer
from safeops.evaluation.metrics._scores import finite

__all__ = [
    "DEFAULT_METRICS",
    "MAX_CHARACTERS",
    "check_text",
    "compare_all",
    "completion_of",
    "finite",
    "is_chat",
    "needs_text",
    "require_package",
    "resolve_metrics",
    "resolve_normalizer",
]
