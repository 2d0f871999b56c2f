"""What every GATv2 layer does once its input is checked."""

import torch
from torch import Tensor, nn

from safeops._core import backends, torch_private
from safeops._core.backends import Backend, compute_dtype
from safeops_kernels.gatv2 import reference
from safeops_kernels.gatv2.problem import Problem, Projected, Unprojected


def uses_kernel(backend: Backend, x: Tensor, obstacle: str | None = None) -> bool:
    dtype = compute_dtype(x.device, x.dtype)
    if x.is_cuda and dtype == torch.float64:
        obstacle = "on a GPU it takes no float64"
    return backends.use_kernel(backend, x.device, dtype, obstacle=obstacle, has_cpu_kernel=True)


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether a call of `layer` would run `kind`'s forward and nothing else."""
    before, others = torch_private.hooks(layer)
    return type(layer).forward is kind.forward and "forward" not in layer.__dict__ and not (before or others)


def widened(att: Tensor) -> Tensor:
    """[1, H, D] to [H, D], in float32 or wider."""
    return att.squeeze(0).to(torch.promote_types(att.dtype, torch.float32))


def dropout(rate: float, like: Tensor, *shape: int) -> tuple[Tensor | None, float]:
    """`keep` and `keep_scale`, as in `Problem`."""
    keep = like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - rate) if rate else None
    return keep, 1 / (1 - rate) if rate < 1 else 0.0


def attend(features: Projected | Unprojected, problem: Problem, by_kernel: bool) -> tuple[Tensor, Tensor]:
    """The [S, N, H or 1, D] messages, and the [S, E, H] weights before dropout."""
    if not by_kernel:
        return reference.gatv2(features, problem)
    from safeops_kernels.gatv2.op import gatv2

    return gatv2(features, problem)


def reported_weights(alpha: Tensor, problem: Problem, listed: Tensor) -> Tensor:
    """After dropout, with edge e at `listed[e]`."""
    alpha = alpha if problem.keep is None else alpha * problem.keep * problem.keep_scale
    return torch.empty_like(alpha).index_copy(1, listed, alpha)
