"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.padding._documents import find_splits, read_offsets, require_offsets, require_position_ids
from safeops.padding._masks import Mask, MaskReader, as_tensor, visible
from safeops.padding._prefixes import SharedPrefixes
from safeops.padding._rows import RepeatedRows, RowIndex, gather_qkv

__all__ = [
    "Mask",
    "MaskReader",
    "RepeatedRows",
    "RowIndex",
    "SharedPrefixes",
    "as_tensor",
    "find_splits",
    "gather_qkv",
    "read_offsets",
    "require_offsets",
    "require_position_ids",
    "visible",
]
