"""The back end that runs anywhere: one SDPA call for each group of equally long sequences."""

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safeops._checks import Array
from safeops.attention import _dense
from safeops.attention._request import Request
from safeops.padding import SequenceLayout
from safeops.padding._rows import RowIndex

BLOCK = 512
"""Queries in one piece of a call that needs a mask or explicit scores."""


@dataclass(frozen=True)
class _Groups:
    shapes: list[tuple[int, int, int]]
    """Sequences, queries and keys of each group."""
    order: tuple[RowIndex, RowIndex] | None
    """The order of query and key tokens that makes each group contiguous, if they need one."""


# Every layer asks for the same groups. Layouts never change, so their identity is a sound key.
_GROUPS: weakref.WeakKeyDictionary[SequenceLayout, weakref.WeakKeyDictionary[SequenceLayout, _Groups]]
_GROUPS = weakref.WeakKeyDictionary()


def _runs(pairs: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    return [(len(list(run)), *pair) for pair, run in itertools.groupby(pairs)]


def _token_order(rank: Array, layout: SequenceLayout) -> RowIndex:
    return RowIndex(np.argsort(np.repeat(rank, layout.lengths), kind="stable"), layout.num_tokens)


def _groups(queries: SequenceLayout, keys: SequenceLayout) -> _Groups:
    known = _GROUPS.setdefault(queries, weakref.WeakKeyDictionary())
    if keys not in known:
        pairs = [pair for pair in zip(queries.lengths, keys.lengths, strict=True) if any(pair)]
        in_place, by_length = _runs(pairs), _runs(sorted(pairs))
        # Sorting copies q, k, v and the output, which pays only if it saves many calls.
        if len(in_place) <= 2 * len(by_length) + 8:
            known[keys] = _Groups(in_place, None)
        else:
            rank = np.array(queries.lengths) * (keys.max_seqlen + 1) + keys.lengths
            known[keys] = _Groups(by_length, (_token_order(rank, queries), _token_order(rank, keys)))
    return known[keys]


def why_missing() -> None:
    return None


def why_not(request: Request) -> None:
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, queries: SequenceLayout, keys: SequenceLayout, request: Request) -> Tensor:
    groups = _groups(queries, keys)
    columns = keys._rows.index(q.device) if request.window_spans_holes else None
    if groups.order:
        query_order, key_order = groups.order
        q, k, v = query_order.gather(q), key_order.gather(k), key_order.gather(v)
        columns = None if columns is None else key_order.gather(columns)
    query_sizes = [count * length for count, length, _ in groups.shapes]
    key_sizes = [count * length for count, _, length in groups.shapes]
    parts = zip(
        groups.shapes,
        _split(q, query_sizes),
        _split(k, key_sizes),
        _split(v, key_sizes),
        [None] * len(key_sizes) if columns is None else columns.split(key_sizes),
        strict=True,
    )
    outputs = []
    for (count, length, _), q_part, k_part, v_part, own_columns in parts:
        if length:
            batched = [x.unflatten(0, (count, -1)).transpose(1, 2) for x in (q_part, k_part, v_part)]
            out = _attend_group(batched[0], batched[1], batched[2], own_columns, request)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
    out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return groups.order[0].scatter(out, (len(out),)) if groups.order else out


def _split(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    # Not slices: the backward of each slice would allocate the whole tensor.
    return tuple(x.split(sizes)) if len(sizes) > 1 else (x,)


def _attend_group(q: Tensor, k: Tensor, v: Tensor, columns: Tensor | None, request: Request) -> Tensor:
    length, width = q.shape[2], k.shape[2]
    windowed = request.window is not None and (columns is not None or request.window < width)
    # Outside CUDA, SDPA with dropout holds all the scores.
    holds_scores = request.softcap or (request.dropout and q.device.type != "cuda")
    if not (windowed or holds_scores or (request.causal and 1 < length < width)):
        return _dense.sdpa(q, k, v, None, request, causal=request.causal and length > 1)

    columns = torch.arange(width, device=q.device)[None] if columns is None else columns.view(len(q), width)
    if length <= BLOCK:
        return _attend_block(q, [k], [v], columns, width - length, 0, request)
    # Each block reads only the keys in its reach and is recomputed in the backward, so memory stays linear.
    k_blocks, v_blocks = k.split(BLOCK, 2), v.split(BLOCK, 2)
    left, right = request.window_size
    outputs = []
    for start, q_block in zip(itertools.count(width - length, BLOCK), q.split(BLOCK, 2)):
        low = 0 if left < 0 else max(start - left, 0) // BLOCK
        reach = slice(low, None if right < 0 else (start + BLOCK - 1 + right) // BLOCK + 1)
        block = (q_block, k_blocks[reach], v_blocks[reach], columns, start, low * BLOCK, request)
        outputs.append(checkpoint(_attend_block, *block, use_reentrant=False))
    return torch.cat(outputs, 2)


def _attend_block(
    q: Tensor,
    k_blocks: list[Tensor],
    v_blocks: list[Tensor],
    columns: Tensor,
    query_start: int,
    key_start: int,
    request: Request,
) -> Tensor:
    k, v = (torch.cat(blocks, 2) if len(blocks) > 1 else blocks[0] for blocks in (k_blocks, v_blocks))
    mask = None
    if request.causal or request.window is not None:
        own, seen = columns.narrow(1, query_start, q.shape[2]), columns.narrow(1, key_start, k.shape[2])
        mask = _dense.band(own, seen, request)[:, None]
    return _dense.attend(q, k, v, mask, request)
