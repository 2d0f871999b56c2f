"""The loop over tiles of snapshots. Projections exist for one tile at a time, and are made again for the backward."""

import importlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels.gatv2.problem import Gradients, Problem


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
        self.x, self.problem = x, problem
        self.projections = Projections(*(part.to(self.dtype) for part in projections))
        graph = problem.graph
        skips = self.kernel.SKIPS_SINGLE_EDGES and len(graph.scored) < x.shape[1]
        self.scored = graph.scored.long() if skips else None

        # On a CPU: rows enough for an efficient matmul, few enough to stay in cache. On a GPU: to fill it.
        elements = 2**26 if on_gpu else max(2**19, 512 * problem.att.numel())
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
            tiles.kernel.forward(src, dst, problem.part(tile), alpha[tile], own)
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
    needs_attr: bool,
) -> list[Tensor]:
    """Gradients of x, the projections, att, the edge weight and the edge features; empty where there is none."""
    tiles, attr = _Tiles(x, projections, problem), problem.edge_attr if needs_attr else None
    x_grad = _launch.allocate(x, *x.shape)
    # Features that vary have a gradient for each snapshot; features that do not are summed like a weight.
    varying = attr.new_zeros(attr.shape) if attr is not None and len(attr) != 1 else None
    shared = (*projections, problem.att, problem.edge_weight, attr if varying is None else None)

    def work(share: range) -> list[Tensor]:
        sums = [x.new_zeros(0 if like is None else like.shape, dtype=tiles.wide) for like in shared]
        buffers, grad_buffers = tiles.buffers(), tiles.buffers()
        for tile in tiles.of(share):
            src_rows, dst_rows, src, dst = tiles.project(tile, buffers)
            attr_grad = None
            if attr is not None:
                attr_grad = attr.new_zeros(len(src), *attr.shape[1:]) if varying is None else varying[tile]
            weight_grad = None if problem.edge_weight is None else sums[5]
            into = Gradients(grad_buffers[0][: len(src)], grad_buffers[1][: len(src)], sums[4], weight_grad, attr_grad)
            own_alpha_grad = None if alpha_grad is None else alpha_grad[tile].contiguous()
            own_grad = grad[tile].to(tiles.dtype).contiguous()
            tiles.kernel.backward(src, dst, problem.part(tile), alpha[tile], own_grad, own_alpha_grad, into)
            if attr_grad is not None and varying is None:
                sums[6] += attr_grad.sum(0)
            src_grad, dst_grad = _matrix(into.src), _matrix(into.dst)
            for at, own, rows in ((0, src_grad, src_rows), (2, dst_grad, dst_rows)):
                _launch.add_product(sums[at], own.T, rows)
                sums[at + 1] += own.sum(0, dtype=tiles.wide)
            rows_grad = (src_grad @ tiles.projections.src_weight).view(len(src), *x.shape[1:])
            if tiles.scored is None:
                rows_grad.view_as(src_rows).addmm_(dst_grad, tiles.projections.dst_weight)
            else:
                own = (dst_grad @ tiles.projections.dst_weight).view(len(src), len(tiles.scored), x.shape[2])
                rows_grad.index_add_(1, tiles.scored, own)
            x_grad[tile] = rows_grad
        return sums

    totals = [torch.stack(parts).sum(0) for parts in zip(*_threads.run(work, tiles.shares), strict=True)]
    weights = (total.to(x.dtype) for total in totals[:4])
    return [x_grad, *weights, *totals[4:6], totals[6] if varying is None else varying]
