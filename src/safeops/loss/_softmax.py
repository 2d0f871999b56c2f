"""Cross-entropy gathered from tiles of logits: the reference, and the way to the kernel.

With z the capped logits, y the target, a the target's weight and s the smoothing weight of each class,
a row's loss is (a + sum(s)) * logsumexp(z) - a * z[y] - dot(s, z).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from safeops._core.backends import kind_of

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
        if self.use_kernel:
            from safeops_kernels.softmax_tile import accumulate

            accumulate(logits, self.target[rows], self._smoothing(classes), sums[rows], classes.start, self.softcap)
        else:
            self._exponentiate(self._capped(logits.to(sums.dtype)), sums, rows, classes)

    def losses(self, sums: Tensor) -> Tensor:
        peak, total, target_logit, smoothed = sums.unbind(1)
        losses = self.target_weight * (peak - target_logit + total.log())
        if self.smoothing is None:
            return losses
        return losses + self.smoothing.sum() * (peak + total.log()) - smoothed

    def mass(self, rows: slice = ALL) -> Tensor:
        """Each row's factor on its logsumexp."""
        return self.target_weight[rows] if self.smoothing is None else self.target_weight[rows] + self.smoothing.sum()

    def factors(self, sums: Tensor, grad: Tensor, rows: slice = ALL) -> Tensor:
        """For each of `rows`: the highest logit, and the factors on exp(z - highest), on the target and on s."""
        peak, total, weight = sums[rows, 0], sums[rows, 1], self.target_weight[rows]
        return torch.stack((peak, grad * self.mass(rows) / total, grad * weight, grad.expand_as(peak)), 1)

    def gradient(self, logits: Tensor, factors: Tensor, rows: slice, classes: slice, in_place: bool = True) -> Tensor:
        """The gradient of one tile, given its rows' factors. Only the kernel can leave `logits` as they are."""
        if self.use_kernel:
            from safeops_kernels.softmax_tile import gradient, gradient_

            arguments = (logits, self.target[rows], self._smoothing(classes), factors, classes.start, self.softcap)
            grad: Tensor | None = (gradient_ if in_place else gradient)(*arguments)
            return logits if grad is None else grad
        z = self._capped(logits.to(factors.dtype))
        slope = self._slope(z)
        return logits.copy_(self._differentiate(z.sub_(factors[:, :1]).exp_(), slope, factors, rows, classes))

    def finish(self, logits: Tensor, sums: Tensor, rows: slice, grad: Tensor) -> None:
        """For rows that hold every class: fill their sums, and put their gradient in place of `logits`."""
        if self.use_kernel:
            self.accumulate(logits, sums, rows, ALL)
            self.gradient(logits, self.factors(sums, grad, rows), rows, ALL)
            return
        for part in row_tiles(logits):
            part_rows = slice(rows.start + part.start, rows.start + part.stop)
            z = self._capped(logits[part].to(sums.dtype))
            slope = self._slope(z)
            self._exponentiate(z, sums, part_rows, ALL)
            logits[part] = self._differentiate(z, slope, self.factors(sums, grad, part_rows), part_rows, ALL)

    def _smoothing(self, classes: slice) -> Tensor | None:
        return None if self.smoothing is None else self.smoothing[classes]

    def _capped(self, logits: Tensor) -> Tensor:
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def _slope(self, z: Tensor) -> Tensor | None:
        return (z / self.softcap).square_().neg_().add_(1) if self.softcap else None

    def _exponentiate(self, z: Tensor, sums: Tensor, rows: slice, classes: slice) -> None:
        """Add `z` to `sums`, and leave exp(z - highest) in its place."""
        peak, total, target_logit, smoothed = sums[rows].unbind(1)
        column, here = _locate(self.target[rows] - classes.start, z)
        target_logit += torch.where(here, z.gather(1, column)[:, 0], 0)
        if self.smoothing is not None:
            smoothed += z @ self.smoothing[classes]
        higher = torch.maximum(peak, z.amax(1))
        total.mul_((peak - higher).exp_()).add_(z.sub_(higher[:, None]).exp_().sum(1))
        peak.copy_(higher)

    def _differentiate(self, e: Tensor, slope: Tensor | None, factors: Tensor, rows: slice, classes: slice) -> Tensor:
        """Turn e = exp(z - highest) into the gradient."""
        _, on_softmax, on_target, on_smoothing = factors.unbind(1)
        e.mul_(on_softmax[:, None])
        column, here = _locate(self.target[rows] - classes.start, e)
        e.scatter_(1, column, e.gather(1, column) - torch.where(here, on_target, 0)[:, None])
        if self.smoothing is not None:
            e.addcmul_(on_smoothing[:, None], self.smoothing[classes], value=-1)
        return e if slope is None else e.mul_(slope)


def _locate(column: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
    """A [T, 1] index that is safe in the tile, and whether the target really is there."""
    safe = column.clamp(0, tile.shape[1] - 1)
    return safe[:, None], safe == column


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tile_elements(device: torch.device) -> int:
    """On a CPU a tile should stay in the last-level cache; on a GPU it should hide the launches."""
    return 2**21 if kind_of(device) == "cpu" else 2**24


def row_tiles(logits: Tensor) -> list[slice]:
    return spans(len(logits), max(tile_elements(logits.device) // logits.shape[1], 1))
