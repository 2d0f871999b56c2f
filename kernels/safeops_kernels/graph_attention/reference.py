"""Graph attention in plain torch, for any device. For an edge from j to i, in each head:

edge = edge_attr @ edge_weight
"gatv2": score = att . leaky_relu(src[j] + edge + dst[i]), and message = src[j]
"gat":   score = leaky_relu(att[0] . src[j] + att[1] . dst[i] + bias), and message = src[j]
"dot":   score = slope * dst[i] . (src[j] + edge), and message = value[j] + edge
alpha = the softmax of the scores of the edges into i
out[i] = the sum of alpha * factor * message
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops_kernels.graph_attention import _chunks
from safeops_kernels.graph_attention.problem import Problem, Projected, Unprojected


def _rows(x: Tensor, edges: slice, problem: Problem, with_edge: bool) -> Tensor:
    """[S, E, H, D]: the sources' rows of [S, N, H, D]."""
    rows = x.index_select(1, problem.graph.ends[0, edges])
    if with_edge and problem.edge_attr is not None and problem.edge_weight is not None:
        rows = rows + (problem.edge_attr[:, edges] @ problem.edge_weight).unflatten(-1, x.shape[2:])
    return rows


def _scores(edges: slice, src: Tensor, dst: Tensor, problem: Problem) -> Tensor:
    """[S, E, H]"""
    key, query, att = _rows(src, edges, problem, True), dst.index_select(1, problem.graph.ends[1, edges]), problem.att
    if att is None:
        return (key * query).sum(-1) * problem.slope
    if problem.score == "gatv2":
        return (F.leaky_relu(key + query, problem.slope) * att).sum(-1)
    z = (key * att[0] + query * att[1]).sum(-1)
    return F.leaky_relu(z if problem.bias is None else z + problem.bias[:, edges], problem.slope)


def _softmax(scores: Tensor, targets: int, problem: Problem) -> Tensor:
    """Over the live edges into each target. The others get 0."""
    source, target = problem.graph.ends
    is_dead = (source == target) & (torch.arange(target.shape[0], device=target.device) < problem.graph.replaced)
    scores = scores.masked_fill((is_dead if problem.live is None else is_dead | ~problem.live)[..., None], -torch.inf)
    peak = scores.new_full((scores.shape[0], targets, scores.shape[2]), torch.finfo(scores.dtype).min)
    peak = peak.scatter_reduce(1, target[None, :, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - peak.index_select(1, target)).exp()
    total = torch.zeros_like(peak).index_add_(1, target, weights)
    return weights / torch.where(total == 0, 1, total).index_select(1, target)


def _received(edges: slice, value: Tensor, share: Tensor, targets: int, problem: Problem) -> Tensor:
    """[S, N, C or D]"""
    messages = share[:, edges, :, None] * _rows(value, edges, problem, problem.score == "dot")
    messages = messages.mean(2) if problem.mean else messages.flatten(2)
    empty = value.new_zeros(value.shape[0], targets, messages.shape[2])
    return empty.index_add_(1, problem.graph.ends[1, edges], messages)


def _attend(features: Projected, problem: Problem) -> tuple[Tensor, Tensor]:
    *leading, targets, width = features.dst.shape
    snapshots, wide = math.prod(leading), torch.promote_types(features.src.dtype, torch.float32)

    def by_head(x: Tensor) -> Tensor:
        return x.to(wide).reshape(snapshots, x.shape[-2], problem.heads, width // problem.heads)

    src, dst = by_head(features.src), by_head(features.dst)
    value = src if features.value is None else by_head(features.value)
    edges = _chunks.slices(problem.graph.ends.shape[1], snapshots * width)
    alpha = _softmax(_chunks.concatenated(_scores, edges, src, dst, problem), targets, problem)
    share = alpha if problem.factor is None else alpha * problem.factor
    out = _chunks.summed(_received, edges, value, share, targets, problem)
    return out.reshape(*leading, *out.shape[1:]).to(features.src.dtype), alpha


def _project_and_attend(features: Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    src = F.linear(features.x, features.src_weight, features.src_bias)
    return _attend(Projected(src, F.linear(features.x, features.dst_weight, features.dst_bias)), problem)


def attend(features: Projected | Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    """The [..., N, C or D] messages, and the [S, E, H] weights before `factor`."""
    problem = problem._replace(graph=problem.graph._replace(ends=problem.graph.ends.long()))
    if isinstance(features, Projected):
        return _attend(features, problem)
    rows = max(problem.graph.ends.shape[1], features.x.shape[1])
    snapshots = _chunks.slices(len(features.x), rows * len(features.src_weight))
    results = [
        _chunks.call(_project_and_attend, snapshots, features._replace(x=x), problem.part(chunk))
        for chunk, x in zip(snapshots, features.x.split(snapshots[0].stop), strict=True)
    ]
    return torch.cat([out for out, _ in results]), torch.cat([alpha for _, alpha in results])
