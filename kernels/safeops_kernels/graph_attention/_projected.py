"""Features that are projected already, which the kernel takes whole."""

import torch
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.graph_attention import _kernel
from safeops_kernels.graph_attention.problem import Problem, Projected, Saved


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def _prepare(features: Projected, dtype: torch.dtype) -> Projected:
    src, dst, value = features
    return Projected(_dense(src, dtype), _dense(dst, dtype), None if value is None else _dense(value, dtype))


def results(features: Projected, problem: Problem) -> tuple[Tensor, Saved]:
    return _kernel.results(features.dst, features.dst.shape[-1], problem)


def forward(features: Projected, problem: Problem) -> tuple[Tensor, Saved]:
    kernel, dtype, _ = _kernel.choose(features.src)
    prepared = _prepare(features, dtype)
    out, saved = results(prepared, problem)
    if saved.by_edge.shape[0]:
        kernel.forward(prepared, problem.with_edges_in(dtype), out, saved)
    return _dense(out, features.src.dtype), saved


def backward(
    features: Projected, problem: Problem, saved: Saved, grad: Tensor, weights_grad: Tensor | None, needed: set[str]
) -> dict[str, Tensor | None]:
    """Gradients by the names of their arguments, in any dtype. One that is left out is zero."""
    if not saved.by_edge.shape[0]:
        return {}
    kernel, dtype, _ = _kernel.choose(features.src)
    src, dst, value = prepared = _prepare(features, dtype)
    value_grad = None if value is None else _launch.allocate(value, *value.shape)
    into = Projected(_launch.allocate(src, *src.shape), _launch.allocate(dst, *dst.shape), value_grad)
    upstream = _dense(grad, dtype), None if weights_grad is None else weights_grad.contiguous()
    grads: dict[str, Tensor | None] = kernel.backward(
        prepared, problem.with_edges_in(dtype), saved, upstream, into, needed
    )
    return grads | into._asdict()
