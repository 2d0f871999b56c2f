"""Sharing nodes' edges among Triton programs, so that no program has many, however the edges are spread.

A row of a program's tile walks one head of one node, and finishes that node. But a hub, which has more than two runs'
worth of edges, is left to the runs: the sorted edges are cut into equal runs, and the row of each one that begins among
a hub's edges walks those and leaves its sums in `carry`. `_graph_join` adds them up. Every sum has a fixed order, and
none needs an atomic.

A walk has two vectors of sums and two numbers, of which each pass uses some:

    pass       u                  v                    peak            total
    "forward"  weighted messages                       largest score   sum of the weights
    "targets"  see `_triton.py`   see `_triton.py`                     mean of the weights' gradients
    "sources"  gradient of src    gradient of value
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

VARYING = ["snapshots", "sources", "targets", "edges"]
"""Sizes for which Triton need not compile anew."""

LOWEST = tl.constexpr(-3.4028234663852886e38)
"""A finite peak to start from, so that subtracting it from a masked score of -inf gives no NaN."""

_T: TypeAlias = tl.tensor


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def load_row(x: _T, row: _T, d: _T, on: _T, D: tl.constexpr) -> Any:
    return tl.load(x + row * D + d, mask=on & (d < D), other=0.0).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _span(starts: _T, node: _T, on: _T, sources: _T, edges: _T, PASS: tl.constexpr) -> Any:
    """Where a node's edges start and end, among those of this pass's direction."""
    first_entry, before = starts + node, edges * 0
    if PASS != "sources":
        first_entry, before = first_entry + sources, edges
    return tl.load(first_entry, mask=on, other=0) - before, tl.load(first_entry + 1, mask=on, other=0) - before


@triton.jit  # type: ignore[untyped-decorator]
def _owner(nodes: _T, at: _T, on: _T, sources: _T, edges: _T, PASS: tl.constexpr) -> Any:
    if PASS == "sources":
        node = tl.load(nodes + at, mask=on, other=0)
    else:
        node = tl.load(nodes + edges + at, mask=on, other=0) - sources
    return node


@triton.jit  # type: ignore[untyped-decorator]
def place(
    starts: _T, nodes: _T, carry: _T, snapshots: _T, sources: _T, targets: _T, edges: _T, first: _T, stop: _T,
    PASS: tl.constexpr, H: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr,
) -> Any:
    """For each row: its snapshot, node and head, its first edge and their count, and whether it has work.

    Last comes its row of `carry`, or -1. `GROUP` neighbouring rows are heads of one node or run. Given `first` and
    `stop`, only nodes and runs that begin between them have work.
    """
    program, row = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    h, item = program % (H // GROUP) * GROUP + row % GROUP, program // (H // GROUP) * (ROWS // GROUP) + row // GROUP
    runs = edges * 0
    if carry is not None:
        runs = tl.cdiv(edges, RUN)
    items = runs + (sources if PASS == "sources" else targets)
    s, run = (item // items).to(tl.int64), item % items
    on, node, is_run, at = s < snapshots, run - runs, run < runs, run.to(tl.int64) * RUN
    if carry is not None:
        node = tl.where(is_run, _owner(nodes, at, on & is_run, sources, edges, PASS), node)
    start, end = _span(starts, node, on, sources, edges, PASS)
    begins = start
    if carry is not None:
        on, begins = on & ((end - start > 2 * RUN) == is_run), tl.where(is_run, at, start)
        # A hub's first run also takes the edges before it.
        start, end = tl.where(at - start < RUN, start, begins), tl.where(is_run, tl.minimum(at + RUN, end), end)
    if first is not None:
        on = on & (begins >= first) & (begins < stop)
    count = tl.where(on, end - start, 0).to(tl.int32)
    return s, node, h, start, count, on, tl.where(is_run, (s * runs + run) * H + h, -1)


@triton.jit  # type: ignore[untyped-decorator]
def raised(peak: _T, score: _T) -> Any:
    """A step of the online softmax: the new peak, and the factors of the sums so far and of what has this score."""
    new = tl.maximum(peak, score)
    return new, tl.exp(peak - new), tl.exp(score - new)


@triton.jit  # type: ignore[untyped-decorator]
def _finish(
    out: _T, extra: _T, row: _T, d: _T, on: _T, u: _T, v: _T, peak: _T, total: _T, PASS: tl.constexpr, D: tl.constexpr
) -> None:
    if PASS == "forward":
        divisor = tl.where(total == 0, 1.0, total)
        tl.store(out + row * D + d, u * (1 / divisor), mask=on & (d < D))
        tl.store(extra + 2 * row, peak, mask=on)
        tl.store(extra + 2 * row + 1, divisor, mask=on)
    elif PASS == "targets":
        tl.store(out + row * D + d, u - total * v, mask=on & (d < D))
        tl.store(extra + row, total, mask=on)
    else:
        tl.store(out + row * D + d, u, mask=on & (d < D))
        if extra is not None:
            tl.store(extra + row * D + d, v, mask=on & (d < D))


@triton.jit  # type: ignore[untyped-decorator]
def hand_in(
    out: _T, extra: _T, carry: _T, carried: _T, row: _T, run: _T, d: _T, on: _T, u: _T, v: _T, peak: _T, total: _T,
    PASS: tl.constexpr, D: tl.constexpr,
) -> None:
    """Finish the nodes' rows. Leave the runs' vectors in `carry`, and their numbers in `carried`."""
    _finish(out, extra, row, d, on & (run < 0), u, v, peak, total, PASS, D)
    if carry is not None:
        on = on & (run >= 0)
        tl.store(carry + 2 * run * D + d, u, mask=on & (d < D))
        if PASS != "forward" and extra is not None:
            tl.store(carry + (2 * run + 1) * D + d, v, mask=on & (d < D))
        tl.store(carried + 2 * run, peak, mask=on)
        tl.store(carried + 2 * run + 1, total, mask=on)


@triton.jit(do_not_specialize=VARYING)  # type: ignore[untyped-decorator]
def _graph_join(
    out: _T, extra: _T, carry: _T, carried: _T, starts: _T, nodes: _T, snapshots: _T, sources: _T, targets: _T,
    edges: _T, PASS: tl.constexpr, H: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Finishes some channels of one head of a hub, `ROWS` runs at a time.

    There are programs for every second run, of which each hub has one. Those of its first do the work.
    """
    program, blocks, pairs = tl.program_id(0), (D + COLUMNS - 1) // COLUMNS, tl.cdiv(edges, 2 * RUN)
    h, d = program // blocks % H, program % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    s, at = (program // blocks // H // pairs).to(tl.int64), (program // blocks // H % pairs).to(tl.int64) * 2 * RUN
    node = _owner(nodes, at, s < snapshots, sources, edges, PASS)
    start, end = _span(starts, node, s < snapshots, sources, edges, PASS)
    if (end - start > 2 * RUN) & (at - start < 2 * RUN):
        u, v = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        peak, total = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        low, high = tl.cdiv(start, RUN), tl.cdiv(end, RUN)
        while low < high:
            run = low + tl.arange(0, ROWS)[:, None]
            slot, on = (s * tl.cdiv(edges, RUN) + run) * H + h, run < high
            run_u, run_total = load_row(carry, 2 * slot, d, on, D), tl.load(carried + 2 * slot + 1, mask=on, other=0.0)
            if PASS == "forward":
                peak, old, new = raised(peak, tl.load(carried + 2 * slot, mask=on, other=LOWEST))
                u, total = u * old + run_u * new, total * old + run_total * new
            else:
                u, total = u + run_u, total + run_total
                if extra is not None:
                    v += load_row(carry, 2 * slot + 1, d, on, D)
            low += ROWS
        highest = tl.max(peak, 0)[None, :]
        if PASS == "forward":
            u, total = u * tl.exp(peak - highest), total * tl.exp(peak - highest)
        row = (s * (sources if PASS == "sources" else targets) + node) * H + h + tl.zeros((1, 1), tl.int64)
        sum_u, sum_v = tl.sum(u, 0)[None, :], tl.sum(v, 0)[None, :]
        _finish(out, extra, row, d, row >= 0, sum_u, sum_v, highest, tl.sum(total, 0)[None, :], PASS, D)
# fmt: on
