"""What every layer does once its input is checked."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core import backends, torch_private
from safeops._core.backends import Backend, compute_dtype
from safeops.errors import InputError
from safeops_kernels.graph_attention import reference
from safeops_kernels.graph_attention.problem import Problem, Projected, Unprojected

WIDEST_HEAD = 1024
"""On a GPU, where a head's rows stay in registers."""
KEPT = 2**22
"""On a GPU, projections of up to this many elements are kept for the backward: there the host sets the pace."""


def uses_kernel(backend: Backend, x: Tensor, size: int, obstacle: str | None = None) -> bool:
    """For features like `x`, and heads of `size`."""
    dtype = compute_dtype(x.device, x.dtype)
    if x.is_cuda and dtype == torch.float64:
        obstacle = "on a GPU it takes no float64"
    elif x.is_cuda and size > WIDEST_HEAD:
        obstacle = f"on a GPU it takes heads of at most {WIDEST_HEAD} channels"
    return backends.use_kernel(backend, x.device, dtype, obstacle=obstacle, has_cpu_kernel=True)


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether a call of `layer` would run `kind`'s forward and nothing else."""
    before, others = torch_private.hooks(layer)
    return type(layer).forward is kind.forward and "forward" not in layer.__dict__ and not (before or others)


def _parameters(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    weight = layer.weight.to(dtype)
    return weight, weight.new_zeros(weight.shape[0]) if layer.bias is None else layer.bias.to(dtype)


def project(layer: Any, x: Tensor, width: int) -> Tensor:
    """`layer(x)`. The kernels index with its shape, and the layer may be anything that a user put there."""
    out: Tensor = layer(x)
    if out.shape != (shape := (*x.shape[:-1], width)) and out.numel() != math.prod(shape):
        raise InputError(
            f"A projection of the layer gave shape {tuple(out.shape)}, but its heads need {shape}.\n"
            "Keep that width when you replace or wrap one."
        )
    return out if out.shape == shape else out.reshape(shape)


def features(src: Tensor, dst: Tensor, fc_src: Any, fc_dst: Any, width: int) -> Projected | Unprojected:
    """[..., N, F] through two layers: now, or if those are plain, in tiles that the backward makes again."""
    dtype, snapshots = compute_dtype(src.device, src.dtype), math.prod(src.shape[:-2])
    is_small = src.is_cuda and snapshots * src.shape[-2] * width <= KEPT
    if (
        not is_small
        and dst is src
        and all(is_plain(linear) and linear.weight.shape[0] == width for linear in (fc_src, fc_dst))
    ):
        x = src.reshape(snapshots, *src.shape[-2:]).to(dtype)
        return Unprojected(x, *_parameters(fc_src, dtype), *_parameters(fc_dst, dtype))
    return Projected(project(fc_src, src, width).to(dtype), project(fc_dst, dst, width).to(dtype))


def dropout(rate: float, like: Tensor, *shape: int) -> Tensor | None:
    """The `factor` of a `Problem`."""
    if not rate:
        return None
    keep = like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32)).bernoulli_(1 - rate)
    return keep.div_(1 - rate) if rate < 1 else keep


def attend(features: Projected | Unprojected, problem: Problem, by_kernel: bool) -> tuple[Tensor, Tensor]:
    """The [..., N, C or D] messages, and if `problem` asks for them the [S, E, H] weights before `factor`."""
    width = features.src.shape[-1] if isinstance(features, Projected) else features.src_weight.shape[0]
    att = problem.att
    if att is not None and att.shape != (1 + (problem.score == "gat"), problem.heads, width // problem.heads):
        raise InputError(
            f"The layer's attention vectors have shape {tuple(att.shape)}, which is not that of its heads."
        )
    if not by_kernel:
        return reference.attend(features, problem)
    from safeops_kernels.graph_attention import op

    return op.attend(features, problem)


def reported_weights(alpha: Tensor, problem: Problem, listed: Tensor | None) -> Tensor:
    """After dropout, for the `listed` edges or for all."""
    alpha = alpha if problem.factor is None else alpha * problem.factor
    return alpha if listed is None else alpha.index_select(1, listed)
