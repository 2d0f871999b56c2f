"""Position ids with several axes, as vision-language models have."""

import numpy as np
from torch import Tensor

from safeops._core.checks import (
    Array,
)
from safeops.errors import PositionError
from safeops.padding.internal import require_position_ids


def require_positions(ids: object, rows: int, length: int, axes: int) -> Tensor:
    """A family with several axes also takes [axes, B, S], or one more axis ahead that counts along the text."""
    if axes == 1 or not (isinstance(ids, Tensor) and ids.ndim == 3):
        return require_position_ids(ids, rows, length)
    if len(ids) not in (1, axes, axes + 1):
        raise PositionError(
            f"position_ids has shape {tuple(ids.shape)}.\n"
            f"Pass {axes} ids for each token, shape {(axes, rows, length)}, or leave them out."
        )
    require_position_ids(ids[0], rows, length)
    return ids if len(ids) > 1 else ids[0]


def along_text(ids: Array, axes: int) -> Array:
    """[B, S] ids that restart where a document does. An image's own axes fall and repeat without one."""
    if ids.ndim == 2:
        return ids
    return np.asarray(ids[0] if len(ids) > axes else ids.any(0), dtype=np.int64)
