"""Attention over a `SequenceLayout`, on the fastest back end that can honour the request."""

from safeops.attention._dispatch import varlen_attention

__all__ = ["varlen_attention"]
