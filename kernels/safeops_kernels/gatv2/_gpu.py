"""The Triton kernels. A program owns one node in a block of snapshots, so no two write the same place."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.gatv2.problem import Gradients, Problem

SKIPS_SINGLE_EDGES = False

_T: TypeAlias = tl.tensor
_VARYING = ["snapshots", "nodes", "edges", "attr_stride", "live_stride"]


# fmt: off
@triton.jit  # type: ignore[untyped-decorator]
def _row(x: _T, s: _T, node: _T, nodes: _T, h: _T, d: _T, H: tl.constexpr, D: tl.constexpr) -> Any:
    """Addresses of one node's head in a dense [S, N, H, D] tensor."""
    return x + ((s[:, None] * nodes + node) * H + h) * D + d[None, :]


@triton.jit  # type: ignore[untyped-decorator]
def _load_row(x: _T, s: _T, on: _T, node: _T, nodes: _T, h: _T, d: _T, H: tl.constexpr, D: tl.constexpr) -> Any:
    mask = on[:, None] & (d < D)[None, :]
    return tl.load(_row(x, s, node, nodes, h, d, H, D), mask=mask, other=0.0).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _is_live(live: _T, live_stride: _T, s: _T, inside: _T, e: _T, MASKED: tl.constexpr) -> Any:
    if MASKED:
        inside = inside & (tl.load(live + s * live_stride + e, mask=inside, other=0) != 0)
    return inside


@triton.jit  # type: ignore[untyped-decorator]
def _kept(keep: _T, at: _T, on: _T, scale: _T, DROPS: tl.constexpr) -> Any:
    """The factor between an edge's weight and its share of the output."""
    if DROPS:
        on = on & (tl.load(keep + at, mask=on, other=0) != 0)
    return tl.where(on, scale, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _score_input(
    src: _T, dst: _T, weight: _T, attr: _T, attr_stride: _T, s: _T, on: _T, e: _T, j: _T, i: _T, nodes: _T, h: _T,
    d: _T, H: tl.constexpr, D: tl.constexpr, F: tl.constexpr,
) -> Any:
    z = _load_row(src, s, on, j, nodes, h, d, H, D) + _load_row(dst, s, on, i, nodes, h, d, H, D)
    if F > 0:
        for f in range(F):
            value = tl.load(attr + s * attr_stride + e * F + f, mask=on, other=0.0)
            z += value[:, None] * tl.load(weight + (f * H + h) * D + d, mask=d < D, other=0.0)[None, :]
    return z


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_forward(
    src: _T, dst: _T, into: _T, source: _T, att: _T, weight: _T, attr: _T, live: _T, keep: _T, snapshots: _T,
    nodes: _T, edges: _T, attr_stride: _T, live_stride: _T, slope: _T, scale: _T, scores: _T, alpha: _T, out: _T,
    H: tl.constexpr, D: tl.constexpr, F: tl.constexpr, OUT_HEADS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, MASKED: tl.constexpr, DROPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    i, s = program % nodes, program // nodes * ROWS + tl.arange(0, ROWS)
    inside = s < snapshots
    first, last = tl.load(into + i).to(tl.int64), tl.load(into + i + 1).to(tl.int64)
    for h in range(H):
        peak, total = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
        e = first
        while e < last:
            on, j = _is_live(live, live_stride, s, inside, e, MASKED), tl.load(source + e)
            score = tl.zeros((ROWS,), tl.float32)
            for start in range(0, D, COLUMNS):
                d = start + tl.arange(0, COLUMNS)
                z = _score_input(src, dst, weight, attr, attr_stride, s, on, e, j, i, nodes, h, d, H, D, F)
                a = tl.load(att + h * D + d, mask=d < D, other=0.0)
                score += tl.sum(a[None, :] * tl.where(z > 0, z, slope * z), 1)
            score = tl.where(on, score, -float("inf"))
            tl.store(scores + (s * edges + e) * H + h, score, mask=inside)
            higher = tl.maximum(peak, score)
            total, peak = total * tl.exp(peak - higher) + tl.exp(score - higher), higher
            e += 1
        tl.debug_barrier()  # Other threads of this program read what one has stored.
        e = first
        while e < last:
            at = (s * edges + e) * H + h
            share = tl.exp(tl.load(scores + at, mask=inside, other=-float("inf")) - peak)
            tl.store(alpha + at, share / tl.where(total == 0, 1.0, total), mask=inside)
            e += 1
    tl.debug_barrier()
    for o in range(OUT_HEADS):
        for start in range(0, D, COLUMNS):
            d = start + tl.arange(0, COLUMNS)
            message = tl.zeros((ROWS, COLUMNS), tl.float32)
            e = first
            while e < last:
                on, j = _is_live(live, live_stride, s, inside, e, MASKED), tl.load(source + e)
                for offset in range(H // OUT_HEADS):
                    at = (s * edges + e) * H + o + offset
                    share = tl.load(alpha + at, mask=on, other=0.0) * _kept(keep, at, on, scale, DROPS)
                    message += share[:, None] * _load_row(src, s, on, j, nodes, o + offset, d, H, D)
                e += 1
            tl.store(_row(out, s, i, nodes, o, d, OUT_HEADS, D), message, mask=inside[:, None] & (d < D)[None, :])


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_backward_by_target(
    src: _T, dst: _T, into: _T, source: _T, att: _T, weight: _T, attr: _T, live: _T, keep: _T, snapshots: _T,
    nodes: _T, edges: _T, attr_stride: _T, live_stride: _T, slope: _T, scale: _T, alpha: _T, grad: _T, alpha_grad: _T,
    pulls: _T, score_grad: _T, dst_grad: _T, shared_grad: _T, attr_grad: _T, H: tl.constexpr, D: tl.constexpr,
    F: tl.constexpr, OUT_HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MASKED: tl.constexpr,
    DROPS: tl.constexpr, ALPHA_GRAD: tl.constexpr, ATTR_GRAD: tl.constexpr,
) -> None:
    """`shared_grad` is [programs, 1 + F, H, D]: this program's part of the gradients of `att` and `weight`."""
    program = tl.program_id(0).to(tl.int64)
    i, s = program % nodes, program // nodes * ROWS + tl.arange(0, ROWS)
    inside = s < snapshots
    first, last = tl.load(into + i).to(tl.int64), tl.load(into + i + 1).to(tl.int64)
    for h in range(H):
        mean = tl.zeros((ROWS,), tl.float32)
        e = first
        while e < last:
            on, j = _is_live(live, live_stride, s, inside, e, MASKED), tl.load(source + e)
            at, pull = (s * edges + e) * H + h, tl.zeros((ROWS,), tl.float32)
            for start in range(0, D, COLUMNS):
                d = start + tl.arange(0, COLUMNS)
                g = _load_row(grad, s, on, i, nodes, h % OUT_HEADS, d, OUT_HEADS, D)
                pull += tl.sum(g * _load_row(src, s, on, j, nodes, h, d, H, D), 1)
            pull *= _kept(keep, at, on, scale, DROPS)
            if ALPHA_GRAD:
                pull += tl.load(alpha_grad + at, mask=on, other=0.0)
            tl.store(pulls + at, pull, mask=inside)
            mean += pull * tl.load(alpha + at, mask=on, other=0.0)
            e += 1
        tl.debug_barrier()
        e = first
        while e < last:
            at = (s * edges + e) * H + h
            pull = tl.load(pulls + at, mask=inside, other=0.0)
            tl.store(score_grad + at, tl.load(alpha + at, mask=inside, other=0.0) * (pull - mean), mask=inside)
            e += 1
        tl.debug_barrier()
        for start in range(0, D, COLUMNS):
            d = start + tl.arange(0, COLUMNS)
            a = tl.load(att + h * D + d, mask=d < D, other=0.0)[None, :]
            # Round 0 makes the gradients of `dst` and `att`; round f + 1 those of edge feature f.
            for round in range(F + 1):
                pushed, shared = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
                e = first
                while e < last:
                    on, j = _is_live(live, live_stride, s, inside, e, MASKED), tl.load(source + e)
                    z = _score_input(src, dst, weight, attr, attr_stride, s, on, e, j, i, nodes, h, d, H, D, F)
                    through = tl.load(score_grad + (s * edges + e) * H + h, mask=on, other=0.0)[:, None]
                    through = tl.where(z > 0, through, through * slope)
                    if round == 0:
                        pushed += through * a
                        shared += through * z
                    else:
                        value = tl.load(attr + s * attr_stride + e * F + round - 1, mask=on, other=0.0)
                        shared += through * a * value[:, None]
                        if ATTR_GRAD:
                            w = tl.load(weight + ((round - 1) * H + h) * D + d, mask=d < D, other=0.0)
                            own = attr_grad + (s * edges + e) * F + round - 1
                            summed = tl.load(own, mask=on, other=0.0) + tl.sum(through * a * w[None, :], 1)
                            tl.debug_barrier()
                            tl.store(own, summed, mask=on)
                            tl.debug_barrier()
                    e += 1
                if round == 0:
                    tl.store(_row(dst_grad, s, i, nodes, h, d, H, D), pushed, mask=inside[:, None] & (d < D)[None, :])
                tl.store(shared_grad + ((program * (F + 1) + round) * H + h) * D + d, tl.sum(shared, 0), mask=d < D)


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def _gatv2_backward_by_source(
    src: _T, dst: _T, out_of: _T, target: _T, att: _T, weight: _T, attr: _T, live: _T, keep: _T, snapshots: _T,
    nodes: _T, edges: _T, attr_stride: _T, live_stride: _T, slope: _T, scale: _T, outgoing: _T, alpha: _T, grad: _T,
    score_grad: _T, src_grad: _T, H: tl.constexpr, D: tl.constexpr, F: tl.constexpr, OUT_HEADS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, MASKED: tl.constexpr, DROPS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    j, s = program % nodes, program // nodes * ROWS + tl.arange(0, ROWS)
    inside = s < snapshots
    first, last = tl.load(out_of + j).to(tl.int64), tl.load(out_of + j + 1).to(tl.int64)
    for h in range(H):
        for start in range(0, D, COLUMNS):
            d = start + tl.arange(0, COLUMNS)
            a = tl.load(att + h * D + d, mask=d < D, other=0.0)[None, :]
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            place = first
            while place < last:
                e = tl.load(outgoing + place).to(tl.int64)
                on, i = _is_live(live, live_stride, s, inside, e, MASKED), tl.load(target + e)
                at = (s * edges + e) * H + h
                share = tl.load(alpha + at, mask=on, other=0.0) * _kept(keep, at, on, scale, DROPS)
                total += share[:, None] * _load_row(grad, s, on, i, nodes, h % OUT_HEADS, d, OUT_HEADS, D)
                z = _score_input(src, dst, weight, attr, attr_stride, s, on, e, j, i, nodes, h, d, H, D, F)
                through = tl.load(score_grad + at, mask=on, other=0.0)[:, None] * a
                total += tl.where(z > 0, through, through * slope)
                place += 1
            tl.store(_row(src_grad, s, j, nodes, h, d, H, D), total, mask=inside[:, None] & (d < D)[None, :])
# fmt: on


def _tile(src: Tensor) -> tuple[int, int, int]:
    """Programs, and each one's snapshots and channels: eight values a thread."""
    snapshots, nodes, _, size = src.shape
    columns = min(triton.next_power_of_2(size), 256)
    rows = min(8 * _launch.THREADS // columns, 64)
    return triton.cdiv(snapshots, rows) * nodes, rows, columns


def _run(
    kernel: Any, src: Tensor, dst: Tensor, csr: tuple[Tensor, Tensor], problem: Problem, *rest: Tensor, **flags: bool
) -> None:
    programs, rows, columns = _tile(src)
    heads, size = problem.att.shape
    live, keep = (None if x is None else _launch.bits(x) for x in (problem.live, problem.keep))
    optional = (problem.edge_weight, problem.edge_attr, live, keep)
    _launch.launch(
        kernel,
        programs,
        src.device,
        *(src, dst, *csr, problem.att, *(problem.att if x is None else x for x in optional)),
        *(*src.shape[:2], len(csr[1])),
        *(0 if x is None or len(x) == 1 else x.stride(0) for x in (problem.edge_attr, live)),
        *(float(problem.slope), problem.keep_scale / (heads if problem.mean else 1)),
        *rest,
        H=heads,
        D=size,
        F=0 if problem.edge_weight is None else len(problem.edge_weight),
        OUT_HEADS=1 if problem.mean else heads,
        ROWS=rows,
        COLUMNS=columns,
        MASKED=live is not None,
        DROPS=keep is not None,
        **flags,
        # Left to itself, ptxas spills a few bytes to fit one more block on a multiprocessor.
        **({} if torch.version.hip else {"maxnreg": 255}),
    )


def forward(src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, out: Tensor) -> None:
    scores = _launch.allocate(alpha, *alpha.shape)
    _run(_gatv2_forward, src, dst, (problem.graph.into, problem.graph.source), problem, scores, alpha, out)


def backward(
    src: Tensor, dst: Tensor, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, into: Gradients
) -> None:
    graph = problem.graph
    pulls, score_grad = (_launch.allocate(alpha, *alpha.shape) for _ in range(2))
    features = 0 if problem.edge_weight is None else len(problem.edge_weight)
    shared = _launch.allocate(alpha, _tile(src)[0], 1 + features, *problem.att.shape)
    _run(
        _gatv2_backward_by_target,
        *(src, dst, (graph.into, graph.source), problem),
        *(alpha, grad, alpha if alpha_grad is None else alpha_grad, pulls, score_grad, into.dst, shared),
        alpha if into.edge_attr is None else into.edge_attr,
        ALPHA_GRAD=alpha_grad is not None,
        ATTR_GRAD=into.edge_attr is not None,
    )
    by_source = (graph.out_of, graph.target)
    _run(_gatv2_backward_by_source, src, dst, by_source, problem, graph.outgoing, alpha, grad, score_grad, into.src)
    summed = torch.sum(shared, 0)
    into.att.add_(summed[0])
    if into.edge_weight is not None:
        into.edge_weight.add_(summed[1:])
