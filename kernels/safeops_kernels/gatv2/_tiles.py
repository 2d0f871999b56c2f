"""The loop over tiles of snapshots. Projections exist for one tile at a time, and are made again for the backward."""

import functools
import itertools

import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels.gatv2 import _kernel
from safeops_kernels.gatv2.problem import Gradients, Problem, Unprojected

GPU_TILE = 2**26
"""Elements in a tile's largest tensor, unless a single snapshot has more."""


class _Tiles:
    def __init__(self, features: Unprojected, problem: Problem) -> None:
        x, graph = features.x, problem.graph
        on_gpu = _kernel.uses_triton(x.device)
        self.kernel, self.dtype, self.wide = _kernel.choose(x)
        self.x = x
        self.weights = Unprojected(*(part if part is x else part.to(self.dtype) for part in features))
        scored = x.shape[1] if graph.scored is None else len(graph.scored)
        # On a GPU, picking rows copies them, which must cost less than the projections that it spares.
        skips = (x.shape[1] - scored) * problem.att.numel() > scored * x.shape[2] * on_gpu
        self.scored = graph.scored.long() if skips and graph.scored is not None else None
        self.problem = problem.with_edges_in(self.dtype)._replace(graph=graph if skips else graph._replace(slot=None))

        # On a CPU: rows enough for an efficient matmul, few enough to stay in cache. On a GPU: to fill it.
        elements = GPU_TILE if on_gpu else max(2**19, 512 * problem.att.numel())
        widest = max(x.shape[1] * max(problem.att.numel(), x.shape[2]), len(graph.source) * len(problem.att), 1)
        workers = max(min(_threads.count(), len(x), len(x) * widest // 2**15), 1)
        if on_gpu or (2 * workers <= _threads.count() and widest > elements):
            workers = 1  # The matmuls and the kernel spread each snapshot over the threads themselves.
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
        weights = self.weights
        torch.addmm(weights.src_bias, rows[0], weights.src_weight.T, out=_matrix(src))
        torch.addmm(weights.dst_bias, rows[1], weights.dst_weight.T, out=_matrix(dst))
        return *rows, src, dst

    def project_back(self, src_grad: Tensor, dst_grad: Tensor, out: Tensor) -> None:
        """From the gradients of a tile's projections to that of its rows of x."""
        weights, own = self.weights, out.to(self.dtype)
        torch.mm(_matrix(src_grad), weights.src_weight, out=own.flatten(0, 1))
        if self.scored is None:
            own.flatten(0, 1).addmm_(_matrix(dst_grad), weights.dst_weight)
        else:
            own.index_add_(1, self.scored, dst_grad.flatten(2) @ weights.dst_weight)
        if own.dtype != out.dtype:
            out.copy_(own)


def _matrix(x: Tensor) -> Tensor:
    return x.flatten(2).flatten(0, 1)


def forward(features: Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    x, tiles, (heads, size) = features.x, _Tiles(features, problem), problem.att.shape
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
    features: Unprojected, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, needed: set[str]
) -> dict[str, Tensor]:
    """Gradients by the names of their arguments, in any dtype."""
    x, tiles = features.x, _Tiles(features, problem)
    attr = problem.edge_attr if "edge_attr" in needed else None

    @functools.cache
    def x_grad() -> Tensor:
        """Made at first use, once a tile's edges have given back their room."""
        with torch.inference_mode(False):  # The work runs in that mode, but autograd must be able to add to this.
            return _launch.allocate(x, *x.shape) if "x" in needed else x.new_empty(0)

    if len(tiles.shares) > 1:  # Threads would each make their own.
        x_grad()
    # Features that vary have a gradient for each snapshot; features that do not are summed like a weight.
    varying = attr.new_zeros(attr.shape, dtype=tiles.dtype) if attr is not None and len(attr) == len(x) else None
    shared = features._asdict() | {"x": None, "att": problem.att, "edge_weight": problem.edge_weight}
    shared["edge_attr"] = attr if varying is None else None
    totals = [
        {name: x.new_zeros(like.shape, dtype=tiles.wide) for name, like in shared.items() if like is not None}
        for _ in tiles.shares
    ]

    def work(job: tuple[range, dict[str, Tensor]]) -> None:
        (share, sums), buffers, grad_buffers = job, tiles.buffers(), tiles.buffers()
        for tile in tiles.of(share):
            src_rows, dst_rows, src, dst = tiles.project(tile, buffers)
            src_grad, dst_grad = (buffer[: len(src)] for buffer in grad_buffers)
            attr_grad = sums.get("edge_attr") if varying is None else varying[tile]
            into = Gradients(src_grad, dst_grad, sums["att"], sums.get("edge_weight"), attr_grad)
            own_alpha_grad = None if alpha_grad is None else alpha_grad[tile].contiguous()
            own_grad = grad[tile].to(tiles.dtype).contiguous()
            tiles.kernel.backward(src, dst, tiles.problem.part(tile), alpha[tile], own_grad, own_alpha_grad, into)
            for end, own, rows in (("src", _matrix(src_grad), src_rows), ("dst", _matrix(dst_grad), dst_rows)):
                _launch.add_product(sums[f"{end}_weight"], own.T, rows)
                sums[f"{end}_bias"] += own.sum(0, dtype=tiles.wide)
            if "x" in needed:
                tiles.project_back(src_grad, dst_grad, x_grad()[tile])

    _threads.run(work, list(zip(tiles.shares, totals, strict=True)))
    grads = {name: functools.reduce(Tensor.add_, (own[name] for own in totals)) for name in totals[0]}
    return grads | {"x": x_grad()} | ({} if varying is None else {"edge_attr": varying})
