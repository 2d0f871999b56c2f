"""Calling the model on a batch: a prefill, then one step for each token."""

import inspect
from collections.abc import Iterator, Sequence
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


def _parts(model: Model, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """Rows come sorted by length."""
    start = 0
    for end, row in enumerate(rows if model.device.type == "cpu" else ()):
        if end > start and (end + 1 - start) * (row.length + row.media_cost) > _PART:
            yield rows[start:end]
            start = end
    yield rows[start:]


class _Batch:
    def __init__(self, options: Options, module: Any) -> None:
        self.options, self.model, self.module = options, options.model, module
        self.cache: Any = None
        self._fixed: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in self.model.parameters:
            self._fixed["logits_to_keep"] = 1

    def _call(self, inputs: dict[str, Any], cache: Any = None) -> tuple[Tensor, Any]:
        name = self.model.cache_name
        result = self.module(**inputs, **self._fixed, **{name: cache})
        logits = result["logits"]
        # A view would keep the logits of every position of a prompt.
        return logits[:, -1].to(self.model.device, copy=logits.shape[1] > 1), result[name]

    def _prefill(self, parts: Iterator[dict[str, Any]]) -> Tensor:
        logits, own = zip(*map(self._call, parts), strict=True)
        self.cache = caches.joined(own) if caches.can_join(self.model, own[0]) else own[0]
        if self.model.device.type != "cpu":
            caches.spare_mask_checks(self.model, self.cache)
        return torch.cat(logits)

    def _step(self, inputs: dict[str, Any]) -> Tensor:
        logits, self.cache = self._call(inputs, self.cache)
        return logits


class DecoderOnly(_Batch):
    def prefill(self, rows: Sequence[Row]) -> Tensor:
        model = self.model
        parts = _parts(model, rows) if caches.all_layers_join(model) else [rows]
        logits = self._prefill(map(self._prompts, parts))
        self.mask = upload(pad([np.ones(row.length, np.int64) for row in rows], 0, left=True), model.device)
        self.positions = self.mask.sum(1, keepdim=True) - 1
        return logits

    def _prompts(self, rows: Sequence[Row]) -> dict[str, Any]:
        inputs = collate(rows, self.model, self.options.pad, left=True)
        return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}

    def step(self, tokens: Tensor) -> Tensor:
        self.mask, self.positions = F.pad(self.mask, (0, 1), value=1), self.positions + 1
        return self._step({"input_ids": tokens[:, None], "attention_mask": self.mask, "position_ids": self.positions})

    def keep(self, order: Array) -> None:
        moves = caches.Moves(order, self.model.device)
        self.mask, self.positions = moves.copy(self.mask), moves.copy(self.positions)
        self.cache = caches.keep(self.cache, moves)


class EncoderDecoder(_Batch):
    def prefill(self, rows: Sequence[Row]) -> Tensor:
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
        logits = self._prefill(map(self._arguments, ids.split([len(own) for own in states]), states, masks))
        if self.mask is not None:
            self.mask = self._ready(self.mask)
        return logits

    def _ready(self, mask: Tensor) -> Tensor:
        """The mask as attention takes it. The model would make that at every step, and on a GPU wait to check it."""
        if not generation.takes_ready_encoder_mask(self.model.core):
            return mask
        return mask[:, None, None].bool().to(self.encoded.device)

    def step(self, tokens: Tensor) -> Tensor:
        return self._step(self._arguments(tokens[:, None], self.encoded, self.mask))

    def keep(self, order: Array) -> None:
        moves = caches.Moves(order, self.model.device)
        self.encoded, self.cache = moves.in_place(self.encoded), caches.keep(self.cache, moves)
        self.mask = None if self.mask is None else moves.copy(self.mask)

    def _arguments(self, ids: Tensor, encoded: Tensor, mask: Tensor | None) -> dict[str, Any]:
        arguments = {"decoder_input_ids": ids, "encoder_outputs": self._output_class(last_hidden_state=encoded)}
        return arguments if mask is None else arguments | {"attention_mask": mask}


def _join(parts: Sequence[Any]) -> Tensor:
    width = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, 0) * (part.ndim - 2) + (0, width - part.shape[1])) for part in parts])
