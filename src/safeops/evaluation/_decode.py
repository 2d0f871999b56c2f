"""New tokens for a batch of prompts: our greedy loop where it is exact, and generate() for all else."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from safeops._core.checks import Array, upload
from safeops._core.seeding import seeded
from safeops.evaluation import _matmul
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options


def decode(
    options: Options, prompts: Sequence[Array], seed: int, tokenizer: Any, more: bool
) -> Sequence[list[int] | None]:
    """Each row's new tokens, through its end token if it reached one. `seed` serves a sampled row.

    If `more` batches follow, the last few rows may be left unfinished, as None. Every step reads all the
    weights, so they cost less started again in that batch than finished alone.
    """
    if options.is_plain_greedy:
        with _matmul.for_few_rows(options.model.module):
            return _greedy(options, prompts, len(prompts) // 16 if more else 0)
    model = options.model
    ids, mask = model.pad(prompts, options.pad, left=not model.is_seq2seq)
    limit = options.limit(len(prompts[0]))
    arguments = {**options.given, "pad_token_id": options.pad, "max_new_tokens": limit}
    if model.is_sharded:
        arguments["synced_gpus"] = False  # Lockstep does that, also between batches.
    if "max_length" in options.active:
        arguments["max_length"] = None
    if "stop_strings" in options.active:
        arguments["tokenizer"] = tokenizer
    devices = (p.device for p in model.module.parameters())
    with seeded(seed, devices) if options.samples else contextlib.nullcontext():
        sequences = model.module.generate(input_ids=ids, attention_mask=mask, **arguments)
    rows = sequences[:, 1 if model.is_seq2seq else ids.shape[1] :].tolist()
    return [row[: next((n + 1 for n, token in enumerate(row) if token in options.eos), None)] for row in rows]


def _greedy(options: Options, prompts: Sequence[Array], may_leave: int) -> list[list[int] | None]:
    """Greedy decoding that drops finished rows from the batch and its cache."""
    model = options.model
    ids, mask = model.pad(prompts, options.pad, left=not model.is_seq2seq)
    fixed: dict[str, Any] = {"use_cache": True, "return_dict": True}
    if "logits_to_keep" in model.parameters:
        fixed["logits_to_keep"] = 1
    if model.is_seq2seq:
        encoded = _encode(model, ids, mask, [len(prompt) for prompt in prompts])
        ids = ids.new_full((len(ids), 1), options.start)
    else:
        positions = (mask.cumsum(1) - 1).clamp(min=0)

    limits = np.array([options.limit(len(prompt)) for prompt in prompts])
    outputs: list[list[int]] = [[] for _ in prompts]
    rows, going, cache = np.arange(len(prompts)), np.ones(len(prompts), dtype=bool), None
    for count in itertools.count(1):
        if model.is_seq2seq:
            step = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}
        else:
            step = {"input_ids": ids, "position_ids": positions}
        result = model.module(attention_mask=mask, **step, **fixed, **{model.cache_name: cache})
        cache, ids = result[model.cache_name], result["logits"][:, -1].max(-1, keepdim=True).indices.to(mask.device)
        del result
        for slot, token in enumerate(ids[:, 0].tolist()):
            if going[slot]:
                row = rows[slot]
                outputs[row].append(token)
                going[slot] = token not in options.eos and count < limits[row]
        if going.sum() <= may_leave:
            break
        # Dropping rows copies the cache, so it waits for several, unless one would run off its context.
        if count >= limits[rows].min() or (~going).sum() * 8 >= len(going):
            keep = upload(np.flatnonzero(going), mask.device)
            rows, going = rows[going], going[going]
            ids, mask, cache = ids[keep], mask[keep], _select(cache, keep)
            if model.is_seq2seq:
                encoded = encoded[keep.to(encoded.device)]
            else:
                positions = positions[keep]
        if not model.is_seq2seq:
            mask, positions = torch.nn.functional.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
    left = set(rows[going].tolist())
    return [None if row in left else own for row, own in enumerate(outputs)]


def _encode(model: Model, ids: Tensor, mask: Tensor, lengths: list[int]) -> Tensor:
    """Decoding wants many rows at once. On a CPU the encoder does not, so it gets parts with little padding."""
    height = max(1024 // ids.shape[1], 1) if model.device.type == "cpu" else len(ids)
    parts = []
    for start in range(0, len(ids), height):
        part = slice(start, start + height), slice(max(lengths[start : start + height]))
        states = model.core.get_encoder()(input_ids=ids[part], attention_mask=mask[part], return_dict=True)[0]
        parts.append(torch.nn.functional.pad(states, (0, 0, 0, ids.shape[1] - states.shape[1])))
    return torch.cat(parts)


def _select(cache: Any, keep: Tensor) -> Any:
    if isinstance(cache, Tensor):
        return cache[keep.to(cache.device)]
    if isinstance(cache, tuple):
        return tuple(_select(part, keep) for part in cache)
    cache.reorder_cache(keep)
    return cache
