"""Teacher-forced loss, summed for each row so that no batching can change it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from safeops._core.backends import compute_dtype
from safeops.evaluation._model import Model
from safeops.evaluation.data._rows import IGNORE, Row, collate


def token_budget(model: Model) -> int:
    """Tokens whose logits take about 128 MiB on a CPU, and on a GPU 1 GiB or a quarter of its free memory."""
    device, vocabulary = model.device, model.vocabulary or 2**15
    least = max((2**25 if device.type == "cpu" else 2**28) // vocabulary, 1)
    if device.type != "cuda" or model.is_sharded:  # A sharded model's batch cannot be tried again.
        return least
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(least, min(free // 16 // vocabulary, 65536))


def _arguments(model: Model, rows: Sequence[Row], pad: int) -> dict[str, Any]:
    has_cache = "use_cache" in model.parameters or hasattr(model.config, "use_cache")
    return collate(rows, model, pad) | ({"use_cache": False} if has_cache else {})


def losses(model: Model, rows: Sequence[Row], pad: int, smoothing: float) -> list[tuple[float, int]]:
    """Each row's summed loss and its number of targets. A decoder-only row's labels lie beside its ids."""
    arguments = _arguments(model, rows, pad)
    targets = arguments.pop("labels")
    if not model.is_seq2seq:
        targets = F.pad(targets[:, 1:], (0, 1), value=IGNORE)
    elif "decoder_input_ids" not in arguments:
        if hasattr(model.core, "prepare_decoder_input_ids_from_labels"):
            arguments["decoder_input_ids"] = model.core.prepare_decoder_input_ids_from_labels(labels=targets.clone())
        else:
            arguments["labels"] = targets
    logits = model.module(**arguments, return_dict=True)["logits"][:, -targets.shape[1] :]  # After any virtual tokens.
    sums = [
        F.cross_entropy(row.float(), own, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing)
        for row, own in zip(logits, targets.to(logits.device), strict=True)
    ]
    return list(zip(torch.stack(sums).tolist(), (targets != IGNORE).sum(1).tolist(), strict=True))


def differs_from_models(model: Model, rows: Sequence[Row], pad: int) -> bool:
    """Whether the model's own loss is another, on the shortest row. Some add terms, and some do not shift labels."""
    with_targets = [row for row in rows if (row.tokens["labels"][1:] != IGNORE).any()]
    if not with_targets:
        return False
    row = min(with_targets, key=lambda row: row.length + len(row.tokens["labels"]))
    with model.evaluating():
        [(total, count)] = losses(model, [row], pad, 0.0)
        own = float(model.module(**_arguments(model, [row], pad), return_dict=True)["loss"])
    rounding = max(4 * torch.finfo(compute_dtype(model.device, model.core.dtype)).eps, 1e-4)
    return not (math.isnan(total) or math.isclose(own, total / count, rel_tol=rounding, abs_tol=rounding))
