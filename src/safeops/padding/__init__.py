"""Masks and packed ids to a checked `SequenceLayout`; unpadding and padding."""

from safeops.padding._bert_padding import index_first_axis, pad_input, unpad_input
from safeops.padding._layout import SequenceLayout

__all__ = ["SequenceLayout", "index_first_axis", "pad_input", "unpad_input"]
