"""Features that are projected already, which the kernel takes whole."""

import torch
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels.gatv2 import _kernel
from safeops_kernels.gatv2.problem import Gradients, Problem, Projected


def _prepare(features: Projected, problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor, Problem]:
    src, dst = (part.to(dtype).contiguous() for part in features)
    return src, dst, problem.with_edges_in(dtype)._replace(graph=problem.graph._replace(slot=None))


def forward(features: Projected, problem: Problem) -> tuple[Tensor, Tensor]:
    kernel, dtype, wide = _kernel.choose(features.src)
    src, dst, problem = _prepare(features, problem, dtype)
    snapshots, targets, heads, size = dst.shape
    out = _launch.allocate(dst, snapshots, targets, 1 if problem.mean else heads, size)
    alpha = _launch.allocate(dst, snapshots, len(problem.graph.source), heads, dtype=wide)
    if snapshots:
        kernel.forward(src, dst, problem, alpha, out)
    return out.to(features.src.dtype), alpha


def backward(
    features: Projected, problem: Problem, alpha: Tensor, grad: Tensor, alpha_grad: Tensor | None, needed: set[str]
) -> dict[str, Tensor | None]:
    """Gradients by the names of their arguments, in any dtype."""
    kernel, dtype, wide = _kernel.choose(features.src)
    src, dst, problem = _prepare(features, problem, dtype)
    weight, attr = problem.edge_weight, problem.edge_attr if "edge_attr" in needed else None
    into = Gradients(
        src=_launch.allocate(src, *src.shape),
        dst=_launch.allocate(dst, *dst.shape),
        att=src.new_zeros(problem.att.shape, dtype=wide),
        edge_weight=None if weight is None else src.new_zeros(weight.shape, dtype=wide),
        # Features that serve several snapshots are summed like a weight.
        edge_attr=None if attr is None else src.new_zeros(attr.shape, dtype=dtype if len(attr) == len(src) else wide),
    )
    if len(src):
        alpha_grad = None if alpha_grad is None else alpha_grad.contiguous()
        kernel.backward(src, dst, problem, alpha, grad.to(dtype).contiguous(), alpha_grad, into)
    return into._asdict()
