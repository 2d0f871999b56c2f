"""transformers 4.53 and later. The adapters of earlier eras override what differs there."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safeops._core.calls import parameter_names, transformers_version
from safeops._hf import lazy_cache, origin

ATTENTION_NAME = "safeops"
MASK_METHODS = ("_prepare_decoder_attention_mask", "_update_causal_mask")
"""Where a base model builds its mask, in the releases that have one of them."""

_PLAN = "safeops_plan"
_NO_MASK = torch.zeros(0, 0, 0, 0, dtype=torch.bool, device="cpu")
"""Stands in for a mask that a plan has replaced. transformers hands any 4-D mask on unread."""


class Callbacks(NamedTuple):
    """What the patch lends an adapter."""

    attention: Callable[..., tuple[Tensor, Tensor | None]]
    """An attention function as transformers' interface calls it."""
    serves: Callable[[nn.Module], bool]
    """Whether an attention module is patched."""
    angles: Callable[..., tuple[Tensor, ...]]
    """The cosines and sines of an attention module that has its own rotary module; or its table and the ids."""


class Era:
    """Layers hand keyword arguments on to an attention function, which is looked up by name."""

    calls_rotation_function = True
    """Whether a patched layer rotates through its modelling module's `apply_rotary_pos_emb`."""
    builds_masks_for_generate = True
    """Whether `generate()` asks the model's `create_masks_for_generate` for a static cache's masks."""
    decoding_loops = ("_sample", "_beam_search") if transformers_version() >= (4, 46) else ()
    """The loops of `generate()` whose keyword arguments reach the model."""
    takes_mask_for_each_kind = transformers_version() >= (5, 13)
    """Whether a model with recurrent layers takes a dict with a mask for each kind of layer."""
    masks_a_single_row = transformers_version() >= (5, 17)
    """Whether recurrent layers are known to heed the mask of a batch of one."""
    checkpoints_inside_layer_call = True
    pads_caches = True
    """Whether the keys of unpadded layers can be given to the caller in a padded cache."""
    pools_at_token_count = False
    """Whether a classifier takes the number of a row's real tokens for the last one's column."""

    def install(self, modeling: ModuleType, prefix: str, callbacks: Callbacks) -> None:
        """Make a family's patched layers call `callbacks.attention`. The name may stay: alone it changes nothing."""
        _attention_functions().register(ATTENTION_NAME, callbacks.attention)
        _masking().AttentionMaskInterface.register(ATTENTION_NAME, _mask_for_name_only)

    def in_place_of_mask(self, plan: object) -> dict[str, Any]:
        """The base model's arguments that take `plan`, and no mask, to every layer, also under checkpointing."""
        return {"attention_mask": _NO_MASK, _PLAN: plan}

    def mask_for_each_kind(self, config: Any, attention: object, recurrent: object) -> dict[str, object]:
        """The `attention_mask` of a model with recurrent layers."""
        kinds = ("linear_attention", *(getattr(config, "layer_types", None) or ()))
        return {**dict.fromkeys(kinds, recurrent), "attention": attention, "full_attention": attention}

    def unpadded_cache(self, base: Any, arguments: Mapping[str, Any], is_needed: bool) -> dict[str, Any]:
        """The base model's arguments that make it return the keys and values of its unpadded tokens."""
        name = "cache" if "cache" in parameter_names(type(base).forward) else "past_key_values"
        name = name if arguments.get("past_key_values") is None else "past_key_values"
        return {"use_cache": True, name: lazy_cache.Recorder(base.config, arguments.get(name), is_needed)}

    def beside_mask(self, plan: object) -> dict[str, Any]:
        """Those that take it there beside the mask that the model builds, if that can be done."""
        return {_PLAN: plan}

    def received(self, mask: Any, kwargs: Mapping[str, Any]) -> tuple[Any, bool]:
        """In an attention function: the plan that was sent, if any, and whether it still stands for the mask."""
        return kwargs.get(_PLAN), mask is _NO_MASK or (isinstance(mask, Tensor) and mask.shape == _NO_MASK.shape)

    def foreign_attention(self, config: Any, modeling: ModuleType) -> str | None:
        """The name of the config's attention, if someone else has put a function there, as ring attention does."""
        name = config._attn_implementation or "eager"
        functions = [modeling.eager_attention_forward if name == "eager" else _attention_functions().get(name)]
        if "flash" in name:
            functions.append(
                importlib.import_module("transformers.integrations.flash_attention")._flash_attention_forward
            )
        return None if all(map(origin.is_upstream, filter(None, functions))) else str(name)

    def flash_name(self, config: Any) -> str | None:
        """The name of the config's attention, if that runs a flash kernel: an installed one, or one from the Hub."""
        name, functions = config._attn_implementation, _attention_functions()
        return str(name) if functions.get(name) is functions.get("flash_attention_2") else None

    def flash_function(self, name: str) -> Callable[..., Any] | None:
        """That kernel's varlen function. None where transformers cannot load it or, before 4.56, does not say."""
        utilities = importlib.import_module("transformers.modeling_flash_attention_utils")
        try:
            functions = utilities.lazy_import_flash_attention(name)[0] if transformers_version() >= (4, 56) else ()
        except (ImportError, ValueError):  # The model came from another machine.
            return None
        return functions[1] if functions else None

    def has_stock_mask(self, base: nn.Module) -> bool:
        for name in MASK_METHODS:
            builder = getattr(type(base), name, None)
            if name in base.__dict__ or not (builder is None or origin.is_upstream_method(builder)):
                return False
        return True

    def adds_window_to_mask(self, layers: Iterable[nn.Module]) -> bool:
        """Whether these layers apply their sliding window on top of a 4-D mask, which otherwise has the last word."""
        return False

    def logits_to_keep(self, arguments: Mapping[str, Any]) -> Any:
        """0 for all columns, a count of the last ones, or a tensor."""
        keep = arguments.get("logits_to_keep", arguments.get("num_logits_to_keep"))
        return 0 if keep is None else keep

    def is_generating(self, arguments: Mapping[str, Any]) -> bool:
        """Whether a head got the call that `generate()` makes, which reads only the last column."""
        keep = self.logits_to_keep(arguments)
        return arguments.get("return_dict") is True and "use_cache" in arguments and isinstance(keep, int) and keep == 1

    def cache_slots(self, stock_base: Any, arguments: Mapping[str, Any]) -> Tensor | None:
        """Where the new tokens go in the cache, if that was given and this transformers still heeds it."""
        slots = arguments.get("cache_position")
        return slots if isinstance(slots, Tensor) and "cache_position" in parameter_names(stock_base.forward) else None

    def prepare_cache(self, base: nn.Module, cache: Any, past: int, length: int) -> None:
        """Refuse or mend a cache that would not fill from the left and slide once it is full."""

    def is_stock_loss(self, loss_function: object) -> bool:
        return loss_function is importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss

    def build_masks_for_generate(self, **kwargs: Any) -> Any:
        return _masking().create_masks_for_generate(**kwargs)

    def cut_to_keys(self, mask: Any, keys: int) -> Any:
        """The part of a mask that stock attention reads."""
        return mask


def _attention_functions() -> Any:
    return importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS


def _masking() -> ModuleType:
    return importlib.import_module("transformers.masking_utils")


def _mask_for_name_only(**kwargs: Any) -> Tensor | None:
    """The mask of a model that only names our attention. Without this, transformers drops its padding."""
    masking, mask = _masking(), kwargs.get("attention_mask")
    length = kwargs["q_length"] if "q_length" in kwargs else len(kwargs["cache_position"])
    is_causal = kwargs.get("mask_function", masking.causal_mask_function) is masking.causal_mask_function
    if is_causal and kwargs["kv_length"] == length and not kwargs.get("kv_offset"):
        return mask
    dense: Tensor = masking.sdpa_mask(**{**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return dense
