"""What the other packages of safeops may use, beside the public names. It is not for users."""

from safeops.padding._documents import (
    MAX_POSITION,
    find_splits,
    offsets_wanted,
    read_given_offsets,
    require_position_ids,
)
from safeops.padding._masks import Mask, MaskReader, as_tensor, visible
from safeops.padding._prefixes import SharedPrefixes
from safeops.padding._rows import RepeatedRows, RowIndex, gather_qkv
from safeops.padding._watched import pad_and_watch

__all__ = [
    "MAX_POSITION",
    "Mask",
    "MaskReader",
    "RepeatedRows",
    "RowIndex",
    "SharedPrefixes",
    "as_tensor",
    "find_splits",
    "gather_qkv",
    "offsets_wanted",
    "pad_and_watch",
    "read_given_offsets",
    "require_position_ids",
    "visible",
]
