"""Each token's position, and the length of its document."""

import numpy as np

from safeops._core.checks import Array
from safeops.llama import _rotary
from safeops.llama._record import Batch, Call, Inputs


def for_layers(call: Call, inputs: Inputs, *, is_unpadded: bool, marks_documents: bool) -> tuple[Array, Array | None]:
    """[B, S] or [axes, B, S] positions, and document lengths where the rotary scaling follows them."""
    batch, positions = inputs.batch, inputs.positions
    by_length = _rotary.depends_on_length(call.patch.family, call.module)
    if inputs.position_axes is not None:
        rotated = inputs.position_axes[-call.patch.family.position_axes :]  # Without the one that only marks.
        lengths = _rotary.document_lengths(batch.real, batch.splits, rotated.max(0)) if by_length else None
        return (inputs.position_axes if marks_documents else rotated).astype(np.int64), lengths
    is_absolute = by_length or call.patch.family.absolute_positions  # Otherwise only distances matter.
    if positions is not None:
        if batch.splits.any() and (is_absolute or marks_documents):
            positions = _restarted(batch, positions)
    elif is_unpadded or batch.splits.any() or (is_absolute and inputs.mask.dense is None):
        positions = _within_documents(batch, inputs.mask.keys)
    else:  # As stock counts, so that a later call can continue the cache with ids of its own.
        positions = np.broadcast_to(np.arange(batch.real.shape[1]) + batch.past, batch.real.shape)
    lengths = _rotary.document_lengths(batch.real, batch.splits, positions) if by_length else None
    return positions.astype(np.int64), lengths


def _within_documents(batch: Batch, keys: Array) -> Array:
    """Columns, counted from the first real token of each document."""
    columns = np.arange(keys.shape[1] - batch.real.shape[1], keys.shape[1])
    starts = np.maximum.accumulate(np.where(batch.splits, columns, keys.argmax(1)[:, None]), axis=1)
    positions: Array = (columns - starts).clip(min=0) + (batch.past - columns[0])
    return positions


def _restarted(batch: Batch, positions: Array) -> Array:
    """The same distances within each document, with every further document starting at 0."""
    start = np.maximum.accumulate(np.where(batch.splits, np.arange(positions.shape[1]), 0), axis=1)
    restarted: Array = (positions - np.where(start > 0, np.take_along_axis(positions, start, 1), 0)).clip(min=0)
    return restarted
