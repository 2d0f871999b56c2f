"""The back end that runs anywhere: one SDPA call for each bucket of sequences."""

import itertools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safeops.attention import _capped, _dense, _memo
from safeops.attention._buckets import Bucket, Buckets, arrange
from safeops.attention._request import Job, Request
from safeops.padding import SequenceLayout

BLOCK = 512
"""Queries in one piece of a call that needs a mask or explicit scores."""


def why_missing() -> None:
    return None


def why_not(request: Request) -> None:
    return None


def why_slower(request: Request) -> None:
    return None


def _buckets(queries: SequenceLayout, keys: SequenceLayout, request: Request) -> Buckets:
    """A CPU pays for padding and a GPU for launches, of which a mask or explicit scores take many."""
    is_one_launch = request.causal and queries is keys and request.window is None
    is_one_launch = is_one_launch and not (request.softcap or request.has_sinks)
    calls = None if request.device.type == "cpu" else 4 if is_one_launch else 2
    known = _memo.of(queries, keys)
    if calls not in known:
        known[calls] = arrange(queries, keys, calls)
    buckets: Buckets = known[calls]
    return buckets


def attend(job: Job) -> Tensor:
    q, k, v, sinks, queries, keys, request = job
    if _capped.serves(request):
        return _capped.attend(job)
    buckets = _buckets(queries, keys, request)
    columns = keys._rows.index(q.device) if request.window_spans_holes else None
    real = None
    if buckets.slots:
        query_slots, key_slots = buckets.slots
        q = query_slots.scatter(q, (query_slots.size,))
        k, v = (key_slots.scatter(x, (key_slots.size,)) for x in (k, v))
        columns = None if columns is None else key_slots.scatter(columns, (key_slots.size,))
        if any(_sees_padding(bucket, request) for bucket in buckets.shapes):
            real = key_slots.inverse(q.device) >= 0
    query_sizes = [bucket.rows * bucket.length for bucket in buckets.shapes]
    key_sizes = [bucket.rows * bucket.width for bucket in buckets.shapes]
    marks = ([None] * len(key_sizes) if x is None else _split(x, key_sizes) for x in (columns, real))
    parts = zip(buckets.shapes, _split(q, query_sizes), _split(k, key_sizes), _split(v, key_sizes), *marks, strict=True)
    outputs = []
    for bucket, *qkv, its_columns, its_real in parts:
        if bucket.length and not bucket.width:
            outputs.append(qkv[0].new_zeros(*qkv[0].shape[:2], qkv[2].shape[2]))
        elif bucket.length:
            q, k, v = (x.view(bucket.rows, -1, *x.shape[1:]).transpose(1, 2) for x in qkv)
            marked = its_real if _sees_padding(bucket, request) else None
            out = _attend_bucket(q, k, v, sinks, its_columns, marked, request)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
    out = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return buckets.slots[0].gather(out) if buckets.slots else out


def _sees_padding(bucket: Bucket, request: Request) -> bool:
    """Whether a real query could. Causality hides what follows it, unless holes put the columns out of order."""
    return bucket.pads_past or (bucket.pads_queries and (request.window_spans_holes or not request.causal))


def _split(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    # Not slices: the backward of each slice would allocate the whole tensor.
    return tuple(x.split(sizes)) if len(sizes) > 1 else (x,)


def _attend_bucket(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, columns: Tensor | None, real: Tensor | None, request: Request
) -> Tensor:
    """`columns` are the keys' own where they do not count up from 0, and `real` marks those that are not padding."""
    length, width = q.shape[2], k.shape[2]
    windowed = request.window is not None and (columns is not None or request.window < width)
    # Outside CUDA, SDPA with dropout holds all the scores.
    holds_scores = request.softcap or (request.dropout and q.device.type != "cuda")
    if not (windowed or holds_scores or real is not None or (request.causal and 1 < length < width)):
        return _dense.sdpa(q, k, v, sinks, None, request, causal=request.causal and length > 1)

    columns = torch.arange(width, device=q.device)[None] if columns is None else columns.view(len(q), width)
    real = None if real is None else real.view(len(q), width)
    rows = _block_rows(q, width, columns, real, request, bool(holds_scores))
    if length <= rows:
        return _attend_block(q, sinks, columns, real, width - length, 0, request, k, v)
    # Each block reads only the keys in its reach and is recomputed in the backward, so memory stays linear.
    k_blocks, v_blocks = k.split(rows, 2), v.split(rows, 2)
    left, right = request.window_size
    outputs = []
    for start, q_block in zip(itertools.count(width - length, rows), q.split(rows, 2)):
        low = 0 if left < 0 else max(start - left, 0) // rows
        reach = slice(low, None if right < 0 else (start + rows - 1 + right) // rows + 1)
        keys_and_values = (*k_blocks[reach], *v_blocks[reach])
        block = (q_block, sinks, columns, real, start, low * rows, request)
        if request.is_transformed:  # torch.func cannot recompute.
            outputs.append(_attend_block(*block, *keys_and_values))
        else:
            outputs.append(checkpoint(_attend_block, *block, *keys_and_values, use_reentrant=False))
    return torch.cat(outputs, 2)


def _block_rows(q: Tensor, width: int, columns: Tensor, real: Tensor | None, request: Request, has_scores: bool) -> int:
    """On a GPU, more queries than `BLOCK` for as long as their mask or scores are too few to outlast the launches."""
    if not (has_scores or request.causal or request.window is not None):
        return int(q.shape[2])  # The mask has one row for all queries.
    copies = q.shape[:2].numel() if has_scores else len(columns if real is None else real)
    return BLOCK if q.is_cpu else max(BLOCK, 16 * BLOCK**2 // (copies * width))


def _attend_block(
    q: Tensor,
    sinks: Tensor | None,
    columns: Tensor,
    real: Tensor | None,
    query_start: int,
    key_start: int,
    request: Request,
    *blocks: Tensor,
) -> Tensor:
    """`blocks` are the keys' and then the values'. In lists they would stay alive under a layer's checkpointing."""
    count = len(blocks) // 2
    k, v = (torch.cat(side, 2) if count > 1 else side[0] for side in (blocks[:count], blocks[count:]))
    asking, seen = slice(query_start, query_start + q.shape[2]), slice(key_start, key_start + k.shape[2])
    mask = None
    if request.causal or request.window is not None:
        mask = _dense.band(columns[:, asking], columns[:, seen], request)
        # A padded query keeps the padded keys, its own among them, so that its softmax is finite.
        mask = mask if real is None else mask & (real[:, None, seen] >= real[:, asking, None])
    elif real is not None:  # So does a sequence with no keys, whose values are all 0.
        mask = (real >= real.any(1, keepdim=True))[:, None]
    return _dense.attend(q, k, v, sinks, None if mask is None else mask[:, None], request)
