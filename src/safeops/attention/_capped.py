"""The way to the kernel for soft caps, which SDPA lacks. Without it, long rows take many blocks of explicit scores."""

import numpy as np
import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.checks import Array, upload
from safeops.attention import _dense, _memo
from safeops.attention._request import Job, Request
from safeops.padding import SequenceLayout


def serves(request: Request) -> bool:
    """Only with tensor cores, which Triton uses from Ampere on. Elsewhere cuBLAS makes the scores faster."""
    if not request.softcap or request.dropout or request.head_size > 256:
        return False
    capability = backends.capability_of(request.device) or (0, 0)
    if request.dtype not in (torch.float16, torch.bfloat16) or capability < (8, 0):
        return False
    return backends.use_kernel("auto", request.device, request.dtype)


def attend(job: Job) -> Tensor:
    from safeops_kernels.capped_attention import capped_attention, tile_rows

    q, k, v, sinks, queries, keys, request = job
    known = _memo.of(queries, keys)
    rows = tile_rows(request.head_size)
    if (key := (q.device, request.causal, request.window, rows)) not in known:
        keys_of = _keys_of(queries, keys, request)
        queries_of = [np.searchsorted(bound, np.arange(len(k)), side="right") for bound in keys_of[::-1]]
        tables = _tiles(queries, rows), np.stack(keys_of, 1), _tiles(keys, rows), np.stack(queries_of, 1)
        known[key] = [upload(table.astype(np.int32), q.device) for table in tables]
    wide = (_dense.widen(x, request.head_size) for x in (q, k, v))
    out, _ = capped_attention(*wide, sinks, known[key], _dense.scale_of(q, request), request.softcap)
    return _dense.narrow(out, v.shape[2])


def _keys_of(queries: SequenceLayout, keys: SequenceLayout, request: Request) -> list[Array]:
    """For each query, the first key that it sees and the end of those keys."""
    low, high = (np.repeat(bound, queries.lengths) for bound in (keys._offsets[:-1], keys._offsets[1:]))
    diagonal = np.arange(queries.num_tokens) + high - np.repeat(queries._offsets[1:], queries.lengths)
    if request.window is not None:
        columns = keys._rows.rows
        low = np.maximum(low, np.searchsorted(columns, columns[diagonal] - request.window, side="right"))
        high = np.minimum(high, np.searchsorted(columns, columns[diagonal] + request.window))
    return [low, diagonal + 1 if request.causal else high]


def _tiles(layout: SequenceLayout, rows: int) -> Array:
    """Where each tile starts, and where the last one ends. Every sequence starts a new one."""
    within = np.arange(layout.num_tokens) - np.repeat(layout._offsets[:-1], layout.lengths)
    return np.append(np.flatnonzero(within % rows == 0), layout.num_tokens)
