"""The reference model that a trainer of TRL loads is patched like its policy, before it is wrapped or used."""

import importlib
from dataclasses import replace
from typing import Any

from safeops._hf.installer import Function
from safeops.errors import UnsupportedError
from safeops.llama._state import mark_of
from safeops.llama.trainers.trl import Policy, assist


def install() -> None:
    for name in ("DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"):
        assist(name, "__init__", "create_model_from_path", _load_patched, after=_note_stock_reference)


def _load_patched(policy: Policy, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    reference = stock(*args, **kwargs)
    # It is never trained, so it gets none of the options that serve a backward.
    settings = replace(policy.patch.settings, fused_loss=False, activation_budget=None)
    try:
        importlib.import_module("safeops.llama.attach.model").attach(reference, settings)  # That imports this.
    except UnsupportedError as error:
        policy.patch.report.warn_once("reference", f"The reference model is not patched: {error}")
    return reference


def _note_stock_reference(policy: Policy) -> None:
    reference = getattr(policy.trainer, "ref_model", None)
    if reference is not None and not any(map(mark_of, reference.modules())):
        policy.patch.report.warn_once(
            "reference",
            "The model is patched, but the ref_model that you passed is not, so it computes all the padding and "
            "every copy of a prompt. Call patch_flash_attn(ref_model) before you make the trainer.",
        )
