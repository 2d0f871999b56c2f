"""Finding the one linear map that makes a head's logits, under any of PEFT's wrappers."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from safeops._core import torch_private
from safeops._hf import origin

_ATTACHING = threading.Lock()


def _peft_class(module: nn.Module) -> str | None:
    return type(module).__name__ if type(module).__module__.startswith("peft.") else None


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward and origin.has_stock_forward(module)


def add_hook(
    module: nn.Module, hook: Callable[..., Any], pre_hook: Callable[..., Any] | None = None, is_first: bool = False
) -> None:
    """At the first call that needs it, since resizing the vocabulary makes a new module. Replicas share their hooks."""
    with _ATTACHING:
        if hook not in torch_private.forward_hooks(module):
            module.register_forward_hook(hook, prepend=is_first)
            if pre_hook is not None:
                module.register_forward_pre_hook(pre_hook)


def linear_map(module: Any) -> nn.Module | None:
    """The module whose output `module` returns unchanged, if that is one linear map of its input."""
    kind = _peft_class(module)
    if kind is None or not origin.is_upstream(vars(module).get("forward", nn.Linear.forward)):
        return module if _is_plain(module) else None
    if kind == "TrainableTokensWrapper":
        return linear_map(module.token_adapter)
    if kind == "ModulesToSaveWrapper":
        names = module.active_adapters
        is_on = names and not module.disable_adapters and all(name in module.modules_to_save for name in names)
        return linear_map(module.modules_to_save[names[0]] if is_on else module.original_module)
    if kind != "TrainableTokensLayer" or not _is_plain(module.base_layer) or module.base_layer.bias is not None:
        return None
    is_on = _token_adapters(module) and not (module.disable_adapters or module.merged)
    found: nn.Module = module if is_on else module.base_layer
    return found


def _token_adapters(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]


def classes(projection: nn.Module) -> int | None:
    """How many logits it makes, if that is known before it has run."""
    linear: Any = linear_map(projection) or projection
    return getattr(getattr(linear, "base_layer", linear), "out_features", None)


def stored_weight(linear: Any) -> Tensor:
    weight: Tensor = linear.base_layer.weight if _peft_class(linear) else linear.weight
    return weight


def weight_and_bias(linear: Any) -> tuple[Tensor, Tensor | None]:
    if _peft_class(linear):
        return linear.get_merged_weights(_token_adapters(linear)), None
    return linear.weight, linear.bias
