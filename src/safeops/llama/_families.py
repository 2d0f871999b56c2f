"""The model families that the patch serves, and what differs between them."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Family:
    """Models whose stack treats tokens alike and mixes them only in attention.

    Windows, scales and the soft cap on scores need no entry: each layer hands its own to the attention function.
    """

    model_type: str
    prefix: str
    logit_cap: str | None = None
    """The config's name for a soft cap that the head puts on its logits."""
    refills_cache: bool = False
    """Whether `generate()` recomputes the whole batch's cache when the rotary scaling switches."""

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def cls(self, suffix: str) -> Any:
        return getattr(self.module, self.prefix + suffix)


LLAMA = Family("llama", "Llama")
FAMILIES = (
    LLAMA,
    Family("mistral", "Mistral"),
    Family("qwen2", "Qwen2"),
    Family("qwen3", "Qwen3"),
    Family("gemma2", "Gemma2", logit_cap="final_logit_softcapping"),
    Family("phi3", "Phi3", refills_cache=True),
)
_BY_BASE = {(family.module_name, f"{family.prefix}Model"): family for family in FAMILIES}


def family_of(module: nn.Module) -> Family | None:
    """The family of which `module` is a base model."""
    return next(filter(None, (_BY_BASE.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)), None)
