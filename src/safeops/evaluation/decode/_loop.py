"""Our own decoding loop: a strategy chooses tokens and their parents, and the batch follows."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from safeops._hf import generation
from safeops.evaluation import _matmul
from safeops.evaluation._options import BEAM, LIMITS_AND_TOKENS
from safeops.evaluation._queue import Queue
from safeops.evaluation.data._rows import Row
from safeops.evaluation.decode import _cache, _prefixes, _processors, _steps
from safeops.evaluation.decode._beams import Beams
from safeops.evaluation.decode._protocol import Outputs, Request
from safeops.evaluation.decode._sampling import Sampler
from safeops.evaluation.decode._slots import Job

_SERVED = LIMITS_AND_TOKENS | BEAM | _processors.OPTIONS | {"num_beams", "stop_strings"}


class Loop:
    def __init__(self, request: Request) -> None:
        self.request, self.options, self.model = request, request.options, request.options.model
        self._prefixes: dict[int, _prefixes.Prefix] = {}
        self._held: dict[_prefixes.Prefix, Any] = {}
        _processors.check(self.options)

    def why_not(self, row: Row) -> str | None:
        options = self.options
        if unserved := options.active.keys() - _SERVED:
            return f"it does not know {min(unserved)}"
        if options.beams > 1 and (options.samples or not generation.FINISHES_BEAMS_AT_LIMIT):
            return "generate() searches these beams otherwise"
        if self.model.is_seq2seq and not isinstance(options.start, int):
            return "there is no single start token"
        return _steps.why_not(self.model, row)

    def kind(self, row: Row) -> Hashable:
        model = self.model
        if model.is_seq2seq:
            return row.layout(), self.options.tokens_before(row)
        # A long row's padding would push a short row's columns past what some models can index.
        return row.layout(model.pads_beside(row.shapes)), self.options.limit(row) if model.has_position_table else None

    def arrange(self, rows: list[int]) -> list[int]:
        """Rows that share a prefix come together, so that one prefix is held at a time."""
        prompts, model = [self.request.prompts[row] for row in rows], self.model
        if prompts[0].shapes or not (model.is_causal and _cache.all_layers_join(model)):
            return rows
        found = sorted(_prefixes.find(prompts, model.device), key=lambda prefix: len(prefix.ids))
        if found and _prefixes.looks_ahead(self.options, found[0]):
            return rows
        self._prefixes = {row: prefix for prefix in found for row in prefix.rows}
        return [*(row for row in rows if row not in self._prefixes), *self._prefixes]

    @functools.cached_property
    def _module(self) -> Any:
        return _matmul.fast_view(self.model)

    def decode(self, queue: Queue) -> Iterator[Outputs]:
        request, options = self.request, self.options
        batch = (
            _steps.EncoderDecoder(options, self._module)
            if self.model.is_seq2seq
            else _steps.DecoderOnly(options, self._module, self._prefixes, self._held)
        )
        strategy = Beams(request, batch.processors) if options.beams > 1 else Sampler(request, batch.processors)

        def jobs(rows: list[int]) -> list[Job]:
            return [Job(request, request.prompts[row]) for row in rows]

        logits, done = batch.add(jobs(queue.take())), Outputs()
        size = len(batch.slots)
        # Every step reads all the weights. Where none can join them, the last few rows cost less started again.
        may_postpone = size // 16 * options.beams if queue.waiting and not batch.can_grow else 0
        while True:
            is_awaited = batch.can_grow and bool(queue.waiting)
            tokens, parents, ended = strategy.choose(logits, batch.slots, is_awaited)
            done |= ended
            if len(tokens) <= may_postpone:
                break
            if len(done) >= size:
                yield done
                done = {}
            if parents is not None:
                batch.select(parents)
            logits = batch.step(tokens)
            if ended and is_awaited:
                beside = [job.row.number for job in batch.jobs]
                if rows := queue.take(beside, batch.width * options.beams):
                    logits = torch.cat((logits, batch.add(jobs(rows))))
        del batch, logits  # The caller gives free memory back to the system.
        yield done
