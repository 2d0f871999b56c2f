"""transformers 4.48 to 4.52: an attention interface, but masks from a method, and no keywords under checkpointing."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from safeops._core.calls import parameter_names, transformers_version
from safeops._hf import caches, installer
from safeops._hf._era import ATTENTION_NAME, Callbacks, Era, _attention_functions
from safeops._hf.installer import Function


class PlanAsMask:
    """Carries a plan in the mask's place, and answers what models ask of a mask on its way to the layers."""

    shape = (0, 0)

    def __init__(self, plan: object) -> None:
        self.plan = plan

    def dim(self) -> int:
        return 2

    def __contains__(self, value: object) -> bool:
        """From 4.34 to 4.37 a mask reaches the layers under flash attention only if `0 in mask`."""
        return True


class MaskMethod(Era):
    builds_masks_for_generate = checkpoints_inside_layer_call = False

    def install(self, modeling: ModuleType, prefix: str, callbacks: Callbacks) -> None:
        functions = _attention_functions()
        (functions.register if hasattr(functions, "register") else functions.__setitem__)(
            ATTENTION_NAME, callbacks.attention
        )
        installer.wrap(getattr(modeling, f"{prefix}Model"), "_update_causal_mask", build_mask)
        installer.wrap(getattr(modeling, f"{prefix}DecoderLayer"), "forward", _layer)

    def in_place_of_mask(self, plan: object) -> dict[str, Any]:
        return {"attention_mask": PlanAsMask(plan)}

    def beside_mask(self, plan: object) -> dict[str, Any]:
        return {}

    def received(self, mask: Any, kwargs: Mapping[str, Any]) -> tuple[Any, bool]:
        if isinstance(mask, PlanAsMask):
            return mask.plan, True
        carrier = kwargs.get("position_ids")
        return (carrier.plan, mask is None) if isinstance(carrier, PlanAsMask) else (None, False)

    def logits_to_keep(self, arguments: Mapping[str, Any]) -> Any:
        if transformers_version() >= (4, 49):
            return super().logits_to_keep(arguments)
        return arguments.get("num_logits_to_keep") or 0

    def adds_window_to_mask(self, layers: Iterable[nn.Module]) -> bool:
        return any(getattr(layer, "is_sliding", False) for layer in layers)

    def prepare_cache(self, base: Any, cache: Any, past: int, length: int) -> None:
        if transformers_version() >= (4, 52) or past == 0 or not caches.is_preallocated(cache):
            return
        # A sliding layer shifts one token too early, just as it fills. Shift it the other way first.
        for layer, *pair in zip(base.layers, cache.key_cache, cache.value_cache, strict=False):
            is_hybrid = hasattr(cache, "is_sliding") and getattr(layer, "is_sliding", False)
            if (is_hybrid or caches.only_slides(cache)) and pair[0].shape[2] == past + length:
                for part in pair:
                    part.copy_(part.roll(1, 2))

    def cut_to_keys(self, mask: Any, keys: int) -> Any:
        """These models may build a column too many."""
        return mask[..., :keys] if isinstance(mask, Tensor) and mask.ndim == 4 else mask


def build_mask(stock: Function, *args: Any, **kwargs: Any) -> Any:
    return next((value for value in args if isinstance(value, PlanAsMask)), None) or stock(*args, **kwargs)


def _layer(stock: Function, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A layer that may slide edits its mask. It hands its position ids on unread, so the plan goes in their place."""
    if not hasattr(layer, "is_sliding"):
        return stock(layer, *args, **kwargs)
    named = {**dict(zip(parameter_names(stock), args, strict=False)), **kwargs}
    if not isinstance(named.get("attention_mask"), PlanAsMask):
        return stock(layer, *args, **kwargs)
    return stock(layer, **{**named, "attention_mask": None, "position_ids": named["attention_mask"]})
