"""Rotary embeddings that verify their position ids."""

from safeops.rope._embedding import RotaryEmbedding
from safeops.rope._positions import check_position_ids
from safeops.rope._rotation import apply_rotary_pos_emb

__all__ = ["RotaryEmbedding", "apply_rotary_pos_emb", "check_position_ids"]
