"""Checking and reducing the tiled loss."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core import backends
from safeops._core.backends import Backend, compute_dtype
from safeops._core.checks import Array, fetch, first, place, require_integers, require_tensor, upload
from safeops._core.torch_private import never_compiled
from safeops._core.transforms import for_each_sample
from safeops.errors import InputError
from safeops.loss._function import TiledLoss
from safeops.loss._softmax import Objective

Reduction = Literal["mean", "sum", "none"]


@never_compiled
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)` without the logits.

    Args:
        input: [..., C] hidden states.
        linear_weight: [V, C].
        target: [...] class indices, checked in one host sync.
        linear_bias: [V].
        weight: [V] class weights.
        reduction: "mean" over the targets that count, "sum", or "none" for a loss shaped like `target`.
            With nothing that counts, the mean is 0, where torch gives NaN.
        ignore_index: Targets with this value cost no matmul. None means -100, as in torch.
        label_smoothing: The share of each target that is spread over all classes.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        backend: "kernel" or "reference" forces that choice for the softmax work.

    Returns:
        The loss in float32, or in float64 for float64 input.

    Examples:
        >>> linear_cross_entropy(torch.zeros(2, 3, 8), torch.randn(1000, 8), torch.ones(2, 3, dtype=torch.long))
        tensor(6.9078)
    """
    _check_tensors(input, linear_weight, linear_bias, weight)
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f'reduction is {reduction!r}. Pass "mean", "sum" or "none".')
    if not (isinstance(label_smoothing, int | float) and 0 <= label_smoothing <= 1):
        raise InputError(f"label_smoothing is {label_smoothing!r}. Pass a number from 0 to 1.")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        raise InputError(f"softcap is {softcap!r}. Pass a finite number above 0, or None.")
    ignore_index = -100 if ignore_index is None else ignore_index
    if not isinstance(ignore_index, int):
        raise InputError(f"ignore_index is {ignore_index!r}. Pass an integer.")
    if require_integers("target", target).shape != input.shape[:-1]:
        raise InputError(
            f"target has shape {tuple(target.shape)} but input has {tuple(input.shape)}.\n"
            f"Pass one class index for each row of input: shape {tuple(input.shape[:-1])}."
        )

    def checked(sample: dict[str, Tensor]) -> Array:
        targets = np.atleast_1d(fetch(sample)["target"]).astype(np.int64, copy=False)
        if (bad := (targets != ignore_index) & ((targets < 0) | (targets >= len(linear_weight)))).any():
            at = first(bad)
            raise InputError(
                f"target has {targets[at]} at {place(at)}, but linear_weight has {len(linear_weight)} classes.\n"
                f"Mark positions to skip with ignore_index ({ignore_index}), and check that the vocabularies match."
            )
        return targets

    targets, *other_samples = for_each_sample(checked, {"target": target})
    loss = tiled_loss(
        input,
        linear_weight,
        linear_bias,
        target if other_samples else targets,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        backend=backend,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def _check_tensors(input: Tensor, linear_weight: Tensor, bias: Tensor | None, weight: Tensor | None) -> None:
    shapes = tuple(require_tensor("input", input).shape), tuple(require_tensor("linear_weight", linear_weight).shape)
    if len(shapes[1]) != 2 or shapes[0][-1:] != shapes[1][1:] or 0 in shapes[1]:
        raise InputError(f"input has shape {shapes[0]} and linear_weight {shapes[1]}.\nPass (..., C) and (V, C).")
    dtype = compute_dtype(input.device, input.dtype)
    for name, x in (("input", input), ("linear_weight", linear_weight), ("linear_bias", bias), ("weight", weight)):
        if x is None:
            continue
        if not require_tensor(name, x).is_floating_point() or x.device != input.device:
            raise InputError(f"{name} is {x.dtype} on {x.device}. Pass a float tensor on {input.device}, like input.")
        if name != "weight" and compute_dtype(x.device, x.dtype) != dtype:
            raise InputError(f"{name} is {x.dtype} but input is {input.dtype}. Cast one, or use torch.autocast.")
        if name in ("linear_bias", "weight") and x.shape != shapes[1][:1]:
            raise InputError(f"{name} has shape {tuple(x.shape)}. Pass one value for each class: {shapes[1][:1]}.")
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise InputError("weight requires a gradient, which cross-entropy does not give. Pass weight.detach().")


def tiled_loss(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    targets: Array | Tensor,
    *,
    reduction: Reduction,
    ignore_index: int,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The loss for checked targets, which are on the host unless vmap maps them; flat under "none"."""
    device, x = input.device, input.reshape(-1, input.shape[-1])
    dtype = compute_dtype(device, input.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    if isinstance(targets, Tensor) or backends.is_transformed():
        backends.use_kernel(backend, device, dtype)  # Refuses a forced kernel.
        target = (targets if isinstance(targets, Tensor) else upload(targets, device)).to(device, torch.long).flatten()
        logits = F.linear(x, linear_weight, linear_bias).to(wide)
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        return _plain_loss(logits, target, weight, reduction, ignore_index, label_smoothing)
    counted = np.flatnonzero(targets != ignore_index)
    rows = upload(counted, device) if len(counted) < len(x) else None
    target = upload(targets.ravel()[counted], device)
    classes = len(linear_weight)
    class_weight = x.new_ones((), dtype=wide).expand(classes) if weight is None else weight.to(wide)
    target_weight = class_weight[target]
    obstacle = "it takes no float64" if wide == torch.float64 else None
    objective = Objective(
        target=target,
        target_weight=(1 - label_smoothing) * target_weight,
        smoothing=(class_weight * (label_smoothing / classes)).contiguous() if label_smoothing else None,
        softcap=float(softcap or 0),
        use_kernel=backends.use_kernel(backend, device, dtype, obstacle=obstacle),
    )
    counted_x, is_summed = x if rows is None else x.index_select(0, rows), reduction != "none"
    loss: Tensor = TiledLoss.apply(
        counted_x, linear_weight, linear_bias, objective, dtype, is_summed, torch.is_grad_enabled()
    )
    if reduction == "none":
        return loss if rows is None else loss.new_zeros(len(x)).index_put_((rows,), loss)
    if reduction == "sum":
        return loss
    total = target_weight.sum()
    return loss / torch.where(total == 0, 1, total)


def _plain_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction, ignore: int, smoothing: float
) -> Tensor:
    """For the transforms of `torch.func`, which cannot follow tiles that are written in place."""
    weight = logits.new_ones(logits.shape[1]) if weight is None else weight.to(logits.dtype)
    losses = F.cross_entropy(logits, target, weight, reduction="none", ignore_index=ignore, label_smoothing=smoothing)
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    total = (weight[target * (target != ignore)] * (target != ignore)).sum()
    return losses.sum() / torch.where(total == 0, 1, total)
