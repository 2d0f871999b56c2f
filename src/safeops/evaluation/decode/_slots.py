"""A batch's slots. Each holds one sequence: a row, or one of a row's beams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops.evaluation.data._rows import Row
from safeops.evaluation.decode._protocol import Output, Outputs, Request


@dataclass(eq=False)
class Job:
    """A row that is being decoded."""

    request: Request
    row: Row
    count: int = 0
    """The new tokens that the model has been given."""

    def __post_init__(self) -> None:
        self.prompt, self.limit = self.request.options.decoder_prompt(self.row), self.request.options.limit(self.row)

    @property
    def length(self) -> int:
        return len(self.prompt) + self.count

    def output(self, tokens: list[int]) -> Output | None:
        """The output that these new tokens make, if they end the row."""
        options, is_end = self.request.options, self.request.stops.is_end(tokens, len(tokens))
        if not is_end and len(tokens) < self.limit:
            return None
        lead = self.prompt[1:].tolist() if options.model.is_seq2seq else ()
        return Output(tokens, options.hit_limit(len(tokens), self.limit, is_end), lead)


class Choice(NamedTuple):
    """What a strategy makes of a step's logits."""

    tokens: Tensor
    parents: Array | None
    """For each token, the slot that it continues. None if every slot goes on where it is."""
    ended: Outputs


def placed(parents: Sequence[int], slots: Sequence[Job]) -> list[int]:
    """For each new slot, which of `parents` it takes, so that as little of the cache is copied as may be.

    The best place is the parent's. The next best is another of the same row, which has the same encoder keys.
    """
    size = len(parents)
    places = [-1] * size
    for child, parent in reversed(list(enumerate(parents))):
        if parent < size:
            places[parent] = child
    free: dict[Job, list[int]] = {}
    for place, job in enumerate(slots[:size]):
        if places[place] < 0:
            free.setdefault(job, []).append(place)
    homeless = []
    for child in sorted(set(range(size)).difference(places)):
        if near := free.get(slots[parents[child]]):
            places[near.pop()] = child
        else:
            homeless.append(child)
    return [homeless.pop() if child < 0 else child for child in places]


class Moves:
    """Slot `n` becomes what slot `parents[n]` was. Where their `contents` are equal, nothing is copied."""

    def __init__(self, parents: Array, contents: Array, device: torch.device) -> None:
        self._grows = len(parents) > len(contents)
        gaps = parents[:0] if self._grows else np.flatnonzero(contents[parents] != contents[: len(parents)])
        indices = upload(np.concatenate((parents, gaps, parents[gaps])), device)
        self.parents, self._gaps, self._movers = indices.split([len(parents), len(gaps), len(gaps)])

    def copy(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.parents.to(x.device))

    def in_place(self, x: Tensor) -> Tensor:
        if self._grows:
            return self.copy(x)
        if len(self._gaps):
            x.index_copy_(0, self._gaps.to(x.device), x.index_select(0, self._movers.to(x.device)))
        return x[: len(self.parents)]
