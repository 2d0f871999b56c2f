"""Decoders behind one protocol, each saying why it cannot serve a row."""

from safeops.evaluation.decode._generate import Generate
from safeops.evaluation.decode._loop import Loop
from safeops.evaluation.decode._protocol import Decoder, Output, Request

DECODERS = Loop, Generate
"""In order of preference. The last serves every row."""

__all__ = ["DECODERS", "Decoder", "Output", "Request"]
