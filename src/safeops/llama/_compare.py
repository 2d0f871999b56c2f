"""A patched causal model against the stock one, which is run on each row alone."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops.errors import UnsupportedError
from safeops.llama._patch import patch_flash_attn, patch_info, unpatch

LENGTHS = (40, 23, 9)
"""Of the rows. Shorter ones have hidden faults."""
_GRADIENT_ELEMENTS = 2**26


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    error: float = 0.0
    """The largest over the logits, the loss and each gradient, as a share of that result's size."""
    worst: str = ""
    """Which result that was."""
    path: str | None = None
    backend: str | None = None
    reason: str = ""
    """Why the call took its path, or why it was refused."""
    is_refused: bool = False
    why_unfused: str | None = None


class _Results(NamedTuple):
    logits: Tensor | None
    loss: Tensor
    gradients: dict[str, Tensor]
    norm: float = torch.inf
    """Errors are those of the worst entry. In half precision, whose rounding has outliers, they are Euclidean."""


def compare_with_rows_alone(model: Any) -> list[Comparison]:
    """Raises UnsupportedError if the patch does not serve `model`. It is left stock, and in eval mode."""
    unpatch(patch_flash_attn(model))
    model.eval()  # No dropout and no router noise.
    text = getattr(model.config, "text_config", model.config)
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False  # The balancing loss is a mean over the batch, which no row has alone.
    generator, vocabulary = torch.Generator().manual_seed(0), model.get_output_embeddings().out_features
    # Special tokens sit at either end of a vocabulary.
    rows = [torch.randint(vocabulary // 8, vocabulary * 3 // 4, (n,), generator=generator) for n in LENGTHS]
    rows = [row.to(model.device) for row in rows]
    alone = ({"input_ids": row[None], "attention_mask": torch.ones_like(row[None])} for row in rows)
    logits = [model(**inputs, use_cache=False).logits[0].float() for inputs in alone]
    total = sum(
        F.cross_entropy(scores[:-1], row[1:], reduction="sum") for scores, row in zip(logits, rows, strict=True)
    )
    expected = _results(model, torch.cat(logits), total / (sum(LENGTHS) - len(LENGTHS)))
    try:
        found = []
        for option in ("", ", with a cache", ", fused loss"):
            patch_flash_attn(model, fused_loss="fused" in option)
            model.training = "fused" in option  # The head's own flag is all that the fused loss asks for.
            for name, batch in _batches(rows):
                found.append(_compare(name + option, model, {**batch, "use_cache": "cache" in option}, expected))
        return found
    finally:
        unpatch(model.eval())


def _batches(rows: list[Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for side in ("right", "left"):
        margins = [(0, max(LENGTHS) - len(row))[:: 1 if side == "right" else -1] for row in rows]
        labels = torch.stack([F.pad(row, margin, value=-100) for row, margin in zip(rows, margins, strict=True)])
        batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
        yield f"padded on the {side}", batch
    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
    yield "packed", {"input_ids": ids, "position_ids": positions.to(ids.device), "labels": ids}


def _results(model: Any, logits: Tensor | None, loss: Any) -> _Results:
    """The gradients are those of the smallest parameters, so that a large model needs no second copy."""
    chosen, elements = {}, 0
    if torch.finfo(model.dtype).bits < 32:  # Rounding may pick another expert, whose gradient then differs wholly.
        return _Results(None if logits is None else logits.detach(), loss.detach(), {}, norm=2)
    for name, parameter in sorted(model.named_parameters(), key=lambda item: item[1].numel()):
        if parameter.requires_grad and (elements := elements + parameter.numel()) <= _GRADIENT_ELEMENTS:
            chosen[name] = parameter
    found = torch.autograd.grad(loss, list(chosen.values()), allow_unused=True, materialize_grads=True)
    gradients = {f"the gradient of {name}": gradient for name, gradient in zip(chosen, found, strict=True)}
    return _Results(None if logits is None else logits.detach(), loss.detach(), gradients)


def _compare(name: str, model: Any, batch: dict[str, Any], expected: _Results) -> Comparison:
    try:
        output = model(**batch)
    except UnsupportedError as error:
        return Comparison(name=name, is_refused=True, reason=str(error).partition("\n")[0])
    info = patch_info(model)
    actual = _results(model, None if info.fused_loss else output.logits[batch["labels"] >= 0], output.loss)
    off_by = functools.partial(_error, norm=expected.norm)
    errors = {"the loss": off_by(actual.loss, expected.loss)}
    if actual.logits is not None and expected.logits is not None:
        errors["the logits"] = off_by(actual.logits, expected.logits)
    # Where the true gradient is 0, both sides hold only rounding noise.
    floor = max((float(x.abs().max()) for x in expected.gradients.values() if x.numel()), default=0) / 100
    errors |= {key: off_by(actual.gradients[key], x, floor) for key, x in expected.gradients.items() if x.numel()}
    worst = max(errors, key=errors.__getitem__)
    return Comparison(
        name=name,
        error=errors[worst],
        worst=worst,
        path=info.path,
        backend=info.backend,
        reason=info.reason,
        why_unfused=info.passed_over.get("fused_loss"),
    )


def _error(actual: Tensor, expected: Tensor, floor: float = 1e-12, *, norm: float) -> float:
    difference = (actual.float() - expected.float()).norm(norm).nan_to_num(torch.inf)
    return float(difference) / max(float(expected.norm(norm)), floor)
