"""Patching each model as it is built."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from safeops import _hf
from safeops._hf import installer, origin
from safeops.errors import UnsupportedError
from safeops.llama import _attaching
from safeops.llama._families import FAMILIES, family_of
from safeops.llama._record import Settings, logger, mark_of

_for_new_models: dict[str, Any] = {}
"""While the call without a model is in force: its `settings`, and whom to `report` to."""


def patch_new_models(report: Callable[[str, str | None], None], *, fused_loss: bool = False) -> None:
    """As `patch_flash_attn()`, but a model that cannot be served stays stock.

    `report` is called once for each class of whole model that is built, with its name and why it is not patched.
    """
    settings = Settings(backend="auto", on_invalid_position="raise", fused_loss=fused_loss)
    _for_new_models.update(settings=settings, report=functools.cache(report))
    installer.wrap(transformers.PreTrainedModel, "post_init", _post_init)


def start(settings: Settings) -> None:
    for family in (family for family in FAMILIES if family.module_name in sys.modules):
        for attention in (cls for cls in family.attention_classes if not origin.is_upstream(cls.forward)):
            raise UnsupportedError(
                f"{attention.__name__}.forward carries another attention patch.\n"
                "Remove the call that installs it; patch_flash_attn() replaces it."
            )
    _for_new_models.update(settings=settings)
    installer.wrap(transformers.PreTrainedModel, "post_init", _post_init)


def stop() -> None:
    _for_new_models.clear()


def is_on() -> bool:
    return bool(_for_new_models)


def _post_init(stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Every transformers model ends its constructor with `post_init`, even one that skips its parent's."""
    stock(model, *args, **kwargs)
    if not _for_new_models:
        return
    report, family, why_not = _for_new_models.get("report"), family_of(model), None
    try:
        if family is not None or not _is_part_of_another(model):
            _attaching.require_served(model)
        if family is not None:
            _attaching.attach(model, _for_new_models["settings"])
    except UnsupportedError as error:
        why_not = str(error).partition("\n")[0]
        if report is None and family is not None and _hf.is_supported(family.since):
            raise
    for base in _attaching.bases(model):
        if (mark := mark_of(base)) and base is not model:
            _attaching.attach_heads(model, base, mark.patch)
    if why_not is not None:
        _attaching.detach(model)
    if not _is_part_of_another(model):
        if report is not None:
            report(type(model).__name__, why_not)
        elif why_not is not None:
            logger.info("%s is not patched: %s", type(model).__name__, why_not)


def _is_part_of_another(model: nn.Module) -> bool:
    """Whether the constructor of another transformers model is building this one."""
    builders = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(other, transformers.PreTrainedModel) and other is not model for other in builders)
