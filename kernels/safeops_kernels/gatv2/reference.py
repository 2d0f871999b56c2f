"""GATv2 in plain torch, for any device. For an edge from j to i, in each head:

score = att . leaky_relu(src[j] + dst[i] + edge_attr @ edge_weight)
alpha = the softmax of the scores of the edges into i
out[i] = the sum of alpha * src[j]
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops_kernels.gatv2 import _chunks
from safeops_kernels.gatv2.problem import Problem, Projected, Unprojected


def _project(features: Unprojected, problem: Problem) -> Projected:
    src = F.linear(features.x, features.src_weight, features.src_bias)
    dst = F.linear(features.x, features.dst_weight, features.dst_bias)
    return Projected(src.unflatten(-1, problem.att.shape), dst.unflatten(-1, problem.att.shape))


def _scores(edges: slice, src: Tensor, dst: Tensor, problem: Problem) -> Tensor:
    """[S, E, H]"""
    z = src.index_select(1, problem.graph.source[edges]) + dst.index_select(1, problem.graph.target[edges])
    if problem.edge_attr is not None and problem.edge_weight is not None:
        z = z + (problem.edge_attr[:, edges] @ problem.edge_weight.flatten(1)).unflatten(-1, problem.att.shape)
    return (F.leaky_relu(z, problem.slope) * problem.att).sum(-1)


def _softmax(scores: Tensor, problem: Problem) -> Tensor:
    """Over the live edges into each target. The others get 0."""
    target = problem.graph.target
    if problem.live is not None:
        scores = scores.masked_fill(~problem.live[..., None], -torch.inf)
    peak = scores.new_full((scores.shape[0], problem.graph.targets, scores.shape[2]), torch.finfo(scores.dtype).min)
    peak = peak.scatter_reduce(1, target[None, :, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - peak.index_select(1, target)).exp()
    total = torch.zeros_like(peak).index_add_(1, target, weights)
    return weights / torch.where(total == 0, 1, total).index_select(1, target)


def _received(edges: slice, src: Tensor, share: Tensor, problem: Problem) -> Tensor:
    """[S, N, H or 1, D]"""
    messages = share[:, edges, :, None] * src.index_select(1, problem.graph.source[edges])
    messages = messages.mean(2, keepdim=True) if problem.mean else messages
    empty = src.new_zeros(src.shape[0], problem.graph.targets, *messages.shape[2:])
    return empty.index_add_(1, problem.graph.target[edges], messages)


def _attend(features: Projected | Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    features = features if isinstance(features, Projected) else _project(features, problem)
    src, dst = features.src.to(problem.att.dtype), features.dst.to(problem.att.dtype)
    edges = _chunks.slices(len(problem.graph.source), len(src) * problem.att.numel())
    alpha = _softmax(_chunks.concatenated(_scores, edges, src, dst, problem), problem)
    share = alpha if problem.keep is None else alpha * problem.keep * problem.keep_scale
    return _chunks.summed(_received, edges, src, share, problem).to(features.src.dtype), alpha


def gatv2(features: Projected | Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    """The [S, N, H or 1, D] messages, and the [S, E, H] weights before dropout."""
    graph = problem.graph
    problem = problem._replace(graph=graph._replace(source=graph.source.long(), target=graph.target.long()))
    if isinstance(features, Projected):
        return _attend(features, problem)
    snapshots = _chunks.slices(len(features.x), max(len(graph.source), graph.targets) * problem.att.numel())
    results = [
        _chunks.call(_attend, snapshots, features._replace(x=x), problem.part(own))
        for own, x in zip(snapshots, features.x.split(snapshots[0].stop), strict=True)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([alpha for _, alpha in results])
