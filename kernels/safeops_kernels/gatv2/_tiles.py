"""The loop over tiles of snapshots. Projections exist for one tile at a time, and are made again for the backward."""

import functools
import importlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels.gatv2.problem import Gradients, Problem

GPU_TILE = 2**26
"""Elements in a tile's largest tensor, unless a single snapshot has more."""


class Projections(NamedTuple):
    """[H * D, C] weights and [H * D] biases."""

    src_weight: Tensor
    src_bias: Tensor
    dst_weight: Tensor
    dst_bias: Tensor


def uses_triton(device: torch.device) -> bool:
    return device.type != "cpu"


class _Tiles:
    def __init__(self, x: Tensor, projections: Projections, problem: Problem) -> None:
        on_gpu = uses_triton(x.device)
        self.kernel: Any = importlib.import_module(f"safeops_kernels.gatv2.{'_gpu' if on_gpu else '_cpu'}")
        self.wide = torch.promote_types(x.dtype, torch.float32)
        self.dtype = x.dtype if on_gpu else self.wide  # Numba has no half precision.
        weight, attr = (
            part if part is None else part.to(self.dtype) for part in (problem.edge_weight, problem.edge_attr)
        )
        self.x, self.problem = x, problem._replace(edge_weight=weight, edge_attr=attr)
        self.projections = Projections(*(part.to(self.dtype) for part in projections))
        graph = problem.graph
        skips = len(graph.scored) < x.shape[1]
        if on_gpu:  # Picking rows copies them, which must cost less than the projections that it spares.
            skips = (x.shape[1] - len(graph.scored)) * problem.att.numel() > len(graph.scored) * x.shape[2]
        self.scored = graph.scored.long() if skips else None

        # On a CPU: rows enough for an efficient matmul, few enough to stay in cache. On a GPU: to fill it.
        elements = GPU_TILE if on_gpu else max(2**19, 512 * problem.att.numel())
        widest = max(x.shape[1] * max(problem.att.numel(), x.shape[2]), len(graph.source) * len(problem.att), 1)
        workers = 1 if on_gpu else max(min(torch.get_num_threads(), len(x), len(x) * widest // 2**15), 1)
        self.height = max(min(elements // widest, -(-len(x) // workers)), 1)
        ends = [len(x) * n // workers for n in range(workers + 1)]
        self.shares = [range(low, high) for low, high in itertools.pairwise(ends)]

    def of(self, share: range) -> list[slice]:
        return [slice(start, min(start + self.height, share.stop)) for start in share[:: self.height]]

    def buffers(self) -> list[Tensor]:
        """Room for a tile's source and target projections."""
        counts = self.x.shape[1], self.x.shape[1] if self.scored is None else len(self.scored)
        return [_launch.allocate(self.x, self.height, n, *self.problem.att.shape, dtype=self.dtype) for n in counts]

    def project(self, tile: slice, buffers: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows that feed each projection, and the projections."""
        x = self.x[tile].to(self.dtype)
        rows = x.flatten(0, 1), (x if self.scored is None else x.index_select(1, self.scored)).flatten(0, 1)
        src, dst = (buffer[: len(x)] for buffer in buffers)
        weights = self.projections
        torch.addmm(weights.src_bias, rows[0], weights.src_weight.T, out=_matrix(src))
        torch.addmm(weights.dst_bias, rows[1], weights.dst_weight.T, out=_matrix(dst))
        return *rows, src, dst

    def project_back(self, src_grad: Tensor, dst_grad: Tensor, out: Tensor) -> None:
        """From the gradients of a tile's projections to that of its rows of x."""
        weights, own = self.projections, out.to(self.dtype)
        torch.mm(_matrix(src_grad), weights.src_weight, out=own.flatten(0, 1))
        if self.scored is None:
            own.flatten(0, 1).addmm_(_matrix(dst_grad), weights.dst_weight)
        else:
            own.index_add_(1, self.scored, dst_grad.flatten(2) @ weights.dst_weight)
        if own.dtype != out.dtype:
            out.copy_(own)


def _matrix(x: Tensor) -> Tensor:
    return x.flatten(2).flatten(0, 1)


def forward(x: Tensor, projections: Projections, problem: Problem) -> tuple[Tensor, Tensor]:
    tiles, (heads, size) = _Tiles(x, projections, problem), problem.att.shape
    out = _launch.allocate(x, *x.shape[:2], 1 if problem.mean else heads, size)
    alpha = _launch.allocate(x, len(x), len(problem.graph.source), heads, dtype=tiles.wide)

    def work(share: range) -> None:
        buffers = tiles.buffers()
        for tile in tiles.of(share):
            _, _, src, dst = tiles.project(tile, buffers)
            own = out[tile].to(tiles.dtype)
            tiles.kernel.forward(src, dst, tiles.problem.part(tile), alpha[tile], own)
            if own.dtype != out.dtype:
                out[tile] = own

    _threads.run(work, tiles.shares)
    return out, alpha


def backward(
    x: Tensor,
    projections: Projections,
    problem: Problem,
    alpha: Tensor,
    grad: Tensor,
    alpha_grad: Tensor | None,
    needs_x: bool,
    needs_attr: bool,
) -> list[Tensor]:
    """Gradients of x, the projections, att, the edge weight and the edge features; empty where there is none."""
    tiles, attr = _Tiles(x, projections, problem), problem.edge_attr if needs_attr else None

    @functools.cache
    def x_grad() -> Tensor:
        """Made at first use, once a tile's edges have given back their room."""
        with torch.inference_mode(False):  # The work runs in that mode, but autograd must be able to add to this.
            return _launch.allocate(x, *x.shape) if needs_x else x.new_empty(0)

    if len(tiles.shares) > 1:  # Threads would each make their own.
        x_grad()
    # Features that vary have a gradient for each snapshot; features that do not are summed like a weight.
    varying = attr.new_zeros(attr.shape, dtype=tiles.dtype) if attr is not None and len(attr) == len(x) else None
    shared = (*projections, problem.att, problem.edge_weight, attr if varying is None else None)
    totals = [
        [x.new_zeros(0 if like is None else like.shape, dtype=tiles.wide) for like in shared] for _ in tiles.shares
    ]

    def work(job: tuple[range, list[Tensor]]) -> None:
        (share, sums), buffers, grad_buffers = job, tiles.buffers(), tiles.buffers()
        for tile in tiles.of(share):
            src_rows, dst_rows, src, dst = tiles.project(tile, buffers)
            attr_grad = None if attr is None else sums[6] if varying is None else varying[tile]
            weight_grad = None if problem.edge_weight is None else sums[5]
            into = Gradients(grad_buffers[0][: len(src)], grad_buffers[1][: len(src)], sums[4], weight_grad, attr_grad)
            own_alpha_grad = None if alpha_grad is None else alpha_grad[tile].contiguous()
            own_grad = grad[tile].to(tiles.dtype).contiguous()
            tiles.kernel.backward(src, dst, tiles.problem.part(tile), alpha[tile], own_grad, own_alpha_grad, into)
            for at, own, rows in ((0, _matrix(into.src), src_rows), (2, _matrix(into.dst), dst_rows)):
                _launch.add_product(sums[at], own.T, rows)
                sums[at + 1] += own.sum(0, dtype=tiles.wide)
            if needs_x:
                tiles.project_back(into.src, into.dst, x_grad()[tile])

    _threads.run(work, list(zip(tiles.shares, totals, strict=True)))
    sums = [functools.reduce(Tensor.add_, parts) for parts in zip(*totals, strict=True)]
    *weights, att, edge_weight, fixed = sums
    edges = edge_weight, fixed if varying is None else varying
    return [x_grad(), *(grad.to(x.dtype) for grad in weights), att, *(grad.to(x.dtype) for grad in edges)]
