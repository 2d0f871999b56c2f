"""What all descendants of FlashAttention 2 share: their limits, and the way to describe sequences to them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from safeops._core.backends import capability_of
from safeops.attention import _dense, _sinks
from safeops.attention._request import MAX_SEQUENCES, Job, Request
from safeops.padding import SequenceLayout

DTYPES = (torch.float16, torch.bfloat16)

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int], Tensor | tuple[Tensor, ...]]
"""Takes q, k and v, the cumulative lengths of queries and of keys, and an upper bound on a length of each.

Gives the output, or a tuple that starts with it. For sinks the [H, T] log-sum-exp must come next.
"""


def why_not(request: Request) -> str | None:
    capability = capability_of(request.device)
    if capability is None:
        return f"it needs a CUDA device, and the input is on {request.device}"
    if capability < (8, 0):
        return "it needs an Ampere or newer GPU"
    if request.dtype not in DTYPES:
        return f"it needs float16 or bfloat16, and the input is {request.dtype}"
    if request.head_size > 256 or request.head_size % 8:
        return f"it needs a head size that is a multiple of 8 up to 256, not {request.head_size}"
    if request.head_size > 192 and request.dropout:
        return "it has no dropout at head sizes above 192"
    if request.is_transformed:
        return "the transforms of torch.func cannot follow it"
    if request.window_spans_holes:
        return "it cannot count a window across holes in a row"
    if request.query_elements >= 2**31:
        return "its backward counts query elements in int32"
    return None


def why_slower(request: Request) -> str | None:
    """SDPA has FlashAttention 2's kernel too, and prefers cuDNN's where that is faster.

    But cuDNN plans anew for each length, which a model that came with a flash kernel never waits for.
    """
    is_slower = request.is_rectangular and not request.model_kernel
    return "on sequences of one length SDPA is at least as fast" if is_slower else None


def run(kernel: Kernel, job: Job) -> Tensor:
    q, k, v, sinks, queries, keys, _ = job
    size = v.shape[2]
    q, k, v = (_dense.widen(x, max(q.shape[2], size)).contiguous() for x in (q, k, v))
    if len(queries.lengths) <= MAX_SEQUENCES:
        return _dense.narrow(_launch(kernel, sinks, q, k, v, queries, keys), size)
    query_parts, key_parts = _parts(queries, q.device), _parts(keys, q.device)
    pairs = ((q, query_parts), (k, key_parts), (v, key_parts))
    pieces = zip(
        *(x.split([part.num_tokens for part in parts]) for x, parts in pairs), query_parts, key_parts, strict=True
    )
    return _dense.narrow(torch.cat([_launch(kernel, sinks, *piece) for piece in pieces if len(piece[0])]), size)


def _parts(layout: SequenceLayout, device: torch.device) -> list[SequenceLayout]:
    cuts = range(MAX_SEQUENCES, len(layout.lengths), MAX_SEQUENCES)
    return [SequenceLayout(lengths, None, device) for lengths in np.split(np.array(layout.lengths), cuts)]


def _launch(
    kernel: Kernel, sinks: Tensor | None, q: Tensor, k: Tensor, v: Tensor, queries: SequenceLayout, keys: SequenceLayout
) -> Tensor:
    longest = queries.max_seqlen
    if longest == 1 and (len(q) < len(queries.lengths) or sinks is not None):
        # At 1, the kernels reshape grouped heads, and the log-sum-exp, as if every sequence had a query.
        longest = 2
    inputs = q, k, v, queries._cu_seqlens_on(q.device), keys._cu_seqlens_on(q.device), longest, keys.max_seqlen
    if sinks is not None:
        return _sinks.attend(lambda: kernel(*inputs), sinks)
    out = kernel(*inputs)
    return out[0] if isinstance(out, tuple) else out
