"""What a decoder is asked, and what it answers."""

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from safeops.evaluation.data._rows import Row


class Output(NamedTuple):
    tokens: list[int]
    """The new ones, through the end token or stop string if there was one."""
    hit_limit: bool
    lead: Sequence[int] = ()
    """A decoder's prompt, after its start token. generate() repeats that, so the prediction does."""


class Outcome(enum.Enum):
    """Why a row has no output."""

    POSTPONED = enum.auto()
    NAN = enum.auto()


class Decoder(Protocol):
    def why_not(self, row: Row) -> str | None:
        """Why this decoder might not give what generate() gives for the row alone."""

    def kind(self, row: Row) -> Hashable:
        """Equal for rows that may share a batch."""

    def decode(self, rows: Sequence[Row], seeds: Sequence[int], more: bool) -> Sequence[Output | Outcome]:
        """If `more` batches follow, a few slow rows may be postponed to the next."""
