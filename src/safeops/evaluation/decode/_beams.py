"""Beam search, scored as generate() scores it. The device finds each slot's best tokens, and the host does the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import upload
from safeops.evaluation.decode._processors import Processors
from safeops.evaluation.decode._protocol import Output, Outputs, Request
from safeops.evaluation.decode._slots import Choice, Job, placed

_DEAD = -1e9
"""The score of a beam that only fills a place."""
_BLOCK = 64


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    slot: int
    """That of its parent, until it has been placed."""


@dataclass
class _Search:
    going: list[_Beam]
    finished: list[tuple[float, Output]] = field(default_factory=list)
    """With their scores under the length penalty, best first."""


class Beams:
    def __init__(self, request: Request, processors: Processors) -> None:
        self.options, self.processors, self.width = request.options, processors, request.options.beams
        self._penalty: float = self.options.active.get("length_penalty", 1.0)
        self._early_stopping = self.options.active.get("early_stopping", False)
        self._count = max(2, 1 + len(self.options.eos)) * self.width
        """Candidates for each row: enough go on even if every beam offers every end token."""
        self._searches: dict[Job, _Search] = {}

    def choose(self, logits: Tensor, slots: Sequence[Job], is_awaited: bool) -> Choice:
        for slot, job in enumerate(slots):
            if not job.count:  # A new row has one slot.
                self._searches[job] = _Search([_Beam(0.0, [], slot), *[_Beam(_DEAD, [], slot)] * (self.width - 1)])
        ended, children = Outputs(), []
        for (job, search), candidates in zip(
            list(self._searches.items()), self._candidates(logits, slots), strict=True
        ):
            if candidates and (going := self._advance(job, search, candidates)):
                children += going
                search.going = []
            else:
                ended[job.row.number] = search.finished[0][1] if candidates else None
                del self._searches[job]
        children = [children[n] for n in placed([beam.slot for beam in children], slots)]
        for slot, beam in enumerate(children):
            self._searches[slots[beam.slot]].going.append(_Beam(beam.score, beam.tokens, slot))
        tokens = upload(np.array([beam.tokens[-1] for beam in children], np.int64), logits.device)
        return Choice(tokens, np.array([beam.slot for beam in children], np.int64), ended)

    def _candidates(self, logits: Tensor, slots: Sequence[Job]) -> list[list[tuple[float, int, int]]]:
        """Each search's best continuations, best first, as score, beam and token. Empty where the logits were NaN."""
        scores = self.processors(logits.float().log_softmax(1), slots)
        if "renormalize_logits" in self.options.active:
            scores = scores.log_softmax(1)
        best, ids = _top(scores, min(self._count, scores.shape[1]))
        fetched = torch.stack((best.view(torch.int32), ids.int())).numpy(force=True)  # In one transfer.
        beams = [search.going for search in self._searches.values()]
        table = np.array([[beam.slot for beam in row] for row in beams])
        so_far = np.array([[[beam.score] for beam in row] for row in beams], np.float32)
        totals = (fetched[0].view(np.float32)[table] + so_far).reshape(len(beams), -1)
        order = np.argsort(-totals, 1, kind="stable")[:, : self._count]
        tokens = np.take_along_axis(fetched[1][table].reshape(len(beams), -1), order, 1)
        columns = np.take_along_axis(totals, order, 1).tolist(), (order // best.shape[1]).tolist(), tokens.tolist()
        return [
            [] if is_nan else list(zip(*row, strict=True))
            for is_nan, *row in zip(np.isnan(totals).any(1), *columns, strict=True)
        ]

    def _advance(self, job: Job, search: _Search, candidates: list[tuple[float, int, int]]) -> list[_Beam]:
        """Note the candidates that end. Return those that go on, or none if the search is over."""
        length, going = job.count + 1, []
        for place, (score, number, token) in enumerate(candidates):
            parent = search.going[number]
            tokens = [*parent.tokens, token]
            if (output := job.output(tokens)) is None:
                going.append(_Beam(score, tokens, parent.slot))
                if len(going) == self.width:
                    break
            elif place < self.width:
                search.finished.append((score / length**self._penalty, output))
        search.finished = sorted(search.finished, key=lambda pair: -pair[0])[: self.width]
        if not going:
            return []
        worst = search.finished[-1][0] if len(search.finished) == self.width else -math.inf
        longest = job.limit if self._early_stopping == "never" and self._penalty > 0 else length
        if worst > _DEAD and (self._early_stopping is True or going[0].score / longest**self._penalty <= worst):
            return []
        return going + [going[0]._replace(score=_DEAD)] * (self.width - len(going))


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which a CPU does not vectorise. There it reads only the blocks with the highest maxima, and the rest."""
    rows, width = scores.shape
    whole = width // _BLOCK * _BLOCK
    if not scores.is_cpu or whole < 4 * count * _BLOCK:
        return scores.topk(count)
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count, sorted=False).indices
    columns = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device="cpu")).flatten(1)
    columns = torch.cat((columns, torch.arange(whole, width, device="cpu").expand(rows, -1)), 1)
    best, places = scores.gather(1, columns).topk(count)
    return best, columns.gather(1, places)
