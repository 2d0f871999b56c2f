"""GATv2 as torch operators, with their backwards: one for projected features, and one that projects.

An operator takes a flat list, so its schema is made from the fields of the records in `problem`.
"""

import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from safeops_kernels.gatv2 import _projected, _tiles, reference
from safeops_kernels.gatv2.problem import Problem, Projected, Topology, Unprojected

_OPTIONS = tuple(name for name in Problem._fields if name != "graph")
_SCALARS = {"keep_scale": "float", "slope": "float", "mean": "bool"}


def flatten(features: Projected | Unprojected, problem: Problem) -> tuple[Any, ...]:
    return *features, *problem.graph, *(getattr(problem, name) for name in _OPTIONS)


def _define(name: str, kind: type[Projected] | type[Unprojected], passes: ModuleType) -> Any:
    names = (*kind._fields, *Topology._fields, *_OPTIONS)
    tensors = [own for own in names if own not in _SCALARS]
    differentiable = (*kind._fields, "att", "edge_weight", "edge_attr")
    schema = ", ".join(f"{_SCALARS.get(own, 'Tensor?')} {own}" for own in names)

    def by_name(args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(names, args, strict=True))

    def records(given: Mapping[str, Any]) -> tuple[Any, Problem]:
        """Only the features may be strided."""
        rest = dict(given)
        features = kind(**{own: rest.pop(own) for own in kind._fields})
        dense: Any = {own: x.contiguous() if isinstance(x, Tensor) else x for own, x in rest.items()}
        return features, Problem(graph=Topology(**{own: dense.pop(own) for own in Topology._fields}), **dense)

    def detached(given: Mapping[str, Any]) -> dict[str, Any]:
        """Without autograd's history, which NumPy refuses."""
        return {own: x.detach() if isinstance(x, Tensor) and x.requires_grad else x for own, x in given.items()}

    def wanted(needs: Sequence[bool]) -> set[str]:
        return set(itertools.compress(differentiable, needs))

    def forward(*args: Any) -> Any:
        features, problem = records(detached(by_name(args)))
        with torch.autocast(problem.att.device.type, enabled=False):
            return passes.forward(features, problem)

    def fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
        given = by_name(args)
        x, att = given[kind._fields[0]], given["att"]
        out = x.new_empty(x.shape[0], given["into"].shape[0] - 1, 1 if given["mean"] else att.shape[0], att.shape[1])
        return out, att.new_empty(x.shape[0], given["source"].shape[0], att.shape[0])

    def backward(alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, needs: list[bool], *args: Any) -> Any:
        """A gradient for each of `differentiable`, empty unless it is needed."""
        given, alpha_grad, needed = by_name(args), None if alpha_grad is None else alpha_grad.detach(), wanted(needs)
        with torch.autocast(alpha.device.type, enabled=False):
            grads = passes.backward(*records(detached(given)), alpha.detach(), grad.detach(), alpha_grad, needed)
        return tuple(grads[own].to(given[own].dtype) if own in needed else alpha.new_empty(0) for own in differentiable)

    def fake_backward(alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, needs: list[bool], *args: Any) -> Any:
        given, needed = by_name(args), wanted(needs)
        return tuple(
            given[own].new_empty(given[own].shape) if own in needed else alpha.new_empty(0) for own in differentiable
        )

    def traced_backward(
        given: dict[str, Any], needed: list[str], grad: Tensor, alpha_grad: Tensor | None
    ) -> dict[str, Tensor]:
        """For `create_graph=True`: the reference's gradients, which can be differentiated again."""
        inputs = {own: given[own].view_as(given[own]) for own in needed}  # One tensor may be two of the arguments.
        with torch.autocast(grad.device.type, enabled=False):
            out, alpha = reference.gatv2(*records(given | inputs))
        outputs, seeds = ([out], [grad]) if alpha_grad is None else ([out, alpha], [grad, alpha_grad])
        grads = torch.autograd.grad(outputs, list(inputs.values()), seeds, create_graph=True)
        return dict(zip(needed, grads, strict=True))

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        given, (out, alpha) = by_name(inputs), output
        ctx.scalars, ctx.out_shape, ctx.out_dtype = {own: given[own] for own in _SCALARS}, out.shape, out.dtype
        ctx.needs = [given[own] is not None and given[own].requires_grad for own in differentiable]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(alpha, *(given[own] for own in tensors))

    def differentiate(ctx: Any, grad: Tensor | None, alpha_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        alpha, *saved = ctx.saved_tensors
        given = dict(zip(tensors, saved, strict=True)) | ctx.scalars
        grad = alpha.new_zeros((), dtype=ctx.out_dtype).expand(ctx.out_shape) if grad is None else grad
        if torch.is_grad_enabled():
            needed = list(itertools.compress(differentiable, ctx.needs))
            return tuple(map(traced_backward(given, needed, grad, alpha_grad).get, names))
        grads = backward_op(alpha, grad, alpha_grad, ctx.needs, *(given[own] for own in names))
        return tuple(map(dict(itertools.compress(zip(differentiable, grads, strict=True), ctx.needs)).get, names))

    op = torch.library.custom_op(f"safeops::{name}", forward, mutates_args=(), schema=f"({schema}) -> (Tensor, Tensor)")
    results = ", ".join(["Tensor"] * len(differentiable))  # With a list, torch could not batch the backward.
    backward_schema = f"(Tensor alpha, Tensor grad, Tensor? alpha_grad, bool[] needs, {schema}) -> ({results})"
    backward_op = torch.library.custom_op(
        f"safeops::{name}_backward", backward, mutates_args=(), schema=backward_schema
    )
    op.register_fake(fake_forward)
    op.register_autograd(differentiate, setup_context=save)
    backward_op.register_fake(fake_backward)
    return op


on_projected = _define("gatv2_projected", Projected, _projected)
on_unprojected = _define("gatv2", Unprojected, _tiles)


def gatv2(features: Projected | Unprojected, problem: Problem) -> tuple[Tensor, Tensor]:
    """The [S, N, H or 1, D] messages, and the [S, E, H] weights before dropout."""
    out, alpha = (on_projected if isinstance(features, Projected) else on_unprojected)(*flatten(features, problem))
    return out, alpha
