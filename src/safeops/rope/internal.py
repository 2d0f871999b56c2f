"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.rope._positions import OnInvalid, PositionCheck
from safeops.rope._rotation import rotate

__all__ = ["OnInvalid", "PositionCheck", "rotate"]
