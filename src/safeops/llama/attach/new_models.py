"""Patching each model as it is built."""

import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import transformers
from torch import nn

from safeops import _hf
from safeops._hf import installer, origin
from safeops.errors import UnsupportedError
from safeops.llama._state import Settings, logger, mark_of
from safeops.llama.attach import model as attaching
from safeops.llama.families.declared import FAMILIES, family_of

_for_new_models: dict[str, Any] = {}
"""While the call without a model is in force: its `settings`, and whom to `report` to."""
_UNFINISHED: ContextVar[tuple[weakref.ref[nn.Module], ...]] = ContextVar("safeops_unfinished_models", default=())
"""The models whose constructors are running. One that is built meanwhile is a part of theirs."""


def patch_new_models(
    report: Callable[[str, str | None], None], *, fused_loss: bool = False, fits: bool = False
) -> None:
    """As `patch_flash_attn()`, but a model that cannot be served stays stock.

    `report` is called once for each class of whole model that is built, with its name and why it is not patched.
    """
    settings = Settings(
        backend="auto", on_invalid_position="raise", fused_loss=fused_loss, activation_budget="auto" if fits else None
    )
    _for_new_models.update(settings=settings, report=functools.cache(report))
    _install()


def start(settings: Settings) -> None:
    for family in (family for family in FAMILIES if family.module_name in sys.modules):
        for attention in (cls for cls in family.attention_classes if not origin.is_upstream(cls.forward)):
            raise UnsupportedError(
                f"{attention.__name__}.forward carries another attention patch.\n"
                "Remove the call that installs it; patch_flash_attn() replaces it."
            )
    _for_new_models.update(settings=settings)
    _install()


def stop() -> None:
    _for_new_models.clear()


def is_on() -> bool:
    return bool(_for_new_models)


def _install() -> None:
    _UNFINISHED.set(())
    installer.wrap(transformers.PreTrainedModel, "__init__", _init)
    installer.wrap(transformers.PreTrainedModel, "post_init", _post_init)


def _init(stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    _UNFINISHED.set((*_UNFINISHED.get(), weakref.ref(model)))


def _post_init(stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Every transformers model ends its constructor with `post_init`, even one that skips its parent's."""
    stock(model, *args, **kwargs)
    unfinished = tuple(other for other in _UNFINISHED.get() if other() is not None and other() is not model)
    _UNFINISHED.set(unfinished)
    if not _for_new_models:
        return
    is_part = bool(unfinished)
    report, family, why_not = _for_new_models.get("report"), family_of(model), None
    try:
        if family is not None or not is_part:
            attaching.require_served(model)
        if family is not None:
            attaching.attach(model, _for_new_models["settings"])
    except UnsupportedError as error:
        why_not = str(error).partition("\n")[0]
        if report is None and family is not None and _hf.is_supported(family.since):
            raise
    for base in attaching.bases(model):
        if (mark := mark_of(base)) and base is not model:
            attaching.attach_heads(model, base, mark.patch)
    if why_not is not None:
        attaching.detach(model)
    if not is_part:
        if report is not None:
            report(type(model).__name__, why_not)
        elif why_not is not None:
            logger.info("%s is not patched: %s", type(model).__name__, why_not)
