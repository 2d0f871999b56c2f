"""Prompts that begin alike, as under few-shot examples or a system message: which prefix each shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from safeops._core.backends import compute_dtype
from safeops._core.checks import Array
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import Row, collate
from safeops.padding import SequenceLayout
from safeops.padding.internal import SharedPrefixes


@dataclass(frozen=True, eq=False)
class Prefix:
    ids: Array
    rows: list[int]


def find(rows: Sequence[Row], device: torch.device) -> list[Prefix]:
    """Each row is in at most one, and has a token beyond it. A prefix must save more than its calls cost."""
    least_saving = 256 if device.type == "cpu" else 4096
    lengths = np.array([row.length - 1 for row in rows])
    if lengths.sum() - lengths.max() < least_saving:
        return []
    ids = np.concatenate([row.ids[:-1] for row in rows])[None]
    layout = SequenceLayout.from_cu_seqlens(torch.from_numpy(np.append(0, lengths.cumsum())))
    found = SharedPrefixes.find(layout, ids, np.zeros((1, 1), np.int32))
    with_last = found.shared[found.order]

    def runs(least: int) -> list[tuple[int, Array]]:
        """Neighbours in the order of their tokens that share at least so many, and how many."""
        places = np.split(np.arange(len(rows)), np.flatnonzero(with_last < least)[1:])
        shared = ((int(with_last[run[1:]].min()), found.order[run]) for run in places if len(run) > 1)
        return [(length, run) for length, run in shared if length * (len(run) - 1) >= least_saving]

    # Rows may share a short instruction, and in groups their examples too.
    choices = (runs(2**power) for power in range(3, int(with_last.max()).bit_length()))
    best = max(choices, key=lambda groups: sum(length * (len(run) - 1) for length, run in groups), default=[])
    return [Prefix(rows[run[0]].ids[:length], [rows[n].number for n in sorted(run)]) for length, run in best]


def looks_ahead(options: Options, prefix: Prefix) -> bool:
    """Whether a token's logits follow the next token, as those of some models do that are declared as decoders."""
    model, (first, second) = options.model, prefix.ids[:2]
    rows = [Row.of_ids(prefix.rows[0], np.array([first, token])) for token in (second, int(second == 0))]
    one, other = model.module(**collate(rows, model, options.pad), return_dict=True)["logits"][:, 0].float()
    rounding = max(2 * torch.finfo(compute_dtype(model.device, model.core.dtype)).eps, 1e-5)
    return bool((one - other).abs().max() > rounding * one.abs().max())
