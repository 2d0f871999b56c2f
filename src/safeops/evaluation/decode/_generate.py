"""The model's own generate(), on the largest batches in which no row changes another."""

import contextlib
import copy
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from safeops._core.seeding import seeded
from safeops._hf import generation
from safeops.evaluation import _threads
from safeops.evaluation._model import is_stock
from safeops.evaluation._options import BEAM, LIMITS_AND_TOKENS, MECHANICS
from safeops.evaluation._queue import Queue
from safeops.evaluation.data._rows import Row, collate
from safeops.evaluation.decode._protocol import Output, Outputs, Request
from safeops.evaluation.decode._stops import Stops

# These see no prompt tokens and no other row. The last are Whisper's.
_ANY_BATCH = LIMITS_AND_TOKENS | BEAM | MECHANICS | {"num_beams", "min_new_tokens", "forced_eos_token_id"}
_ANY_BATCH |= {"suppress_tokens", "remove_invalid_values", "renormalize_logits"}
_ANY_BATCH |= {"language", "task", "return_timestamps", "forced_decoder_ids", "is_multilingual"}
# These read or count what a decoder has seen, which for a decoder-only model includes its padding.
_READ_DECODER = {"min_length", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"}
_READ_DECODER |= {"forced_bos_token_id", "begin_suppress_tokens", "exponential_decay_length_penalty"}
_READ_INPUT = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}


class _Watch(transformers.LogitsProcessor):
    """Counts the steps, and notes NaN without waiting for the device."""

    def __init__(self) -> None:
        self.steps = 0
        self.saw_nan: Any = False

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        is_nan = scores.amax(-1, keepdim=True).isnan()
        self.steps, self.saw_nan = self.steps + 1, is_nan.any() | self.saw_nan
        return scores.masked_fill(is_nan, 0)  # Sampling from NaN is a device-side assert.


class _Stop(transformers.StoppingCriteria):
    """transformers' own criterion is missing from old releases, and lets a stop string begin in the prompt."""

    def __init__(self, stops: Stops) -> None:
        self.stops, self.start = stops, sys.maxsize

    def __call__(self, input_ids: Any, scores: Any, **unused: Any) -> Any:
        self.start = min(self.start, input_ids.shape[1] - 1)
        ended = [self.stops.is_end(new, len(new)) for new in input_ids[:, self.start :].tolist()]
        return torch.tensor(ended, device=input_ids.device) if generation.STOPS_EACH_ROW else all(ended)


class Generate:
    def __init__(self, request: Request) -> None:
        options, model = request.options, request.options.model
        self.request, self.options, self.stops = request, options, request.stops
        names = set(options.active) - ({"stop_strings"} if options.beams == 1 else set())
        self._one_at_a_time = not names <= _ANY_BATCH | _READ_DECODER | _READ_INPUT or model.scales_by_length
        if model.is_seq2seq:
            self._may_pad = not names & _READ_INPUT
        else:
            old_beams = options.beams > 1 and not generation.PADS_BEAMS
            self._may_pad = not (names & (_READ_INPUT | _READ_DECODER) or old_beams or model.has_own_generate)
        self._may_pad &= model.ignores_padding

    def why_not(self, row: Row) -> None:
        return None

    def kind(self, row: Row) -> Hashable:
        if self._one_at_a_time:
            return row.number
        options = self.options
        layout = row.layout(self._may_pad and options.model.pads_beside(row.shapes))
        # generate() has one limit for a batch.
        return layout, options.limit(row), options.tokens_before(row) if options.model.is_seq2seq else None

    def arrange(self, rows: list[int]) -> list[int]:
        return rows

    def decode(self, queue: Queue) -> Iterator[Outputs]:
        yield self._generate([self.request.prompts[row] for row in queue.take()])

    def _generate(self, rows: list[Row]) -> Outputs:
        options, model, watch = self.options, self.options.model, _Watch()
        prompts = [options.decoder_prompt(row) for row in rows]
        if "decoder_input_ids" in rows[0].tokens:
            rows = [row.with_tokens(decoder_input_ids=prompt) for row, prompt in zip(rows, prompts, strict=True)]
        inputs, limit = collate(rows, model, options.pad, left=not model.is_seq2seq), options.limit(rows[0])
        devices = (p.device for p in model.module.parameters())
        with contextlib.ExitStack() as stack:
            if self._one_at_a_time:
                stack.enter_context(_threads.RANDOM_STATE)
                stack.enter_context(seeded(self.request.seed_of(rows[0].number), devices))
            sequences = model.module.generate(**inputs, **self._arguments(limit, watch))
        if bool(watch.saw_nan):
            return {row.number: None for row in rows}
        sequences = sequences if isinstance(sequences, Tensor) else sequences["sequences"]
        given = (
            [prompt.tolist() for prompt in prompts]
            if model.is_seq2seq
            else inputs.get("input_ids", torch.zeros(len(rows), 0)).tolist()
        )
        outputs: Outputs = {}
        for row, before, tokens in zip(rows, given, sequences.tolist(), strict=True):
            # A generate() of the model's own may leave the prompt out.
            start = len(before) if not model.has_own_generate or tokens[: len(before)] == before else 0
            makes_start = not before and ("inputs_embeds" not in inputs or generation.STARTS_EMBEDDED_PROMPTS)
            if makes_start and tokens[:1] == [options.active.get("bos_token_id")]:
                start = 1
            lead, tokens = tokens[1:start] if model.is_seq2seq else [], tokens[start:]
            end = next((n for n in range(1, len(tokens) + 1) if self.stops.is_end(tokens, n)), None)
            # It may also count its limit in its own way, and drop the end token.
            most = max(watch.steps, 1) if model.has_own_generate and end is None else limit
            hit_limit = options.hit_limit(len(tokens[:end]), most, end is not None)
            outputs[row.number] = Output(tokens[:end], hit_limit, lead)
        return outputs

    def _arguments(self, limit: int, watch: _Watch) -> dict[str, Any]:
        options, model = self.options, self.options.model
        arguments = {**options.given, "pad_token_id": options.pad}
        # Some of transformers' processors note things on themselves, and a folder would take them for other options.
        given = arguments.get("logits_processor") or ()
        processors = (copy.copy(processor) if is_stock(type(processor)) else processor for processor in given)
        arguments["logits_processor"] = transformers.LogitsProcessorList([watch, *processors])
        if not (model.has_own_generate and "max_length" in options.active and "max_new_tokens" not in options.active):
            arguments["max_new_tokens"] = limit
            if "max_length" in options.active:
                arguments["max_length"] = None
        if model.is_sharded:
            arguments["synced_gpus"] = False  # Lockstep does that, also between batches.
        if self.stops.strings:
            arguments.pop("stop_strings", None)
            if hasattr(transformers.GenerationConfig(), "stop_strings"):
                arguments["stop_strings"] = None  # The model's generation config may have them.
            criteria = [_Stop(self.stops), *(arguments.get("stopping_criteria") or ())]
            arguments["stopping_criteria"] = transformers.StoppingCriteriaList(criteria)
        return arguments
