"""What a decoder is asked, and what it answers."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from safeops.evaluation._options import Options
from safeops.evaluation._queue import Queue
from safeops.evaluation.data._rows import Row
from safeops.evaluation.decode._stops import Stops


@dataclass(frozen=True, kw_only=True)
class Request:
    options: Options
    stops: Stops
    prompts: Sequence[Row]
    seed: int
    noise: str
    """How sampling draws its random numbers."""

    def seed_of(self, row: int) -> int:
        return int(np.random.SeedSequence((self.seed, row)).generate_state(1)[0])


class Output(NamedTuple):
    tokens: list[int]
    """The new ones, through the end token or stop string if there was one."""
    hit_limit: bool
    lead: Sequence[int] = ()
    """A decoder's prompt, after its start token. generate() repeats that, so the prediction does."""


Outputs = dict[int, Output | None]
"""By row number. None where the logits were NaN."""


class Decoder(Protocol):
    def why_not(self, row: Row) -> str | None:
        """Why this decoder might not give what generate() gives for the row alone."""

    def kind(self, row: Row) -> Hashable:
        """Equal for rows that may share a batch."""

    def arrange(self, rows: list[int]) -> list[int]:
        """Rows of one kind, in the order in which it runs them fastest."""

    def decode(self, queue: Queue) -> Iterator[Outputs]:
        """Run one batch. It may take more rows as it goes, and leave a few slow ones to the next."""
