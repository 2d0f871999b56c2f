"""The model families that the patch serves. Nothing outside this file knows one by name."""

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
    """What the names of its classes start with."""
    embedding: str = "embed_tokens"
    layers: str = "layers"
    attention: str = "self_attn"
    """In each layer."""
    rotary: str = "rotary_emb"
    """In the base model or, in early releases, in each attention module."""
    per_token_outputs: tuple[str, ...] = ("last_hidden_state", "hidden_states")
    logit_cap: str | None = None
    """The config's name for a soft cap that the head puts on its logits."""
    refills_cache: bool = False
    """Whether `generate()` recomputes the cache when the rotary scaling switches."""
    needs_attention_interface: bool = True
    """False if the attention that we bring for earlier releases computes what this family's does."""

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def cls(self, suffix: str) -> Any:
        """None if this release lacks the class."""
        return getattr(self.module, self.prefix + suffix, None)


FAMILIES = (
    Family("llama", "Llama", needs_attention_interface=False),
    Family("mistral", "Mistral"),
    Family("qwen2", "Qwen2"),
    Family("qwen3", "Qwen3"),
    Family("gemma2", "Gemma2", logit_cap="final_logit_softcapping"),
    Family("phi3", "Phi3", refills_cache=True),
)
DEFAULT_FAMILY = FAMILIES[0]
"""The one that `patch_flash_attn()` covers when it is given no model."""
BY_TYPE = {family.model_type: family for family in FAMILIES}

_BY_BASE = {(family.module_name, f"{family.prefix}Model"): family for family in FAMILIES}
_MULTIMODAL_HEADS = {("transformers.models.llava.modeling_llava", "LlavaForConditionalGeneration")}


def family_of(module: nn.Module) -> Family | None:
    """The family of which `module` is a base model."""
    return next(filter(None, (_BY_BASE.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)), None)


def only_projects(cls: type, family: Family) -> bool:
    """Whether this head's `forward` does nothing to the last hidden state but take its logits and their loss."""
    return (cls.__module__, cls.__name__) in {(family.module_name, f"{family.prefix}ForCausalLM"), *_MULTIMODAL_HEADS}
