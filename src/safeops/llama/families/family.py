"""What a model family declares. The declarations themselves are in `declared.py`."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

RATES = ("attention_dropout",)


@dataclass(frozen=True, kw_only=True)
class Head:
    """A causal head that only projects the last hidden state and takes the loss, and what it does to its logits."""

    scale: Callable[[Any], float] = lambda head: 1.0
    cap: Callable[[Any], float | None] = lambda head: None
    """A soft cap, applied after the scale."""


@dataclass(frozen=True)
class Holder:
    """A model around a base model that reads the 2-D mask itself, and knows only 0 and 1 there."""

    folder: str
    name: str
    _: KW_ONLY
    is_merger: bool = False
    """Whether it only places images by the mask, as a family's merger does, and hands its keyword arguments on."""
    builds_masks: bool = False
    """Whether it hands on 4-D masks in which padding may see real tokens, and so would pass for one."""
    takes_documents: bool = True
    takes_right_padding: bool = True

    @property
    def cls(self) -> Any:
        """None unless it has been imported, as it is wherever such a model exists."""
        return getattr(sys.modules.get(_module_name(self.folder)), self.name, None)


def _module_name(folder: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}"


@dataclass(frozen=True)
class Family:
    """Models whose stack mixes tokens only in attention, or in the recurrent layers that it names.

    Windows, scales, soft caps and sinks need no entry: each layer hands its own to the attention function.
    """

    model_type: str
    prefix: str
    """What the names of its classes start with."""
    _: KW_ONLY
    since: tuple[int, int] = (4, 53)
    """The first transformers on which it is served."""

    base: str = "Model"
    embedding: str = "embed_tokens"
    embedding_scale: Callable[[Any], float] | None = None
    """A factor that the base model puts on its own lookups, and not on the `inputs_embeds` that it is given."""
    layers: str = "layers"
    attention: str = "self_attn"
    """In each layer."""
    recurrent: str | None = None
    """In each layer that carries a state along its row. Such a model is never unpadded as a whole."""
    rotary: str = "rotary_emb"
    """In the base model or, in early releases, in each attention module."""

    plain_rope: bool = False
    """Whether our rotary module and rotation compute what its own do, and so may replace them."""
    position_axes: int = 1
    """More than 1 where an image token has a time, a row and a column."""
    absolute_positions: bool = False
    """Whether a token's own position matters, and not only its distance from others."""
    refills_cache: bool = False
    """Whether `generate()` recomputes the cache when the rotary scaling switches."""
    window: Callable[[Any, int | None], int | None] = lambda attention, named: named
    """The sliding window of a layer's mask, given the one that the layer names to the attention function."""

    rates: tuple[str, ...] = RATES
    """The attributes, of its modules or its config, by which it draws at random or limits an expert in training."""

    shares_keys: Callable[[Any], bool] = lambda config: False
    """Whether later layers attend to the keys of earlier ones, which they get apart from the hidden states."""

    per_token_inputs: tuple[str, ...] = ()
    """Arguments of shape [B, S, ...] beside the ids."""
    from_ids: Callable[[Any, Tensor], dict[str, Tensor]] | None = None
    """Those of them that the base model would look up from its ids."""
    second_embedding: str | None = None
    """The table of that lookup."""
    padded_arguments: tuple[str, ...] = ()
    """Arguments that need the padded layout."""

    head: Head = Head()
    """Its `ForCausalLM`."""
    balancing_weight: str = "router_aux_loss_coef"
    """The name, on a head or its text config, of the factor on the experts' balancing loss."""

    merger: str | None = None
    """The class that puts images among the text's embeddings, and reads the mask before the base model does."""
    image_types: Callable[[Any], str | None] | None = None
    """If the merger builds the masks. Given the text config: its argument that marks tokens which see each other."""

    @property
    def module_name(self) -> str:
        return _module_name(self.model_type.removesuffix("_text"))

    @functools.cached_property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def cls(self, suffix: str) -> Any:
        """None if this release lacks the class."""
        return getattr(self.module, self.prefix + suffix, None)

    @functools.cached_property
    def attention_classes(self) -> tuple[Any, ...]:
        classes = (value for value in vars(self.module).values() if isinstance(value, type))
        return tuple(cls for cls in classes if cls.__name__.endswith("Attention"))

    def has_class(self, module: object, suffix: str) -> bool:
        """Whether `module` is of one of this family's classes whose name ends so."""
        return any(cls.__module__ == self.module_name and cls.__name__.endswith(suffix) for cls in type(module).__mro__)
