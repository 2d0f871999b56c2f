"""Sums over each node's edges in Triton, at a cost that does not depend on how the edges are spread over the nodes.

Edges are sorted by a key, the row of `out` that they add to, and cut into runs of equal length. A kernel walks each
run. It writes a node's sum to `out` if the node's edges begin in that run, and otherwise to the run's place in
`carry`. `_join` then adds the carries to `out` as a tree. Every sum has a fixed order, and none needs an atomic.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch

RUN = 16
"""Edges in a run."""
FAN_IN = 32
"""Carries that one pass of `_join` adds into one."""

VARYING = ["snapshots", "nodes", "edges", "heads", "first", "stop"]
"""Sizes for which Triton need not compile anew."""

_T: TypeAlias = tl.tensor


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def place(
    keys: _T, snapshots: _T, heads: _T, first: _T, stop: _T, D: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr,
) -> Any:
    """A program's tile, whose rows are runs of any snapshot and whose columns are channels `d` of head `h`.

    For each row: its number, its snapshot, where its edges start and end, and the key of the edge before them.
    """
    program, blocks, runs = tl.program_id(0), (D + COLUMNS - 1) // COLUMNS, tl.cdiv(stop - first, RUN)
    h, d = program // blocks % heads, program % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = program // blocks // heads * ROWS + tl.arange(0, ROWS)[:, None]
    s, start = row // runs, first + (row % runs).to(tl.int64) * RUN
    end = tl.where(s < snapshots, tl.minimum(start + RUN, stop), 0)
    before = tl.load(keys + start - 1, mask=(start > 0) & (start < end), other=-1)
    return row.to(tl.int64), s.to(tl.int64), start, end, before, h, d


@triton.jit  # type: ignore[untyped-decorator]
def hand_in(
    total: _T, carried: _T, keys: _T, e: _T, end: _T, before: _T, out: _T, width: _T, inside: _T, EMPTY: tl.constexpr
) -> Any:
    """Move the sums that edge `e` ends to `out`, which points at the snapshot's first row, or to `carried`."""
    key = tl.load(keys + e, mask=e < end, other=-1)
    ends = key != tl.load(keys + e + 1, mask=e + 1 < end, other=-1)
    tl.store(out + key.to(tl.int64) * width, total, mask=(ends & (key >= 0) & (key != before)) & inside)
    return tl.where(ends, EMPTY, total), tl.where(key == before, total, carried)


@triton.jit  # type: ignore[untyped-decorator]
def store_carry(carry: _T, carried: _T, keys: _T, start: _T, before: _T, inside: _T) -> None:
    continues = tl.load(keys + start, mask=before >= 0, other=-2) == before
    tl.store(carry, carried, mask=continues & inside)


@triton.jit  # type: ignore[untyped-decorator]
def _combine(a: _T, b: _T, MAX: tl.constexpr) -> Any:
    return tl.maximum(a, b) if MAX else a + b


@triton.jit(do_not_specialize=VARYING)  # type: ignore[untyped-decorator]
def _gatv2_reduce(
    out: _T, carry: _T, keys: _T, snapshots: _T, nodes: _T, heads: _T, first: _T, stop: _T, values: _T, edges: _T,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr, MAX: tl.constexpr,
    EMPTY: tl.constexpr,
) -> None:
    row, s, start, end, before, _, d = place(keys, snapshots, 1, first, stop, D, ROWS, COLUMNS, RUN)
    total, carried = tl.full((ROWS, COLUMNS), EMPTY, tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(RUN):
        e = start + step
        value = tl.load(values + (s * edges + e) * D + d, mask=(e < end) & (d < D), other=EMPTY)
        total = _combine(total, value.to(tl.float32), MAX)
        total, carried = hand_in(total, carried, keys, e, end, before, out + s * nodes * D + d, D, d < D, EMPTY)
    store_carry(carry + row * D + d, carried, keys, start, before, d < D)


@triton.jit(do_not_specialize=[*VARYING, "stride", "span"])  # type: ignore[untyped-decorator]
def _gatv2_join(
    out: _T, carry: _T, keys: _T, snapshots: _T, nodes: _T, first: _T, stop: _T, stride: _T, span: _T,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr, MAX: tl.constexpr,
    EMPTY: tl.constexpr,
) -> None:
    """One level of the tree. Before it, a node's sums are in its first carry and at the multiples of `stride`.

    After it they are in the first carry and at the multiples of `span`, or in `out` if `span` covers every run.
    """
    row, s, start, end, before, _, d = place(keys, snapshots, 1, first, stop, D, ROWS, COLUMNS, RUN)
    run, runs = ((start - first) // RUN).to(tl.int32), tl.cdiv(stop - first, RUN)
    key = tl.load(keys + start, mask=start < end, other=-1)
    earlier = tl.load(keys + start - RUN - 1, mask=(start < end) & (run > 0) & (start > RUN), other=-1)
    leads = (key >= 0) & (key == before) & ((key != earlier) | (run % span == 0))
    other, limit = (run // stride + 1) * stride, tl.where(leads, tl.minimum((run // span + 1) * span, runs), 0)
    total = tl.load(carry + row * D + d, mask=leads & (d < D), other=EMPTY)
    more = tl.load(keys + first + other * RUN, mask=other < limit, other=-2) == key
    while tl.max(more.to(tl.int32)) > 0:
        total = _combine(total, tl.load(carry + (s * runs + other) * D + d, mask=more & (d < D), other=EMPTY), MAX)
        other += stride
        more = tl.load(keys + first + other * RUN, mask=other < limit, other=-2) == key
    if span < runs:
        tl.store(carry + row * D + d, total, mask=leads & (d < D))
    else:
        own = out + (s * nodes + key) * D + d
        total = _combine(total, tl.load(own, mask=leads & (d < D), other=EMPTY).to(tl.float32), MAX)
        tl.store(own, total, mask=leads & (d < D))
# fmt: on


def tile(size: int) -> tuple[int, int]:
    """Rows and columns for heads of `size`: eight values a thread, and a row within one warp.

    With fewer rows than threads, Triton loads a row's indices in each thread that needs them, not through shared
    memory. With more values than threads, no value is in two threads, so a kernel may overwrite what it has read.
    """
    columns = min(max(triton.next_power_of_2(size), 4), 128)
    return min(8 * _launch.THREADS // columns, 64), columns


def blocks(snapshots: int, edges: range, size: int) -> int:
    """The tiles that cover these runs, in one block of columns."""
    return int(triton.cdiv(snapshots * triton.cdiv(len(edges), RUN), tile(size)[0]))


def launch(kernel: Any, programs: int, size: int, *args: Any, **constants: object) -> None:
    rows, columns = tile(size)
    # Left to itself, ptxas spills a few bytes to fit one more block on a multiprocessor.
    registers = {} if torch.version.hip else {"maxnreg": 255}
    _launch.launch(
        kernel, programs, args[0].device, *args, D=size, ROWS=rows, COLUMNS=columns, **constants, **registers
    )


def split(edges: int, length: int) -> Iterator[range]:
    """Ranges of about `length` edges, in whole runs."""
    length = max(length // RUN, 1) * RUN
    return (range(first, min(first + length, edges)) for first in range(0, edges, length))


def _mode(maximum: bool) -> dict[str, object]:
    # A finite maximum, so that subtracting it from a masked score of -inf gives no NaN.
    return {"MAX": maximum, "EMPTY": torch.finfo(torch.float32).min if maximum else 0.0}


def walk(
    kernel: Any, out: Tensor, keys: Tensor, edges: range, *args: object, maximum: bool = False, **constants: object
) -> None:
    """Sum `kernel`'s terms for `edges` into the [S, N, H, D] `out`, after those of all earlier edges.

    Edges with a negative key add nowhere, and rows that no edge names are not written.
    """
    snapshots, nodes, heads, size = out.shape
    runs = triton.cdiv(len(edges), RUN)
    carry = _launch.allocate(out, snapshots, runs, heads, size, dtype=torch.float32)
    common = out, carry, keys, snapshots, nodes

    def programs(width: int) -> int:
        return blocks(snapshots, edges, width) * int(triton.cdiv(width, tile(width)[1]))

    launch(kernel, programs(size) * heads, size, *common, heads, edges.start, edges.stop, *args, RUN=RUN, **constants)
    stride, is_joined = 1, edges.stop <= RUN
    while not is_joined:
        level = edges.start, edges.stop, stride, stride * FAN_IN
        launch(_gatv2_join, programs(heads * size), heads * size, *common, *level, RUN=RUN, **_mode(maximum))
        stride *= FAN_IN
        is_joined = stride >= runs


def reduce(values: Tensor, keys: Tensor, out: Tensor, maximum: bool = False) -> Tensor:
    """The sums or maxima of dense [S, E, C] `values`, in the rows of the [S, N, C] `out` that have edges."""
    edges = range(len(keys))
    walk(_gatv2_reduce, out[:, :, None], keys, edges, values, len(keys), maximum=maximum, **_mode(maximum))
    return out
