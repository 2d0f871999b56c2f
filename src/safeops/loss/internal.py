"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.loss._linear import tiled_loss
from safeops.loss._logits import summed_cross_entropy

__all__ = ["summed_cross_entropy", "tiled_loss"]
