"""What the command uses of this package, beside its public names. It is not for users."""

from safeops.llama._compare import LENGTHS, Comparison, compare_with_rows_alone
from safeops.llama._totals import PROCESS
from safeops.llama.attach.new_models import patch_new_models

__all__ = ["LENGTHS", "PROCESS", "Comparison", "compare_with_rows_alone", "patch_new_models"]
