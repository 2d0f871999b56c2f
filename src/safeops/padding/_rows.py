"""Moving rows by a checked index: the reference, and the way to the kernels."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core import backends
from safeops._core.backends import Backend
from safeops._core.checks import Array, upload
from safeops._core.torch_private import reshape_new
from safeops_kernels._launch import allocate


class RowIndex:
    """Distinct rows out of `size`, in range, with a cached copy for each device."""

    def __init__(self, rows: Array, size: int) -> None:
        self.rows = rows.astype("int64", copy=False)
        self.size = size
        self._index: dict[torch.device, Tensor] = {}
        self._inverse: dict[torch.device, Tensor] = {}
        self._places: dict[tuple[int, torch.device], tuple[Tensor, ...]] = {}

    def index(self, device: torch.device) -> Tensor:
        if device not in self._index:
            self._index[device] = upload(self.rows, device)
        return self._index[device]

    def places(self, length: int, device: torch.device) -> tuple[Tensor, ...]:
        """The index as rows and columns of a batch of that `length`."""
        if (length, device) not in self._places:
            self._places[length, device] = tuple(upload(part, device) for part in np.divmod(self.rows, length))
        return self._places[length, device]

    def inverse(self, device: torch.device) -> Tensor:
        """For each of the `size` rows, its place in the index, or -1."""
        if device not in self._inverse:
            with torch.inference_mode(False):
                places = torch.arange(len(self.rows), device=device)
                self._inverse[device] = places.new_full((self.size,), -1).scatter_(0, self.index(device), places)
        return self._inverse[device]

    def gather(self, x: Tensor, backend: Backend = "auto") -> Tensor:
        """[size, ...] to [len(rows), ...]."""
        if _use_kernel(backend, x):
            rows = _gather_rows(x, self.index(x.device), self.inverse(x.device))
            return reshape_new(rows, (len(rows), *x.shape[1:]))
        return x.index_select(0, self.index(x.device))

    def scatter(self, x: Tensor, leading: tuple[int, ...], backend: Backend = "auto") -> Tensor:
        """[len(rows), ...] to [*leading, ...], which makes `size` rows, with zeros in the others."""
        if _use_kernel(backend, x):
            rows = _gather_rows(x, self.inverse(x.device), self.index(x.device))
        else:  # Unlike index_copy_, this does not keep `x` alive for the backward.
            rows = allocate(x, self.size, *x.shape[1:]).zero_().index_put_((self.index(x.device),), x)
        return reshape_new(rows, (*leading, *x.shape[1:]))


class RepeatedRows:
    """Rows out of `size`, in range, that may repeat. -1 stands for a row of zeros."""

    def __init__(self, rows: Array, size: int) -> None:
        self.rows, self.size = rows.astype("int64", copy=False), size
        self._picks: dict[torch.device, tuple[Tensor, Tensor | None]] = {}
        self._groups: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def gather(self, x: Tensor) -> Tensor:
        """[size, ...] to [len(rows), ...]. The backward adds up a row's gradients in the same order at every run."""
        return self.gather_each(x)[0]

    def gather_each(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        has_backward = torch.is_grad_enabled() and all(x.requires_grad for x in tensors)
        if len(tensors) > 1 and not has_backward:
            return tuple(map(self.gather, tensors))
        if not has_backward or tensors[0].device.type not in ("cpu", "cuda") or backends.is_transformed():
            return tuple(map(self._pick, tensors))
        gathered: tuple[Tensor, ...] = _GatherRepeated.apply(self, *tensors)
        return gathered

    def _pick(self, x: Tensor) -> Tensor:
        if x.device not in self._picks:
            zeros = np.flatnonzero(self.rows < 0)
            self._picks[x.device] = upload(self.rows.clip(0), x.device), upload(zeros, x.device) if len(zeros) else None
        index, zero_rows = self._picks[x.device]
        out = x.index_select(0, index)
        return out if zero_rows is None else out.index_fill_(0, zero_rows, 0)

    def _add_up(self, x: Tensor) -> Tensor:
        """On CUDA `index_select`'s own backward adds atomically: in no fixed order, and rounding after each term."""
        if x.device not in self._groups:
            ends = np.bincount(self.rows + 1, minlength=self.size + 1).cumsum()
            order = self.rows.argsort(kind="stable")[ends[0] :]
            self._groups[x.device] = upload(order, x.device), upload(ends[:-1] - ends[0], x.device)
        members, starts = self._groups[x.device]
        rows = x.reshape(len(x), math.prod(x.shape[1:])).contiguous()
        return F.embedding_bag(members, rows, starts, mode="sum").view(self.size, *x.shape[1:])


class _GatherRepeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: RepeatedRows, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.rows = rows
        return tuple(map(rows._pick, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(ctx.rows._add_up, grads)


def _use_kernel(backend: Backend, x: Tensor) -> bool:
    return backends.use_kernel(backend, x.device, obstacle="it takes no complex input" if x.is_complex() else None)


def _gather_rows(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    from safeops_kernels.gather_rows import gather_rows

    rows: Tensor = gather_rows(x.reshape(len(x), math.prod(x.shape[1:])), index, inverse)
    return rows


def gather_qkv(
    q: Tensor, k: Tensor, v: Tensor, queries: RowIndex, keys: RowIndex, backend: Backend = "auto"
) -> tuple[Tensor, ...]:
    """[T, H, D] rows from strided [B, S, H, D] views of one dtype, with no padded copy on the way."""
    device = q.device
    if _use_kernel(backend, q):
        from safeops_kernels.gather_qkv import gather_qkv as kernel

        indices = (queries.index(device), queries.inverse(device), keys.index(device), keys.inverse(device))
        return tuple(kernel(q, k, v, *indices))
    return tuple(x[rows.places(x.shape[1], device)] for x, rows in ((q, queries), (k, keys), (v, keys)))
