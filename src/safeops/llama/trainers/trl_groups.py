"""GRPO and RLOO scatter a prompt's rows over the micro-batches. This gathers them, where the update stays the same."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._hf import origin
from safeops._hf.installer import Function
from safeops.llama.attach.survey import survey_model
from safeops.llama.call import dropout
from safeops.llama.call.decide import decide
from safeops.llama.call.values import Batch, Call, Wanted
from safeops.llama.trainers.trl import Policy, assist

_SUMS_OVER_ROWS = ("cispo", "dapo", "dr_grpo", "grpo", "luspo", "sapo", "vespo")
"""GRPO's loss types in which a row's weight does not depend on the other rows of its micro-batch."""
_SEE_A_MICRO_BATCH = (
    *("training_step", "_prepare_inputs", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"),
    *("get_off_policy_mask", "get_gamma_weights"),
)
_NEUTRAL = {"top_entropy_quantile": 1.0, "entropy_coef": 0.0, "use_adaptive_entropy": False, "aux_loss_enabled": False}
"""At any other value, these attributes of a trainer take a statistic over a micro-batch."""


def install() -> None:
    for name in ("GRPOTrainer", "RLOOTrainer"):
        assist(name, "_prepare_inputs", "split_tensor_dict", _split)


def _split(policy: Policy, stock: Function, rows: dict[str, Any], count: int, /, *args: Any, **kwargs: Any) -> Any:
    # Runs of this many micro-batches lie within one optimizer step, in every iteration and wherever an epoch ends.
    together = math.gcd(count, policy.trainer.args.gradient_accumulation_steps)
    if together > 1 and rows.get("images") is None and _would_share(policy):
        if why_not := _why_grouping_matters(policy) or _why_not_rows(rows, count):
            policy.patch.report.warn_once(
                "grouping",
                f"The rows of each prompt stay scattered over the micro-batches, so less is shared: {why_not}.",
            )
        else:
            rows = _by_prompt(rows, count // together)
    return stock(rows, count, *args, **kwargs)


def _would_share(policy: Policy) -> bool:
    """If not, TRL's order by length is the better one. A model that shares has no part that couples rows."""
    base, patch = policy.base, policy.patch
    call = Call(
        patch=patch, role="base", module=base, arguments={}, is_stock=origin.has_stock_forward(base), outer=None
    )
    batch = Batch.from_lengths([1], ids=np.zeros((1, 1), dtype=np.int64), wanted=Wanted(gradients=True))
    survey = survey_model(call)
    route = decide(survey, batch, patch.settings)
    if dropout.is_only_obstacle(survey, route):  # Scattered rows would hide the gain.
        dropout.offer(patch.report, survey)
    return route.why_not_shared is None


def _why_grouping_matters(policy: Policy) -> str | None:
    trainer = policy.trainer
    for name in _SEE_A_MICRO_BATCH:
        if (method := getattr(trainer, name, None)) is not None and not _is_stock(method):
            return f"{type(trainer).__name__} overrides {name}"
    if not origin.predicts_next_token(policy.head) or origin.unknown_hook(policy.head):
        return f"{type(policy.head).__name__} has a forward or a hook of its own"
    if hasattr(trainer, "loss_type") and trainer.loss_type not in _SUMS_OVER_ROWS:
        return f"with loss_type={trainer.loss_type!r} the update depends on the grouping"
    if hasattr(trainer, "liger_grpo_loss"):
        return "with Liger's loss the update depends on the grouping"
    for name, neutral in _NEUTRAL.items():
        if (value := getattr(trainer, name, neutral)) != neutral:
            return f"with {name}={value} the update depends on the grouping"
    return None


def _is_stock(method: Function) -> bool:
    """TRL's experimental trainers subclass these two, and have other losses."""
    is_theirs = origin.comes_from(method, "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer", "transformers")
    return is_theirs and origin.packages_of(method) <= {"trl", "transformers", "torch", "safeops"}


def _why_not_rows(rows: dict[str, Any], count: int) -> str | None:
    prompts = rows.get("prompt_ids")
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or len(prompts) % count:
        return "the batch does not have the prompt_ids that safeops expects"
    for name, value in rows.items():
        if not _is_common(value) and not (isinstance(value, Tensor | list) and len(value) == len(prompts)):
            return f"{name} does not have one entry for each row"
    return None


def _is_common(value: object) -> bool:
    return value is None or (isinstance(value, Tensor) and value.ndim == 0)


def _by_prompt(rows: dict[str, Any], parts: int) -> dict[str, Any]:
    """Each equal part, sorted by a hash of the prompt, which needs no host sync. A clash only shares less."""
    prompts = rows["prompt_ids"]
    columns = torch.arange(1, prompts.shape[1] + 1, device=prompts.device)
    hashes = (prompts * (columns * columns * 48271 % (2**31 - 1))).sum(1).view(parts, -1)
    starts = torch.arange(0, len(prompts), hashes.shape[1], device=prompts.device)
    order = (hashes.argsort(dim=1, stable=True) + starts[:, None]).flatten()

    def ordered(value: Any) -> Any:
        return value[order.to(value.device)] if isinstance(value, Tensor) else [value[row] for row in order.tolist()]

    return {name: value if _is_common(value) else ordered(value) for name, value in rows.items()}
