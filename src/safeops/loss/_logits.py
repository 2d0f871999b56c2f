"""Cross-entropy on logits that already exist, with no float32 copy and no log-softmax of their size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core import backends
from safeops._core.checks import Array, upload
from safeops.loss._softmax import ALL, Objective, row_tiles
from safeops_kernels._launch import allocate


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, objective: Objective) -> Tensor:
        sums = objective.new_sums()
        if objective.use_kernel:
            objective.accumulate(logits, sums, ALL, ALL)
        else:
            for rows in row_tiles(logits):
                objective.accumulate(logits[rows].to(sums.dtype, copy=True), sums, rows, ALL)
        ctx.objective = objective
        ctx.save_for_backward(logits, sums)
        return torch.where(objective.target_weight > 0, objective.losses(sums), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        objective, (logits, sums) = ctx.objective, ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: the same gradient, from operations that autograd follows.
            weight = (grad * objective.target_weight)[:, None]
            wide = (logits.to(sums.dtype).softmax(1) * weight).scatter_add(1, objective.target[:, None], -weight)
            return wide.to(logits.dtype), None
        factors = objective.factors(sums, grad)
        if objective.use_kernel:
            return objective.gradient(logits, factors, ALL, ALL, in_place=False), None
        out = allocate(logits, *logits.shape)
        for rows in row_tiles(logits):
            objective.gradient(out[rows].copy_(logits[rows]), factors[rows], rows, ALL)
        return out, None


def summed_cross_entropy(logits: Tensor, targets: Array, ignore_index: int) -> Tensor:
    """The summed loss of [T, V] logits for checked targets."""
    counted, device = targets != ignore_index, logits.device
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if backends.is_transformed():
        return F.cross_entropy(logits.to(dtype), upload(targets, device), ignore_index=ignore_index, reduction="sum")
    objective = Objective(
        target=upload(targets * counted, device),
        target_weight=upload(counted, device).to(dtype),
        use_kernel=dtype == torch.float32 and backends.use_kernel("auto", device, logits.dtype),
    )
    losses: Tensor = _CrossEntropy.apply(logits, objective)
    return losses.sum()
