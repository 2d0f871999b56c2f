"""Teacher-forced loss, summed for each row so that no batching can change it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from safeops.evaluation._model import Model
from safeops.evaluation._rows import IGNORE, Row, collate


def token_budget(model: Model) -> int:
    """Tokens whose logits take about 128 MiB on a CPU, and 1 GiB elsewhere."""
    return max((2**25 if model.device.type == "cpu" else 2**28) // (model.vocabulary or 2**15), 1)


def losses(model: Model, rows: Sequence[Row], pad: int, smoothing: float) -> list[tuple[float, int]]:
    """Each row's summed loss and its number of targets. A decoder-only row's labels lie beside its ids."""
    arguments = collate(rows, model, pad)
    if "use_cache" in model.parameters or hasattr(model.config, "use_cache"):
        arguments["use_cache"] = False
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
