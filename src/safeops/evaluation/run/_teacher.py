"""Teacher-forced loss, summed for each row so that no batching can change it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core.backends import compute_dtype
from safeops._core.checks import Array
from safeops._core.memory import free_on_gpu
from safeops._hf import generation
from safeops.evaluation._model import Model
from safeops.evaluation.data._rows import IGNORE, Row, collate


class Loss(NamedTuple):
    total: float
    tokens: int
    routing: Array | None = None
    """For a mixture of experts that balances them: how often each was chosen, and its summed probability."""


def token_budget(model: Model) -> int:
    """Tokens whose logits take about 128 MiB on a CPU, and on a GPU 1 GiB or a quarter of its free memory."""
    device, vocabulary = model.device, model.vocabulary or 2**15
    least = max((2**25 if device.type == "cpu" else 2**28) // vocabulary, 1)
    if device.type != "cuda" or model.is_sharded:  # A sharded model's batch cannot be tried again.
        return least
    return max(least, min(free_on_gpu(device) // 16 // vocabulary, 65536))


def _arguments(model: Model, rows: Sequence[Row], pad: int) -> dict[str, Any]:
    has_cache = "use_cache" in model.parameters or hasattr(model.config, "use_cache")
    return collate(rows, model, pad) | ({"use_cache": False} if has_cache else {})


def losses(model: Model, module: Any, rows: Sequence[Row], pad: int, smoothing: float) -> list[Loss]:
    """Each row's summed loss and its number of targets. `module` is the model's, or a view of it."""
    arguments = _arguments(model, rows, pad)
    targets = arguments.pop("labels")
    if not model.is_seq2seq:
        targets = F.pad(targets[:, 1:], (0, 1), value=IGNORE)
    elif "decoder_input_ids" not in arguments:
        if hasattr(model.core, "prepare_decoder_input_ids_from_labels"):
            arguments["decoder_input_ids"] = model.core.prepare_decoder_input_ids_from_labels(labels=targets.clone())
        else:
            arguments["labels"] = targets
    output = module(**arguments, return_dict=True)
    logits = output["logits"][:, -targets.shape[1] :]  # After any virtual tokens.
    sums = [
        F.cross_entropy(row.float(), wanted, ignore_index=IGNORE, reduction="sum", label_smoothing=smoothing)
        for row, wanted in zip(logits, targets.to(logits.device), strict=True)
    ]
    routing: Any = _routing(model, output.get("router_logits"), arguments.get("attention_mask")) or [None] * len(rows)
    return list(map(Loss, torch.stack(sums).tolist(), (targets != IGNORE).sum(1).tolist(), routing))


def _routing(model: Model, layers: Any, mask: Tensor | None) -> list[Array] | None:
    chosen = generation.balancing(model.core, model.config)[1]
    if not (chosen and layers and mask is not None):
        return None
    if not all(isinstance(logits, Tensor) and logits.shape[:-1].numel() == mask.numel() for logits in layers):
        return None
    total: Any = 0
    for logits in layers:
        odds = logits.to(mask.device).view(*mask.shape, -1).softmax(2).float()
        counts = torch.zeros_like(odds).scatter_(2, odds.topk(chosen).indices, 1)
        total = total + torch.stack([(values * (mask != 0)[..., None]).sum(1) for values in (counts, odds)], 1)
    return list(total.double().numpy(force=True))


def mean(model: Model, rows: Sequence[Loss], with_balancing: bool) -> float:
    """The loss that the model would give for these rows as one batch."""
    loss = sum(row.total for row in rows) / max(sum(row.tokens for row in rows), 1)
    routing = [row.routing for row in rows if row.routing is not None]
    if not (with_balancing and routing):
        return loss
    counts, odds = np.sum(routing, 0)
    weight = generation.balancing(model.core, model.config)[0]
    return loss + weight * len(odds) * float(counts @ odds / odds.sum() ** 2)  # Each token's odds add up to 1.


def agree(model: Model, first: float, second: float) -> bool:
    """Whether two losses differ by no more than rounding."""
    rounding = max(2 * torch.finfo(compute_dtype(model.device, model.core.dtype)).eps, 1e-4)
    return math.isclose(first, second, rel_tol=rounding, abs_tol=rounding)


def differs_from_models(model: Model, rows: Sequence[Row], pad: int) -> bool:
    """Whether the model means another loss, on the shortest row. Some add terms, and some do not shift labels."""
    with_targets = [row for row in rows if (row.tokens["labels"][1:] != IGNORE).any()]
    if not with_targets:
        return False
    row = min(with_targets, key=lambda row: row.length + len(row.tokens["labels"]))
    arguments = _arguments(model, [row], pad)
    labels = arguments["labels"][0].clone()
    with model.evaluating():
        [loss] = losses(model, model.module, [row], pad, 0.0)
        output = model.module(**arguments, return_dict=True)
    # Some releases give an encoder-decoder the causal loss by mistake, which shifts its labels a second time.
    logits = output["logits"][0, -len(labels) :].float()
    shifted = [float(F.cross_entropy(logits[:-1], labels[1:].to(logits.device)))] if model.is_seq2seq else []
    known = loss.total / loss.tokens, *shifted
    return not (math.isnan(loss.total) or any(agree(model, float(output["loss"]), value) for value in known))
