"""Drop-in PyTorch modules that check their input before a GPU indexes with it.

Importing this package loads neither torch nor transformers; the subpackages do.
"""

from safeops.errors import (
    GraphError,
    InputError,
    InsufficientMemoryError,
    MaskError,
    PositionError,
    SafeOpsError,
    UnsupportedError,
)

__version__ = "0.3.0"

__all__ = [
    "GraphError",
    "InputError",
    "InsufficientMemoryError",
    "MaskError",
    "PositionError",
    "SafeOpsError",
    "UnsupportedError",
]
