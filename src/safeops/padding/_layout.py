"""The checked description of a batch of sequences."""

import functools

import numpy as np
import torch
from torch import Tensor

from safeops._core.backends import Backend
from safeops._core.checks import Array, fetch, require_tensor, upload
from safeops._core.torch_private import never_compiled
from safeops.errors import InputError, MaskError
from safeops.padding._documents import find_splits, read_offsets, require_offsets, require_position_ids
from safeops.padding._masks import MaskReader
from safeops.padding._rows import RowIndex


class SequenceLayout:
    """Which tokens of a padded batch are real, and which sequence each belongs to.

    Build one with `from_mask` or `from_cu_seqlens`. It never changes afterwards, does not follow edits to
    the tensors that it was built from, and serves tensors on any device without another host sync.

    Examples:
        >>> layout = SequenceLayout.from_mask(torch.tensor([[1, 1, 2, 0], [0, 1, 1, 1]]))
        >>> layout.lengths
        (2, 1, 3)
        >>> layout.unpad(torch.arange(8).view(2, 4))
        tensor([0, 1, 2, 5, 6, 7])
    """

    def __init__(self, _lengths: Array, _real: Array | None, _device: torch.device) -> None:
        self._lengths = tuple(_lengths.tolist())
        self._offsets = np.append(0, _lengths.cumsum()).astype(np.int32)
        self._longest = int(_lengths.max(initial=0))
        self._real = _real
        self._device = _device
        self._offsets_on: dict[torch.device, Tensor] = {}

    @classmethod
    def _from_host(cls, real: Array, splits: Array | None, device: torch.device) -> "SequenceLayout":
        """One sequence for each row, empty or not, and one more at each split."""
        counts = real.sum(1)
        starts = counts.cumsum() - counts
        if splits is not None:
            starts = np.sort(np.append(starts, np.flatnonzero(splits[real])))
        return cls(np.diff(starts, append=counts.sum()), real, device)

    @classmethod
    @never_compiled
    def from_mask(cls, mask: Tensor, position_ids: Tensor | None = None) -> "SequenceLayout":
        """Read a [B, S] mask (bool, 0/1, additive or segment numbers) or a causal 4-D one.

        Unless the mask numbers the documents, a new one starts at each real token whose position id
        is 0, or falls to the row's first id or below. A row with no real token gives one empty sequence.
        """
        shape = tuple(require_tensor("mask", mask, MaskError).shape)
        if len(shape) not in (2, 4):
            raise MaskError(f"mask has shape {shape}.\nPass shape (B, S), 1 for a token and 0 for padding.")
        reader = MaskReader(mask, shape[0], shape[-1], heads=shape[1], name="mask")
        if position_ids is not None:
            require_position_ids(position_ids, shape[0], shape[-1])
        host = fetch({**reader.wanted, "position_ids": position_ids})
        meaning = reader.read(host)
        if meaning.dense is not None:
            raise MaskError(
                f"mask has shape {shape} and is not causal plus padding, so no layout describes it.\n"
                "Pass the 2-D padding mask, or use scaled_dot_product_attention with this one."
            )
        splits = find_splits(meaning, shape[-1], positions=host.get("position_ids"))
        return cls._from_host(meaning.keys, splits, mask.device)

    @classmethod
    @never_compiled
    def from_cu_seqlens(cls, cu_seqlens: Tensor) -> "SequenceLayout":
        """Read cumulative lengths such as (0, 3, 8): one unpadded row. Sequences may be empty."""
        host = fetch({"offsets": require_offsets("cu_seqlens", cu_seqlens)})
        return cls(np.diff(read_offsets("cu_seqlens", host["offsets"])), None, cu_seqlens.device)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The real tokens in each sequence."""
        return self._lengths

    @property
    def max_seqlen(self) -> int:
        return self._longest

    @property
    def num_tokens(self) -> int:
        return int(self._offsets[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        """The padded (B, S)."""
        return (1, self.num_tokens) if self._real is None else self._real.shape

    @property
    def cu_seqlens(self) -> Tensor:
        """A new int32 tensor of cumulative lengths."""
        return upload(self._offsets, self._device)

    @property
    def indices(self) -> Tensor:
        """A new int64 tensor with each real token's place in the flattened batch."""
        return upload(self._rows.rows, self._device)

    def unpad(self, x: Tensor, *, backend: Backend = "auto") -> Tensor:
        """[B, S, ...] to [T, ...]."""
        if require_tensor("x", x).shape[:2] != self.shape:
            raise InputError(f"x has shape {tuple(x.shape)} but the layout needs it to start with {self.shape}.")
        return self._rows.gather(x.flatten(0, 1), backend)

    def pad(self, x: Tensor, *, backend: Backend = "auto") -> Tensor:
        """[T, ...] to [B, S, ...], with zeros at padding."""
        if require_tensor("x", x).shape[:1] != (self.num_tokens,):
            raise InputError(f"x has shape {tuple(x.shape)} but the layout needs {self.num_tokens} rows.")
        return self._rows.scatter(x, self.shape, backend)

    def __repr__(self) -> str:
        return f"SequenceLayout(shape={self.shape}, sequences={len(self.lengths)}, tokens={self.num_tokens})"

    @property
    def _is_padded(self) -> bool:
        return self._real is not None and self.num_tokens < self._real.size

    @functools.cached_property
    def _rows(self) -> RowIndex:
        if self._real is None:
            return RowIndex(np.arange(self.num_tokens), self.num_tokens)
        return RowIndex(np.flatnonzero(self._real), self._real.size)

    @functools.cached_property
    def _has_holes(self) -> bool:
        """Whether padding lies between two tokens of one sequence."""
        if not self._is_padded:
            return False
        after_gap = np.flatnonzero(np.diff(self._rows.rows) > 1) + 1
        return not np.isin(after_gap, self._offsets).all()

    def _cu_seqlens_on(self, device: torch.device) -> Tensor:
        if device not in self._offsets_on:
            self._offsets_on[device] = upload(self._offsets, device)
        return self._offsets_on[device]
