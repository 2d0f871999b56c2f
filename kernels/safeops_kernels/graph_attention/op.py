"""Graph attention as torch operators, with their backwards: one for projected features, and one that projects.

An operator takes a flat list, so its schema is made from the fields of the records in `problem`.
"""

import contextlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from safeops_kernels._operator import Operator
from safeops_kernels.graph_attention import _kernel, _projected, _tiles, reference
from safeops_kernels.graph_attention.problem import Problem, Projected, Saved, Topology, Unprojected

_SCALARS = {"replaced": "SymInt", "has_hubs": "bool", "score": "str", "heads": "SymInt", "slope": "float"}
_SCALARS |= {"mean": "bool", "with_weights": "bool"}


def flatten(features: Projected | Unprojected, problem: Problem) -> tuple[Any, ...]:
    return *features, *problem.graph, *problem[1:]


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


def _define(name: str, kind: type[Projected] | type[Unprojected], passes: ModuleType) -> Any:
    names = (*kind._fields, *Topology._fields, *Problem._fields[1:])
    differentiable = {
        argument: names.index(argument)
        for argument in (*kind._fields, "att", "edge_weight", "edge_attr", "bias", "factor")
    }
    tensors = [place for place, argument in enumerate(names) if argument not in _SCALARS]
    graph_at, options_at = len(kind._fields), len(kind._fields) + len(Topology._fields)
    schema = ", ".join(f"{_SCALARS.get(argument, 'Tensor?')} {argument}" for argument in names)

    def records(args: Sequence[Any]) -> tuple[Any, Problem]:
        """Only the features may be strided."""
        dense = list(args)
        for place in tensors[graph_at:]:
            if dense[place] is not None:
                dense[place] = dense[place].contiguous()
        return kind._make(args[:graph_at]), Problem(Topology._make(dense[graph_at:options_at]), *dense[options_at:])

    def forward(*args: Any) -> tuple[Tensor, ...]:
        """The output, the weights or an empty tensor, and what the backward reads."""
        features, problem = records(args)
        with _without_autocast(features[0]):
            out, saved = passes.forward(features, problem)
        weights = _kernel.choose(out)[0].weights(saved, problem) if problem.with_weights else saved.by_edge.new_empty(0)
        return out, weights, *saved

    def fake_forward(*args: Any) -> tuple[Tensor, ...]:
        features, problem = records(args)
        out, saved = passes.results(features, problem)
        return out, saved.by_edge.new_empty(saved.by_edge.shape if problem.with_weights else (0,)), *saved

    def backward(grad: Tensor, weights_grad: Any, by_edge: Tensor, by_target: Tensor, needs: Any, *args: Any) -> Any:
        """A gradient for each of `differentiable`, empty unless it is needed."""
        needed, found = set(itertools.compress(differentiable, needs)), []
        with _without_autocast(grad):
            grads = passes.backward(*records(args), Saved(by_edge, by_target), grad, weights_grad, needed)
        for argument, place in differentiable.items():
            like = args[place]
            if argument not in needed:
                found.append(by_edge.new_empty(0))
            elif argument not in grads:
                found.append(like.new_zeros(like.shape))
            else:
                found.append(grads[argument] if grads[argument].dtype == like.dtype else grads[argument].to(like.dtype))
        return tuple(found)

    def fake_backward(
        grad: Tensor, weights_grad: Any, by_edge: Tensor, by_target: Tensor, needs: Any, *args: Any
    ) -> Any:
        places = zip(differentiable.values(), needs, strict=True)
        return tuple(args[at].new_empty(args[at].shape) if wanted else by_edge.new_empty(0) for at, wanted in places)

    def traced_backward(args: list[Any], places: list[int], grad: Tensor, weights_grad: Tensor | None) -> Any:
        """For `create_graph=True`: the reference's gradients, which can be differentiated again."""
        for place in places:
            args[place] = args[place].view_as(args[place])  # One tensor may be two of the arguments.
        with _without_autocast(grad):
            out, weights = reference.attend(*records(args))
        outputs, seeds = ([out], [grad]) if weights_grad is None else ([out, weights], [grad, weights_grad])
        return torch.autograd.grad(outputs, [args[place] for place in places], seeds, create_graph=True)

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        out, weights, *saved = output
        ctx.scalars = [None if isinstance(passed, Tensor) else passed for passed in inputs]
        ctx.out_shape, ctx.out_dtype = out.shape, out.dtype
        ctx.needs = [inputs[at] is not None and inputs[at].requires_grad for at in differentiable.values()]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*saved, *[weights] * (weights.ndim == 1))
        ctx.save_for_backward(*saved, *[inputs[place] for place in tensors])

    def differentiate(ctx: Any, grad: Tensor | None, weights_grad: Tensor | None, *unused: Any) -> tuple[Any, ...]:
        (by_edge, by_target, *given), args = ctx.saved_tensors, list(ctx.scalars)
        for place, passed in zip(tensors, given, strict=True):
            args[place] = passed
        grad = by_edge.new_zeros((), dtype=ctx.out_dtype).expand(ctx.out_shape) if grad is None else grad
        weights_grad = weights_grad if weights_grad is not None and weights_grad.ndim > 1 else None
        places = list(itertools.compress(differentiable.values(), ctx.needs))
        if torch.is_grad_enabled():
            grads = traced_backward(args, places, grad, weights_grad)
        else:
            grads = itertools.compress(backward_op(grad, weights_grad, by_edge, by_target, ctx.needs, *args), ctx.needs)
        return tuple(map(dict(zip(places, grads, strict=True)).get, range(len(names))))

    op = Operator(
        f"safeops::{name}", forward, mutates_args=(), schema=f"({schema}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    results = ", ".join(["Tensor"] * len(differentiable))  # With a list, torch could not batch the backward.
    upstream = "Tensor grad, Tensor? weights_grad, Tensor by_edge, Tensor by_target, bool[] needs"
    backward_op = Operator(
        f"safeops::{name}_backward", backward, mutates_args=(), schema=f"({upstream}, {schema}) -> ({results})"
    )
    op.register_fake(fake_forward)
    op.register_autograd(differentiate, setup_context=save)
    backward_op.register_fake(fake_backward)
    return op


on_projected = _define("graph_attention", Projected, _projected)
on_unprojected = _define("projecting_graph_attention", Unprojected, _tiles)


def attend(features: Projected | Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    """The [..., N, C or D] messages, and if `problem` asks for them the [S, E, H] weights before `factor`."""
    results = (on_projected if isinstance(features, Projected) else on_unprojected)(*flatten(features, problem))
    return results[0], results[1]
