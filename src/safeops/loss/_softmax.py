"""Cross-entropy gathered from tiles of logits: the reference, and the way to the kernel.

With z the capped logits, y the target, a the target's weight and s the smoothing weight of each class,
a row's loss is (a + sum(s)) * logsumexp(z) - a * z[y] - dot(s, z).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ALL = slice(0, None)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Checked targets and options. A row whose `target_weight` is 0 may name any class."""

    target: Tensor
    """[T] int64."""
    target_weight: Tensor
    """[T], in the dtype of the sums."""
    smoothing: Tensor | None = None
    """[V], in the dtype of the sums."""
    softcap: float = 0.0
    use_kernel: bool = False

    def new_sums(self) -> Tensor:
        """[T, 4]: the highest logit, the sum of exponentials below it, z[y] and dot(s, z)."""
        sums = self.target_weight.new_zeros(len(self.target), 4)
        sums[:, 0] = torch.finfo(sums.dtype).min  # Finite, so that a tile of -inf adds 0 and not NaN.
        return sums

    def accumulate(self, logits: Tensor, sums: Tensor, rows: slice, classes: slice) -> None:
        """Add one tile to `sums`. It may overwrite `logits` unless the kernel runs."""
        target, sums = self.target[rows], sums[rows]
        smoothing = None if self.smoothing is None else self.smoothing[classes]
        if self.use_kernel:
            from safeops_kernels.softmax_tile import accumulate

            accumulate(logits, target, smoothing, sums, classes.start, self.softcap)
            return
        z = logits.to(sums.dtype)
        if self.softcap:
            z.div_(self.softcap).tanh_().mul_(self.softcap)
        peak, total, own, smoothed = sums.unbind(1)
        column, here = _locate(target - classes.start, z)
        own += torch.where(here, z.gather(1, column)[:, 0], 0)
        if smoothing is not None:
            smoothed += z @ smoothing
        higher = torch.maximum(peak, z.amax(1))
        total.mul_((peak - higher).exp_()).add_(z.sub_(higher[:, None]).exp_().sum(1))
        peak.copy_(higher)

    def losses(self, sums: Tensor) -> Tensor:
        peak, total, own, smoothed = sums.unbind(1)
        losses = self.target_weight * (peak - own + total.log())
        if self.smoothing is None:
            return losses
        return losses + self.smoothing.sum() * (peak + total.log()) - smoothed

    def factors(self, sums: Tensor, grad: Tensor) -> Tensor:
        """[T, 4]: the highest logit, and the factors on exp(z - highest), on the target and on s."""
        mass = self.target_weight if self.smoothing is None else self.target_weight + self.smoothing.sum()
        return torch.stack((sums[:, 0], grad * mass / sums[:, 1], grad * self.target_weight, grad), 1)

    def gradient(self, logits: Tensor, factors: Tensor, rows: slice, classes: slice) -> Tensor:
        """The gradient of one tile. It may overwrite `logits` unless the kernel runs."""
        target, factors = self.target[rows], factors[rows]
        smoothing = None if self.smoothing is None else self.smoothing[classes]
        if self.use_kernel:
            from safeops_kernels.softmax_tile import gradient

            grad: Tensor = gradient(logits, target, smoothing, factors, classes.start, self.softcap)
            return grad
        z, slope = logits.to(factors.dtype), None
        if self.softcap:
            slope = z.div_(self.softcap).tanh_().square().neg_().add_(1)
            z.mul_(self.softcap)
        peak, on_softmax, on_target, on_smoothing = factors.unbind(1)
        z.sub_(peak[:, None]).exp_().mul_(on_softmax[:, None])
        column, here = _locate(target - classes.start, z)
        z.scatter_(1, column, z.gather(1, column) - torch.where(here, on_target, 0)[:, None])
        if smoothing is not None:
            z.addcmul_(on_smoothing[:, None], smoothing, value=-1)
        return (z if slope is None else z.mul_(slope)).to(logits.dtype)


def _locate(column: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    """A [T, 1] index that is safe in the tile, and whether the target really is there."""
    safe = column.clamp(0, tile.shape[1] - 1)
    return safe[:, None], safe == column


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tile_elements(device: torch.device) -> int:
    """On a CPU a tile should stay in the last-level cache; on a GPU it should hide the launches."""
    return 2**21 if device.type == "cpu" else 2**24
