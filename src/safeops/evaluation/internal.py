"""What the command uses of this package, beside its public names."""

from safeops.evaluation._packages import require_package
from safeops.evaluation.data._texts import MAX_CHARACTERS, check_text
from safeops.evaluation.metrics._metrics import DEFAULT_METRICS
from safeops.evaluation.metrics._metrics import resolve as resolve_metrics

__all__ = ["DEFAULT_METRICS", "MAX_CHARACTERS", "check_text", "require_package", "resolve_metrics"]
