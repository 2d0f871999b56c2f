"""GATv2 as a torch operator, with its backward."""

from typing import Any

import torch
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.gatv2 import _tiles
from safeops_kernels.gatv2.problem import Problem, Topology


def _unpack(
    x: Tensor,
    weights: list[Tensor],
    edge_weight: Tensor | None,
    edge_attr: Tensor | None,
    live: Tensor | None,
    keep: Tensor | None,
    graph: list[Tensor],
    keep_scale: float,
    slope: float,
    mean: bool,
) -> tuple[Tensor, _tiles.Projections, Problem]:
    *projections, att = (weight.detach().contiguous() for weight in weights)
    edges = [None if part is None else part.detach().contiguous() for part in (edge_weight, edge_attr, live, keep)]
    problem = Problem(Topology(*graph), att, edges[0], edges[1], edges[2], edges[3], keep_scale, slope, mean)
    return x.detach(), _tiles.Projections(*projections), problem


@torch.library.custom_op("safeops::gatv2", mutates_args=())
def gatv2(
    x: Tensor,
    weights: list[Tensor],
    edge_weight: Tensor | None,
    edge_attr: Tensor | None,
    live: Tensor | None,
    keep: Tensor | None,
    graph: list[Tensor],
    keep_scale: float,
    slope: float,
    mean: bool,
) -> tuple[Tensor, Tensor]:
    """[S, N, C] to [S, N, H or 1, D] messages and the [S, E, H] weights before dropout.

    `weights` are the four of `Projections`, and then `att`. That is at least float32; the other weights and the edge
    features have the dtype of `x`. The rest is as in `Problem`.
    """
    with torch.autocast(x.device.type, enabled=False):
        return _tiles.forward(*_unpack(x, weights, edge_weight, edge_attr, live, keep, graph, keep_scale, slope, mean))


@torch.library.custom_op("safeops::gatv2_backward", mutates_args=())
def _gatv2_backward(
    alpha: Tensor,
    grad: Tensor,
    alpha_grad: Tensor | None,
    needs_x: bool,
    needs_attr: bool,
    x: Tensor,
    weights: list[Tensor],
    edge_weight: Tensor | None,
    edge_attr: Tensor | None,
    live: Tensor | None,
    keep: Tensor | None,
    graph: list[Tensor],
    keep_scale: float,
    slope: float,
    mean: bool,
) -> list[Tensor]:
    arguments = _unpack(x, weights, edge_weight, edge_attr, live, keep, graph, keep_scale, slope, mean)
    alpha_grad = None if alpha_grad is None else alpha_grad.detach()
    with torch.autocast(x.device.type, enabled=False):
        return _tiles.backward(*arguments, alpha.detach(), grad.detach(), alpha_grad, needs_x, needs_attr)


@gatv2.register_fake
def _fake(x: Tensor, weights: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    att, (*_, graph, _, _, mean) = weights[4], rest
    out = x.new_empty(*x.shape[:2], 1 if mean else att.shape[0], att.shape[1])
    return out, att.new_empty(x.shape[0], Topology(*graph).source.shape[0], att.shape[0])


@_gatv2_backward.register_fake
def _fake_backward(
    alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, needs_x: bool, needs_attr: bool, *inputs: Any
) -> list[Tensor]:
    x, weights, edge_weight, edge_attr = inputs[:4]
    likes = (x if needs_x else None, *weights, edge_weight, edge_attr if needs_attr else None)
    return [x.new_empty(0) if like is None else like.new_empty(like.shape) for like in likes]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weights, *edges, graph = inputs[:7]
    ctx.options, ctx.out_shape = inputs[7:], output[0].shape
    ctx.needs = x.requires_grad, edges[1] is not None and edges[1].requires_grad
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], x, *weights, *edges, *graph)


def _backward(ctx: Any, grad: Tensor | None, alpha_grad: Tensor | None) -> tuple[Any, ...]:
    alpha, x, *saved = ctx.saved_tensors
    weights, edges, graph = saved[:5], saved[5:9], saved[9:]
    grad = x.new_zeros(()).expand(ctx.out_shape) if grad is None else grad
    needs_x, needs_attr = ctx.needs
    grads = _gatv2_backward(alpha, grad, alpha_grad, needs_x, needs_attr, x, weights, *edges, graph, *ctx.options)
    edge_grads = None if edges[0] is None else grads[6], grads[7] if needs_attr else None
    return grads[0] if needs_x else None, grads[1:6], *edge_grads, None, None, [None] * len(graph), None, None, None


_gatv2_backward.register_autograd(_launch.no_second_derivative)
gatv2.register_autograd(_backward, setup_context=_save)
