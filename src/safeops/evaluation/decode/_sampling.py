"""Greedy decoding and sampling: one slot a row, and tokens that stay on the device for several steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from safeops._core.checks import upload
from safeops.evaluation.decode import _noise
from safeops.evaluation.decode._processors import Processors, warpers
from safeops.evaluation.decode._protocol import Outputs, Request
from safeops.evaluation.decode._slots import Choice, Job, placed

_NAN = -1
"""In place of a token, where the logits were not numbers."""


class Sampler:
    def __init__(self, request: Request, processors: Processors) -> None:
        self.request, self.options, self.processors = request, request.options, processors
        self._warpers, self._steps = warpers(self.options), 0
        self._made: dict[Job, list[int]] = {}
        self._streams: dict[Job, Any] = {}
        self._unread: list[Tensor] = []

    def choose(self, logits: Tensor, slots: Sequence[Job], is_awaited: bool) -> Choice:
        tokens, ended = self._pick(logits, slots), Outputs()
        self._unread.append(tokens)
        self._steps += 1
        if self._is_time_to_read(slots, is_awaited):
            for job, new in zip(slots, torch.stack(self._unread, 1).tolist(), strict=True):
                self._extend(job, new, ended)
            self._unread.clear()
        if not ended:
            return Choice(tokens.clamp(min=0), None, ended)
        going = [slot for slot, job in enumerate(slots) if job.row.number not in ended]
        parents = np.array(going, np.int64)[placed(going, slots)]
        return Choice(tokens[upload(parents, tokens.device)], parents, ended)

    def _is_time_to_read(self, slots: Sequence[Job], is_awaited: bool) -> bool:
        """Reading makes the host wait for a GPU, which then waits for the host."""
        model = self.options.model
        if model.device.type == "cpu" or self._steps in (4, 8) or self._steps % (8 if is_awaited else 16) == 0:
            return True
        # Past its limit, a row could run off a table of positions.
        return (any if model.has_position_table else all)(job.count + 1 >= job.limit for job in slots)

    def _extend(self, job: Job, new: list[int], ended: Outputs) -> None:
        made = self._made.setdefault(job, [])
        for token in new:
            made.append(token)
            output = None if token == _NAN else job.output(made)
            if token == _NAN or output:
                ended[job.row.number] = output
                del self._made[job]
                self._streams.pop(job, None)
                return

    def _pick(self, logits: Tensor, slots: Sequence[Job]) -> Tensor:
        if not (self.processors.wanted or self.options.samples):
            return _argmax(logits)
        scores = logits.float()
        is_nan = scores.amax(1, keepdim=True).isnan() & ("remove_invalid_values" not in self.options.active)
        scores = self.processors(scores.masked_fill(is_nan, 0), slots)
        tokens = self._sample(scores, slots) if self.options.samples else _argmax(scores)
        return tokens.masked_fill(is_nan[:, 0], _NAN)

    def _sample(self, scores: Tensor, slots: Sequence[Job]) -> Tensor:
        """torch.multinomial's race between exponential clocks, without that function's checks."""
        scheme, columns = self.request.noise, None
        for job in slots:
            if not job.count:
                self._streams[job] = _noise.stream(scheme, self.request.seed_of(job.row.number), scores.device)
        noise = _noise.draw(scheme, [self._streams[job] for job in slots], scores.shape[1], scores.device)
        for warper in self._warpers:
            scores = warper(None, scores)
            if isinstance(warper, transformers.TopKLogitsWarper) and scores.is_cpu:
                # Top-p would sort the whole vocabulary, which takes a CPU longer than a small model does.
                count = max(int((scores != -torch.inf).sum(1).max()), 1)
                columns = scores.topk(count, sorted=False).indices.sort().values
                scores, noise = scores.gather(1, columns), noise.gather(1, columns)
        chosen = _argmax(scores.softmax(1) / noise)
        if columns is None:
            return chosen
        return torch.where(chosen == _NAN, _NAN, columns.gather(1, chosen.clamp(min=0)[:, None])[:, 0])


def _argmax(scores: Tensor) -> Tensor:
    """Both libraries take a NaN for the largest value. NumPy's search is vectorised, and torch's on a CPU is not."""
    if scores.is_cpu:
        tokens = torch.from_numpy(scores.float().numpy().argmax(1))
        best = scores.gather(1, tokens[:, None])[:, 0]
    else:
        best, tokens = scores.max(1)
    return tokens.masked_fill(best.isnan(), _NAN)
