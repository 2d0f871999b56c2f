"""Linear projection and cross-entropy in tiles, without ever holding tokens x vocabulary."""

from safeops.loss._linear import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
