"""Our own decoding loop: which rows are in the batch, and when the host looks at their tokens."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from safeops._core.checks import Array, upload
from safeops.evaluation._options import LIMITS_AND_TOKENS, Options
from safeops.evaluation.data._rows import Row
from safeops.evaluation.decode import _matmul as matmul
from safeops.evaluation.decode import _sampling as sampling
from safeops.evaluation.decode import _steps as steps
from safeops.evaluation.decode._protocol import Outcome, Output
from safeops.evaluation.decode._stops import Stops


class Loop:
    def __init__(self, options: Options, stops: Stops) -> None:
        self.options, self.stops = options, stops
        self._unserved = options.active.keys() - LIMITS_AND_TOKENS - sampling.OPTIONS - {"stop_strings"}
        sampling.check(options)

    def why_not(self, row: Row) -> str | None:
        if self._unserved:
            return f"it does not know {min(self._unserved)}"
        if self.options.model.is_seq2seq and not isinstance(self.options.start, int):
            return "there is no single start token"
        return steps.why_not(self.options.model, row)

    def kind(self, row: Row) -> Hashable:
        model = self.options.model
        if model.is_seq2seq:
            return row.layout(), self.options.tokens_before(row)
        # A long row's padding would push a short row's columns past what some models can index.
        return row.layout(model.pads_beside(row.shapes)), self.options.limit(row) if model.has_position_table else None

    @functools.cached_property
    def _module(self) -> Any:
        return matmul.fast_view(self.options.model)

    def decode(self, rows: Sequence[Row], seeds: Sequence[int], more: bool) -> Sequence[Output | Outcome]:
        options, device = self.options, self.options.model.device
        prompts = [options.decoder_prompt(row) for row in rows]
        limits = np.array([options.limit(row) for row in rows])
        # Every step reads all the weights, so the last few rows cost less started again in the next batch.
        may_postpone = len(rows) // 16 if more else 0
        batch = (steps.EncoderDecoder if options.model.is_seq2seq else steps.DecoderOnly)(options, self._module)
        chooser = sampling.Chooser(options, prompts, limits, seeds)
        outputs: list[Output | Outcome] = [Outcome.POSTPONED] * len(rows)
        made: list[list[int]] = [[] for _ in rows]
        slots, going, unread = np.arange(len(rows)), np.ones(len(rows), dtype=bool), []

        tokens = chooser.choose(batch.prefill(rows))
        for count in itertools.count(1):
            unread.append(tokens)
            if _is_time_to_read(device, count) or count >= limits[going].max():
                for row, new in zip(slots.tolist(), torch.stack(unread, 1).tolist(), strict=True):
                    if going[row] and (output := self._extend(prompts[row], made[row], new, limits[row])):
                        outputs[row], going[row] = output, False
                unread.clear()
                if going.sum() <= may_postpone:
                    break
                if len(order := _order(going[slots])) < len(slots):
                    slots, tokens = slots[order], tokens[upload(order, device)]
                    batch.keep(order)
                    chooser.keep(order)
            tokens = chooser.choose(batch.step(tokens.clamp(min=0)))
        return outputs

    def _extend(self, prompt: Array, made: list[int], new: list[int], limit: int) -> Output | Outcome | None:
        """Add tokens to a row, and give its output if one of them ends it."""
        for token in new:
            if token == sampling.NAN:
                return Outcome.NAN
            made.append(token)
            is_end = self.stops.is_end(made, len(made))
            if is_end or len(made) == limit:
                lead = prompt[1:].tolist() if self.options.model.is_seq2seq else ()
                return Output(made, self.options.hit_limit(len(made), limit, is_end), lead)
        return None


def _is_time_to_read(device: torch.device, count: int) -> bool:
    """Reading makes the host wait for a GPU, which then waits for the host."""
    return device.type == "cpu" or count in (4, 8) or count % 16 == 0


def _order(going: Array) -> Array:
    """The slots to keep. Those that stay in place are not copied, so the last rows move into the gaps.

    A large batch shrinks by fours, with a few finished rows left in it: oneDNN builds kernels for each size.
    """
    count = int(going.sum())
    size = min(-(-count // 4) * 4 if count > 8 else count, len(going))
    order, movers = np.arange(size), np.flatnonzero(going[size:]) + size
    order[np.flatnonzero(~going[:size])[: len(movers)]] = movers
    return order
