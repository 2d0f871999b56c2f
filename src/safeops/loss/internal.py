"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.loss._linear import tiled_loss
from safeops.loss._logits import summed_cross_entropy
from safeops.loss._strips import _ENOUGH_ROWS as STRIP_ROWS

__all__ = ["STRIP_ROWS", "summed_cross_entropy", "tiled_loss"]
