"""The loop over tiles of snapshots. Projections exist for one tile at a time, and are made again for the backward."""

import functools
import itertools

import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels.graph_attention import _kernel
from safeops_kernels.graph_attention.problem import Problem, Projected, Saved, Unprojected

GPU_TILE = 2**26
"""Elements in a tile's largest tensor, unless a single snapshot has more."""


class _Tiles:
    def __init__(self, features: Unprojected, problem: Problem) -> None:
        x, graph = features.x, problem.graph
        on_gpu = _kernel.uses_triton(x.device)
        self.kernel, self.dtype, self.wide = _kernel.choose(x)
        self.x, self.width, self.problem = x, len(features.src_weight), problem.with_edges_in(self.dtype)
        self.weights = Unprojected(*(part if part is x else part.to(self.dtype) for part in features))
        self.scored: Tensor | None = None
        self.options: dict[str, Tensor] = {}
        # A single edge has weight 1 whatever its score, so its target needs no projection.
        if not on_gpu and problem.score == "gatv2" and not (is_scored := graph.starts.diff() > 1).all():
            self.scored = is_scored.nonzero().squeeze(1)
            self.options["slot"] = torch.where(is_scored, is_scored.cumsum(0) - 1, -1).int()

        # On a CPU: rows enough for an efficient matmul, few enough to stay in cache. On a GPU: to fill it.
        elements = GPU_TILE if on_gpu else max(2**19, 512 * self.width)
        widest = max(x.shape[1] * max(self.width, x.shape[2]), graph.ends.shape[1] * problem.heads, 1)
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
        return [_launch.allocate(self.x, self.height, n, self.width, dtype=self.dtype) for n in counts]

    def project(self, tile: slice, buffers: list[Tensor]) -> tuple[tuple[Tensor, Tensor], Projected]:
        """The rows that feed each projection, and the projections."""
        x = self.x[tile].to(self.dtype)
        rows = x.flatten(0, 1), (x if self.scored is None else x.index_select(1, self.scored)).flatten(0, 1)
        src, dst = (buffer[: len(x)] for buffer in buffers)
        weights = self.weights
        torch.addmm(weights.src_bias, rows[0], weights.src_weight.T, out=src.flatten(0, 1))
        torch.addmm(weights.dst_bias, rows[1], weights.dst_weight.T, out=dst.flatten(0, 1))
        return rows, Projected(src, dst)

    def project_back(self, grads: Projected, out: Tensor) -> None:
        """From the gradients of a tile's projections to that of its rows of x."""
        weights, cast_out = self.weights, out.to(self.dtype)
        torch.mm(grads.src.flatten(0, 1), weights.src_weight, out=cast_out.flatten(0, 1))
        if self.scored is None:
            cast_out.flatten(0, 1).addmm_(grads.dst.flatten(0, 1), weights.dst_weight)
        else:
            cast_out.index_add_(1, self.scored, grads.dst @ weights.dst_weight)
        if cast_out.dtype != out.dtype:
            out.copy_(cast_out)


def results(features: Unprojected, problem: Problem) -> tuple[Tensor, Saved]:
    return _kernel.results(features.x, features.src_weight.shape[0], problem)


def forward(features: Unprojected, problem: Problem) -> tuple[Tensor, Saved]:
    tiles, (out, saved) = _Tiles(features, problem), results(features, problem)

    def work(share: range) -> None:
        buffers = tiles.buffers()
        for tile in tiles.of(share):
            (_, projected), cast_out = tiles.project(tile, buffers), out[tile].to(tiles.dtype)
            tiles.kernel.forward(projected, tiles.problem.part(tile), cast_out, saved.part(tile), **tiles.options)
            if cast_out.dtype != out.dtype:
                out[tile] = cast_out

    _threads.run(work, tiles.shares)
    return out, saved


def backward(
    features: Unprojected, problem: Problem, saved: Saved, grad: Tensor, weights_grad: Tensor | None, needed: set[str]
) -> dict[str, Tensor]:
    """Gradients by the names of their arguments, in any dtype. One that is left out is zero."""
    x, tiles = features.x, _Tiles(features, problem)

    @functools.cache
    def x_grad() -> Tensor:
        """Made at first use, once a tile's edges have given back their room."""
        with torch.inference_mode(False):  # The work runs in that mode, but autograd must be able to add to this.
            return _launch.allocate(x, *x.shape) if "x" in needed else x.new_empty(0)

    if len(tiles.shares) > 1:  # Threads would each make their own.
        x_grad()
    # What varies has a gradient for each snapshot. The rest is summed, by each thread apart.
    given = {
        name: tensor for name, tensor in (features._asdict() | problem._asdict()).items() if name in needed - {"x"}
    }
    varies = {name for name in needed & {"edge_attr", "bias", "factor"} if len(given[name]) == len(x)}
    varying = {name: given.pop(name).new_empty(getattr(problem, name).shape) for name in varies}
    totals = [{name: x.new_zeros(like.shape, dtype=tiles.wide) for name, like in given.items()} for _ in tiles.shares]

    def work(job: tuple[range, dict[str, Tensor]]) -> None:
        (share, sums), buffers, grad_buffers = job, tiles.buffers(), tiles.buffers()
        for tile in tiles.of(share):
            rows, projected = tiles.project(tile, buffers)
            into = Projected(*(buffer[: len(projected.src)] for buffer in grad_buffers))
            upstream = (
                grad[tile].to(tiles.dtype).contiguous(),
                None if weights_grad is None else weights_grad[tile].contiguous(),
            )
            arguments = projected, tiles.problem.part(tile), saved.part(tile), upstream, into, needed
            for name, part_grad in tiles.kernel.backward(*arguments, **tiles.options).items():
                if name in varying:
                    varying[name][tile] = part_grad
                elif name in sums:
                    sums[name] += part_grad
            for end, end_grad, end_rows in zip(("src", "dst"), (into.src, into.dst), rows, strict=True):
                if f"{end}_weight" in sums:
                    _launch.add_product(sums[f"{end}_weight"], end_grad.flatten(0, 1).T, end_rows)
                if f"{end}_bias" in sums:
                    sums[f"{end}_bias"] += end_grad.flatten(0, 1).sum(0, dtype=tiles.wide)
            if "x" in needed:
                tiles.project_back(into, x_grad()[tile])

    _threads.run(work, list(zip(tiles.shares, totals, strict=True)))
    grads = {name: functools.reduce(Tensor.add_, (thread_sums[name] for thread_sums in totals)) for name in given}
    return grads | varying | {"x": x_grad()}
