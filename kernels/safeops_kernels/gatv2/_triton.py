"""GATv2's Triton kernels. Each takes edges `first` to `stop` of every snapshot, and gives every edge the same work.

`src`, `dst` and `grad` are dense [S, rows, H, D], and `slots` is each edge's row of `dst`, or -1 if it has none.
`projected` holds the projected features of these edges alone, with `projected_stride` edges between snapshots.
An edge whose factor is 0 is not read, so that a masked edge passes on no NaN.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

from safeops_kernels.gatv2 import _runs
from safeops_kernels.gatv2._runs import hand_in, place, store_carry

_T: TypeAlias = tl.tensor
_VARYING = [*_runs.VARYING, "sources", "targets", "grad_heads", "projected_stride", "live_stride"]


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def _load(x: _T, row: _T, heads: _T, h: _T, d: _T, on: _T, D: tl.constexpr) -> Any:
    return tl.load(x + (row * heads + h) * D + d, mask=on & (d < D), other=0.0).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _score_input(
    src: _T, dst: _T, projected: _T, src_row: _T, dst_row: _T, edge_row: _T, heads: _T, h: _T, d: _T, on: _T,
    D: tl.constexpr, FEATURES: tl.constexpr,
) -> Any:
    z = _load(src, src_row, heads, h, d, on, D) + _load(dst, dst_row, heads, h, d, on, D)
    if FEATURES:
        z += _load(projected, edge_row, heads, h, d, on, D)
    return z


@triton.jit  # type: ignore[untyped-decorator]
def _edges(snapshots: _T, first: _T, stop: _T, ROWS: tl.constexpr) -> Any:
    """For a tile whose rows are single edges: each one's snapshot and edge, and whether it exists."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    s, e = row // (stop - first), first + row % (stop - first)
    return s.to(tl.int64), e.to(tl.int64), s < snapshots


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_score(
    scores: _T, snapshots: _T, heads: _T, first: _T, stop: _T, live: _T, live_stride: _T, src: _T, dst: _T, att: _T,
    source: _T, slots: _T, sources: _T, targets: _T, edges: _T, slope: _T, projected: _T, projected_stride: _T,
    D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FEATURES: tl.constexpr, MASKED: tl.constexpr,
) -> None:
    s, e, inside = _edges(snapshots, first, stop, ROWS)
    is_live = inside
    if MASKED:
        is_live = tl.load(live + s * live_stride + e, mask=inside, other=0) != 0
    j, slot = tl.load(source + e), tl.load(slots + e)
    src_row, dst_row, edge_row = s * sources + j, s * targets + slot, s * projected_stride + e - first
    on = is_live & (slot >= 0)
    h = 0
    while h < heads:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, D, COLUMNS):
            d = column + tl.arange(0, COLUMNS)[None, :]
            z = _score_input(src, dst, projected, src_row, dst_row, edge_row, heads, h, d, on, D, FEATURES)
            a = _load(att, 0 * e, heads, h, d, on, D)  # By every row: a single row would pass through shared memory.
            total += a * tl.where(z > 0, z, slope * z)
        score = tl.where(is_live, tl.sum(total, 1)[:, None], -float("inf"))
        tl.store(scores + (s * edges + e) * heads + h, score, mask=inside)
        h += 1


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_send(
    out: _T, carry: _T, target: _T, snapshots: _T, nodes: _T, heads: _T, first: _T, stop: _T, shares: _T, src: _T,
    source: _T, sources: _T, edges: _T, D: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RUN: tl.constexpr, GROUP: tl.constexpr,
) -> None:
    """Each of the `heads` of `out` sums `GROUP` heads of `src`."""
    row, s, start, end, before, h, d = place(target, snapshots, heads, first, stop, D, ROWS, COLUMNS, RUN)
    own_out, carried = out + (s * nodes * heads + h) * D + d, tl.zeros((ROWS, COLUMNS), tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(RUN):
        e = start + step
        j = tl.load(source + e, mask=e < end, other=0)
        for member in range(GROUP):
            share = tl.load(shares + ((s * edges + e) * heads + h) * GROUP + member, mask=e < end, other=0.0)
            total += share * _load(src, s * sources + j, heads * GROUP, h * GROUP + member, d, share != 0, D)
        total, carried = hand_in(total, carried, target, e, end, before, own_out, heads * D, d < D, 0.0)
    store_carry(carry + (row * heads + h) * D + d, carried, target, start, before, d < D)


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_pull(
    pulls: _T, snapshots: _T, heads: _T, first: _T, stop: _T, shares: _T, grad: _T, grad_heads: _T, src: _T,
    source: _T, target: _T, sources: _T, nodes: _T, edges: _T, D: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each share times its gradient."""
    s, e, inside = _edges(snapshots, first, stop, ROWS)
    src_row, grad_row = s * sources + tl.load(source + e), s * nodes + tl.load(target + e)
    h = 0
    while h < heads:
        at = (s * edges + e) * heads + h
        share, total = tl.load(shares + at, mask=inside, other=0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, D, COLUMNS):
            d = column + tl.arange(0, COLUMNS)[None, :]
            g = _load(grad, grad_row, grad_heads, h % grad_heads, d, share != 0, D)
            total += g * _load(src, src_row, heads, h, d, share != 0, D)
        tl.store(pulls + at, share * tl.sum(total, 1)[:, None], mask=inside)
        h += 1


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_target_grad(
    out: _T, carry: _T, keys: _T, snapshots: _T, nodes: _T, heads: _T, first: _T, stop: _T, score_grad: _T,
    att_grad: _T, projected_grad: _T, src: _T, dst: _T, att: _T, source: _T, slots: _T, sources: _T, targets: _T,
    edges: _T, slope: _T, projected: _T, projected_stride: _T, D: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, FEATURES: tl.constexpr,
) -> None:
    """The gradient of `dst`, that of `projected` in each snapshot, and for each tile a [H, D] part of that of `att`."""
    row, s, start, end, before, h, d = place(keys, snapshots, heads, first, stop, D, ROWS, COLUMNS, RUN)
    own_out, carried = out + (s * nodes * heads + h) * D + d, tl.zeros((ROWS, COLUMNS), tl.float32)
    a = tl.load(att + h * D + d, mask=d < D, other=0.0)
    total, own_att = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(RUN):
        e = start + step
        j, slot = tl.load(source + e, mask=e < end, other=0), tl.load(slots + e, mask=e < end, other=-1)
        factor = tl.load(score_grad + (s * edges + e) * heads + h, mask=slot >= 0, other=0.0)
        src_row, dst_row, edge_row = s * sources + j, s * targets + slot, s * projected_stride + e - first
        z = _score_input(src, dst, projected, src_row, dst_row, edge_row, heads, h, d, factor != 0, D, FEATURES)
        through = tl.where(z > 0, factor, factor * slope)
        own_att += through * z
        if FEATURES:
            own = projected_grad + ((s * (stop - first) + e - first) * heads + h) * D + d
            tl.store(own, through * a, mask=(e < end) & (d < D))
        total, carried = hand_in(total + through * a, carried, keys, e, end, before, own_out, heads * D, d < D, 0.0)
    store_carry(carry + (row * heads + h) * D + d, carried, keys, start, before, d < D)
    head = (tl.program_id(0) // ((D + COLUMNS - 1) // COLUMNS)).to(tl.int64)
    tl.store(att_grad + head * D + d, tl.sum(own_att, 0)[None, :], mask=d < D)


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_source_grad(
    out: _T, carry: _T, keys: _T, snapshots: _T, sources: _T, heads: _T, first: _T, stop: _T, outgoing: _T,
    score_grad: _T, shares: _T, grad: _T, grad_heads: _T, target: _T, nodes: _T, src: _T, dst: _T, att: _T, slots: _T,
    targets: _T, edges: _T, slope: _T, projected: _T, projected_stride: _T, D: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, FEATURES: tl.constexpr,
) -> None:
    """The gradient of `src`. Here `first`, `stop`, `keys` and `projected` follow the order of `outgoing`."""
    row, s, start, end, before, h, d = place(keys, snapshots, heads, first, stop, D, ROWS, COLUMNS, RUN)
    own_out, carried = out + (s * sources * heads + h) * D + d, tl.zeros((ROWS, COLUMNS), tl.float32)
    a, total = tl.load(att + h * D + d, mask=d < D, other=0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(RUN):
        n = start + step
        j, e = tl.load(keys + n, mask=n < end, other=0), tl.load(outgoing + n, mask=n < end, other=0)
        i, slot, at = tl.load(target + e), tl.load(slots + e), (s * edges + e) * heads + h
        share, factor = tl.load(shares + at, mask=n < end, other=0.0), tl.load(score_grad + at, mask=n < end, other=0.0)
        total += share * _load(grad, s * nodes + i, grad_heads, h % grad_heads, d, share != 0, D)
        src_row, dst_row, edge_row = s * sources + j, s * targets + slot, s * projected_stride + n - first
        on = (factor != 0) & (slot >= 0)
        z = _score_input(src, dst, projected, src_row, dst_row, edge_row, heads, h, d, on, D, FEATURES)
        total += tl.where(z > 0, factor, factor * slope) * a
        total, carried = hand_in(total, carried, keys, n, end, before, own_out, heads * D, d < D, 0.0)
    store_carry(carry + (row * heads + h) * D + d, carried, keys, start, before, d < D)
# fmt: on
