"""Checked replacements for the functions of `flash_attn.bert_padding`."""

import numpy as np
from torch import Tensor

from safeops._core import backends
from safeops._core.backends import Backend
from safeops._core.checks import (
    Array,
    fetch,
    first,
    place,
    require_count,
    require_integers,
    require_tensor,
    upload,
)
from safeops._core.torch_private import never_compiled
from safeops.errors import InputError, MaskError
from safeops.padding._documents import find_splits
from safeops.padding._layout import SequenceLayout
from safeops.padding._masks import MaskReader
from safeops.padding._rows import RowIndex


@never_compiled
def unpad_input(
    hidden_states: Tensor,
    attention_mask: Tensor,
    unused_mask: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the real tokens of [B, S, ...] `hidden_states`.

    `unused_mask` marks slots that are kept although no token is in them. Returns the [T, ...] tokens,
    their flat indices, the cumulative lengths, the longest length, and each sequence's used length.

    Examples:
        >>> import torch
        >>> tokens, indices, *_ = unpad_input(torch.ones(2, 3, 8), torch.tensor([[1, 1, 0], [1, 0, 0]]))
        >>> tokens.shape, indices
        (torch.Size([3, 8]), tensor([0, 1, 3]))
    """
    batch, length = _require_rank("hidden_states", hidden_states, 2).shape[:2]
    used_reader = MaskReader(require_tensor("attention_mask", attention_mask, MaskError), batch, length)
    unused_reader = MaskReader(unused_mask, batch, length, name="unused_mask")
    host = fetch(used_reader.wanted | unused_reader.wanted)
    used = used_reader.read(host)
    kept = used.keys
    # Zeros are no riddle here: this mask is never additive.
    if unused_mask is not None and host["unused_mask"].any():
        unused = unused_reader.read(host).keys
        if (both := unused & used.keys).any():
            raise MaskError(
                f"attention_mask and unused_mask both mark {place(first(both))}.\n"
                "Mark in unused_mask only slots that hold no token."
            )
        kept = kept | unused
    device = hidden_states.device
    layout = SequenceLayout._from_host(kept, find_splits(used, kept.shape[1]), device)
    used_lengths = np.diff(np.append(0, used.keys[kept].cumsum())[layout._offsets]).astype(np.int32)
    tokens = layout.unpad(hidden_states, backend=backend)
    return tokens, layout.indices, layout.cu_seqlens, layout.max_seqlen, upload(used_lengths, device)


@never_compiled
def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int, *, backend: Backend = "auto") -> Tensor:
    """Put [T, ...] tokens back at `indices` of a [batch, seqlen, ...] tensor of zeros."""
    size = require_count("batch", batch) * require_count("seqlen", seqlen)
    tokens = len(_require_rank("hidden_states", hidden_states, 1))
    rows = _read_indices(indices, size, f"a batch of {batch} x {seqlen}")
    if len(rows) != tokens:
        raise InputError(
            f"indices has {len(rows)} entries but hidden_states has {tokens} rows.\n"
            "Pass the indices that unpad_input returned for these tokens."
        )
    if (repeated := _first_repeat(rows)) is not None:
        raise InputError(f"indices holds {repeated} more than once.\nGive each token a place of its own.")
    return RowIndex(rows, size).scatter(hidden_states, (batch, seqlen), backend)


@never_compiled
def index_first_axis(input: Tensor, indices: Tensor, *, backend: Backend = "auto") -> Tensor:
    """`input[indices]` for 1-D indices in range. The gradients of a repeated row add up."""
    rows = _read_indices(indices, len(_require_rank("input", input, 1)), "input")
    if _first_repeat(rows) is None:
        return RowIndex(rows, len(input)).gather(input, backend)
    if backends.use_kernel(backend, input.device):
        # The kernel's backward copies and cannot add, so it moves each row once and torch repeats them.
        distinct, rows = np.unique(rows, return_inverse=True)
        input = RowIndex(distinct, len(input)).gather(input, backend)
    return input.index_select(0, upload(rows, input.device))


def _require_rank(name: str, value: object, rank: int) -> Tensor:
    tensor = require_tensor(name, value)
    if tensor.ndim < rank:
        raise InputError(f"{name} has shape {tuple(tensor.shape)} but needs at least {rank} axes.")
    return tensor


def _read_indices(indices: Tensor, size: int, target: str) -> Array:
    if require_integers("indices", indices).ndim != 1:
        raise InputError(f"indices has shape {tuple(indices.shape)}.\nPass a 1-D tensor of row numbers.")
    rows = fetch({"indices": indices})["indices"].astype(np.int64, copy=False)
    if (bad := (rows < 0) | (rows >= size)).any():
        at = first(bad)
        raise InputError(
            f"indices has {rows[at]} at {place(at)}, but {target} has {size} rows.\n"
            "Build the indices from the 2-D mask of this same batch."
        )
    return rows


def _first_repeat(rows: Array) -> int | None:
    if (rows[1:] > rows[:-1]).all():
        return None
    ordered = np.sort(rows)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeats[0]) if len(repeats) else None
