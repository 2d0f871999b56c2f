"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.rope._positions import FP32_LIMIT, OnInvalid, PositionCheck
from safeops.rope._rotation import rotate

__all__ = ["FP32_LIMIT", "OnInvalid", "PositionCheck", "rotate"]
