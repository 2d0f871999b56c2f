"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.evaluation._files import read_aligned, read_table
from safeops.evaluation._load import load as load_model
from safeops.evaluation._metrics import resolve as resolve_metrics

__all__ = ["load_model", "read_aligned", "read_table", "resolve_metrics"]
