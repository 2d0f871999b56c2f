"""A batch's state in the model: rows are added by a prefill, and every slot takes one step for each token."""

import abc
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops._hf import generation
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import Row, collate, pad
from safeops.evaluation.decode import _cache as caches
from safeops.evaluation.decode._prefixes import Prefix
from safeops.evaluation.decode._processors import Processors
from safeops.evaluation.decode._slots import Job, Moves

_PREFILL_ONLY = {"pixel_values", "pixel_attention_mask", "image_sizes"}
_PART = 1024
"""Tokens in a prefill on a CPU, where more rows at once would only add padding."""


def why_not(model: Model, row: Row) -> str | None:
    if not model.has_plain_steps:
        return "the model prepares its own steps"
    if model.is_seq2seq:
        known = {"decoder_input_ids", "attention_mask"} if "input_ids" in row.tokens else {"decoder_input_ids"}
        known |= {"input_ids", "pixel_values"} & inspect.signature(model.core.get_encoder().forward).parameters.keys()
    else:
        known = {"input_ids", *_PREFILL_ONLY} if "input_ids" in row.tokens else set()
    return f"later steps may need {min(unknown)}" if (unknown := row.names - known) else None


def _parts(model: Model, rows: Sequence[Row], cached: int = 0) -> Iterator[Sequence[Row]]:
    """Rows come roughly sorted by length. The first `cached` tokens of each cost nothing."""
    start, longest = 0, 0
    for end, row in enumerate(rows if model.device.type == "cpu" else ()):
        size = row.length - cached + row.media_cost
        longest = max(longest, size)
        if end > start and (end + 1 - start) * longest > _PART:
            yield rows[start:end]
            start, longest = end, size
    yield rows[start:]


class Batch(abc.ABC):
    can_grow = False
    """Whether rows can be added once it is under way."""

    def __init__(self, options: Options, module: Any) -> None:
        self.options, self.model, self.module = options, options.model, module
        self.slots: list[Job] = []
        self.processors = Processors(options)
        self.cache: Any = None
        self._fixed: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in self.model.parameters:
            self._fixed["logits_to_keep"] = 1

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(self.slots))

    @property
    def width(self) -> int:
        return max(job.length for job in self.slots)

    def add(self, jobs: Sequence[Job]) -> Tensor:
        """Give each job a slot at the end, and return their first logits."""
        self.slots += jobs
        self.processors.add(jobs)
        logits, parts = zip(*self._prefill([job.row for job in jobs]), strict=True)
        parts = parts if self.cache is None else (self.cache, *parts)
        self.cache = caches.joined(parts) if caches.can_join(self.model, parts[0]) else parts[0]
        if self.model.device.type != "cpu":
            caches.spare_mask_checks(self.model, self.cache)
        return torch.cat(logits)

    def select(self, parents: Array) -> None:
        """Slot `n` goes on from slot `parents[n]`. That drops finished rows, and forks and reorders beams."""
        moves = Moves(parents, np.arange(len(self.slots)), self.model.device)
        before, self.slots = self.slots, [self.slots[parent] for parent in parents.tolist()]
        self.processors.select(moves, self.width)
        self._select(moves, parents, before)

    def step(self, tokens: Tensor) -> Tensor:
        self.processors.append(tokens)
        for job in self.jobs:
            job.count += 1
        logits, self.cache = self._call(self._next(tokens[:, None]), self.cache)
        return logits

    @abc.abstractmethod
    def _prefill(self, rows: Sequence[Row]) -> list[tuple[Tensor, Any]]:
        """Logits and a cache for each part of the rows."""

    @abc.abstractmethod
    def _select(self, moves: Moves, parents: Array, before: Sequence[Job]) -> None: ...

    @abc.abstractmethod
    def _next(self, ids: Tensor) -> dict[str, Any]:
        """The model's arguments for a step."""

    def _call(self, inputs: dict[str, Any], cache: Any = None) -> tuple[Tensor, Any]:
        name = self.model.cache_name
        result = self.module(**inputs, **self._fixed, **{name: cache})
        logits = result["logits"]
        # A view would keep the logits of every position of a prompt.
        return logits[:, -1].to(self.model.device, copy=logits.shape[1] > 1), result[name]


class DecoderOnly(Batch):
    """Rows are padded on the left, so they all end in the cache's last column, however old they are."""

    def __init__(self, options: Options, module: Any, prefixes: Mapping[int, Prefix], held: dict[Prefix, Any]) -> None:
        """`held` has the cache of the latest prefix, and outlasts the batch."""
        super().__init__(options, module)
        self.can_grow, self._prefixes, self._held = caches.all_layers_join(self.model), prefixes, held

    def _prefill(self, rows: Sequence[Row]) -> list[tuple[Tensor, Any]]:
        self.mask = upload(pad([np.ones(job.length, np.int64) for job in self.slots], 0, left=True), self.model.device)
        self.positions = self.mask.sum(1, keepdim=True) - 1
        results = []
        for prefix, group in itertools.groupby(rows, lambda row: self._prefixes.get(row.number)):
            cached = len(prefix.ids) if prefix else 0
            for part in _parts(self.model, list(group), cached) if self.can_grow else [rows]:
                results.append(self._continue(prefix, part) if prefix else self._call(self._prompts(part)))
        return results

    def _prompts(self, rows: Sequence[Row]) -> dict[str, Any]:
        inputs = collate(rows, self.model, self.options.pad, left=True)
        return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}

    def _continue(self, prefix: Prefix, rows: Sequence[Row]) -> tuple[Tensor, Any]:
        """The first columns come from the prefix's cache. A shorter row computes its last again, and has no hole."""
        if prefix not in self._held:
            self._held.clear()
            self._held[prefix] = self._call(self._prompts([Row.of_ids(rows[0].number, prefix.ids)]))[1]
        inputs, cached = self._prompts(rows), len(prefix.ids)
        cache = caches.gathered(self.model, self._held[prefix], inputs["position_ids"][:, :cached])
        return self._call(inputs | {name: inputs[name][:, cached:] for name in ("input_ids", "position_ids")}, cache)

    def _select(self, moves: Moves, parents: Array, before: Sequence[Job]) -> None:
        unused = self.mask.shape[1] - self.width if self.can_grow else 0
        self.mask, self.positions = moves.copy(self.mask[:, unused:]), moves.copy(self.positions)
        self.cache = caches.select(self.cache, [moves], unused)

    def _next(self, ids: Tensor) -> dict[str, Any]:
        self.mask, self.positions = F.pad(self.mask, (0, 1), value=1), self.positions + 1
        return {"input_ids": ids, "attention_mask": self.mask, "position_ids": self.positions}


class EncoderDecoder(Batch):
    """Its decoder takes positions from the cache's length, so all rows must start together."""

    def _prefill(self, rows: Sequence[Row]) -> list[tuple[Tensor, Any]]:
        model = self.model
        encoder = model.core_of(self.module).get_encoder()
        states, masks = [], []
        for part in _parts(model, rows):
            inputs = collate([row.without("decoder_input_ids") for row in part], model, self.options.pad)
            output = encoder(**inputs, return_dict=True)
            self._output_class = type(output)
            states.append(output[0])
            masks.append(inputs.get("attention_mask"))
        self.encoded = _join(states)
        self.mask = None if masks[0] is None else _join(masks)
        if not caches.all_layers_join(model):
            states, masks = [self.encoded], [self.mask]
        ids = upload(pad([self.options.decoder_prompt(row) for row in rows], 0), model.device)
        # In parts, the keys and values of the encoder's padding are never computed.
        results = list(map(self._call, map(self._arguments, ids.split(list(map(len, states))), states, masks)))
        if self.mask is not None:
            self.mask = self._ready(self.mask)
        return results

    def _ready(self, mask: Tensor) -> Tensor:
        """The mask as attention takes it. The model would make that at every step, and on a GPU wait to check it."""
        if not generation.takes_ready_encoder_mask(self.model.core):
            return mask
        return mask[:, None, None].bool().to(self.encoded.device)

    def _select(self, moves: Moves, parents: Array, before: Sequence[Job]) -> None:
        of_rows = Moves(parents, np.array([job.row.number for job in before]), self.model.device)
        self.encoded, self.cache = of_rows.in_place(self.encoded), caches.select(self.cache, [moves, of_rows])
        self.mask = None if self.mask is None else moves.copy(self.mask)

    def _next(self, ids: Tensor) -> dict[str, Any]:
        return self._arguments(ids, self.encoded, self.mask)

    def _arguments(self, ids: Tensor, encoded: Tensor, mask: Tensor | None) -> dict[str, Any]:
        arguments = {"decoder_input_ids": ids, "encoder_outputs": self._output_class(last_hidden_state=encoded)}
        return arguments if mask is None else arguments | {"attention_mask": mask}


def _join(parts: Sequence[Any]) -> Tensor:
    width = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, 0) * (part.ndim - 2) + (0, width - part.shape[1])) for part in parts])
