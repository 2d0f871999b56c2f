"""GATv2 in plain torch, for any device. Chunks are recomputed in the backward, so memory stays bounded."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safeops_kernels.gatv2.problem import Problem

CHUNK = 2**22
"""Elements in the largest edges x channels tensor."""


def gatv2(x: Tensor, projections: list[Tensor], problem: Problem) -> tuple[Tensor, Tensor]:
    """[S, N, C] to [S, N, H or 1, D] messages and the [S, E, H] weights before dropout."""
    height = max(CHUNK // (max(len(problem.graph.source), x.shape[1], 1) * problem.att.numel()), 1)
    parts = x.split(height)
    results = [
        _call(len(parts) > 1, _snapshots, part, projections, problem.part(slice(n * height, (n + 1) * height)))
        for n, part in enumerate(parts)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([alpha for _, alpha in results])


def _call(recompute: bool, function: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False) if recompute else function(*args)


def _snapshots(x: Tensor, projections: list[Tensor], problem: Problem) -> tuple[Tensor, Tensor]:
    att, source, target = problem.att, problem.graph.source.long(), problem.graph.target.long()
    src, dst = (F.linear(x, *projections[n : n + 2]).unflatten(-1, att.shape).to(att.dtype) for n in (0, 2))
    step = max(CHUNK // (max(len(x), 1) * att.numel()), 1)
    chunks = [slice(start, start + step) for start in range(0, max(len(source), 1), step)]

    def score(edges: slice) -> Tensor:
        z = src.index_select(1, source[edges]) + dst.index_select(1, target[edges])
        if problem.edge_attr is not None and problem.edge_weight is not None:
            z = z + (problem.edge_attr[:, edges] @ problem.edge_weight.flatten(1)).unflatten(-1, att.shape)
        return (F.leaky_relu(z, problem.slope) * att).sum(-1)

    def send(edges: slice, share: Tensor) -> Tensor:
        messages = share[:, edges, :, None] * src.index_select(1, source[edges])
        messages = messages.mean(2, keepdim=True) if problem.mean else messages
        received: Tensor = src.new_zeros(*src.shape[:2], *messages.shape[2:]).index_add_(1, target[edges], messages)
        return received

    scores = torch.cat([_call(len(chunks) > 1, score, edges) for edges in chunks], 1)
    if problem.live is not None:
        scores = scores.masked_fill(~problem.live[..., None], -torch.inf)
    peak = scores.new_full(src.shape[:3], torch.finfo(scores.dtype).min)
    peak = peak.scatter_reduce(1, target[None, :, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - peak.index_select(1, target)).exp()
    total = torch.zeros_like(peak).index_add_(1, target, weights)
    alpha = weights / torch.where(total == 0, 1, total).index_select(1, target)
    share = alpha if problem.keep is None else alpha * problem.keep * problem.keep_scale
    out = _call(len(chunks) > 1, send, chunks[0], share)
    for edges in chunks[1:]:
        out = out + _call(True, send, edges, share)
    return out.to(x.dtype), alpha
