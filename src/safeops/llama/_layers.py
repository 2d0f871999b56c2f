"""Looking at a base model's layers: who computes their attention, and what they need."""

from typing import Any

from torch import Tensor, nn

from safeops._backend import compute_dtype
from safeops.attention._request import Request
from safeops.errors import UnsupportedError
from safeops.llama import _compat, _legacy
from safeops.llama._attention import NAME, AttentionConfig
from safeops.llama._families import Family
from safeops.llama._state import State


def attention_modules(family: Family, base: Any) -> list[Any]:
    """Every layer's attention module, or UnsupportedError if one would not call our function."""
    expected, found = family.cls("Attention"), []
    for number, layer in enumerate(getattr(base, "layers", ())):
        module = getattr(layer, "self_attn", None)
        while not isinstance(module, expected) and isinstance(module, nn.Module) and _compat.has_stock_forward(module):
            module = next(module.children(), None)  # Inside one of torch's wrappers.
        if not isinstance(module, expected) or not _compat.has_stock_forward(module):
            raise UnsupportedError(
                f"Layer {number} of {type(base).__name__} does not run the stock {expected.__name__}.forward, "
                "so it would ignore the unpadded layout.\nRemove the other attention patch, such as a call to "
                "replace_llama_attn_with_flash_attn(); patch_flash_attn() replaces it."
            )
        found.append(module)
    return found


def require_stock_function(base: Any) -> None:
    """Refuse to displace an attention function that someone else registered, such as ring attention."""
    if _compat.IS_LEGACY:
        return
    name = base.config._attn_implementation
    function = _compat.attention_functions().get(name)
    if name != NAME and function is not None and not _compat.is_upstream(function):
        raise UnsupportedError(
            f"The model's attention, {name!r}, is a function from outside transformers, and the patch would "
            'replace it.\nLoad the model with attn_implementation="sdpa" to use the patch.'
        )


def attach(state: State, base: Any) -> bool:
    """Point every layer at our attention. Return whether they all hand keyword arguments on to it.

    This runs before every call, because layers are added, replaced and patched after a model is.
    """
    modules = attention_modules(state.family, base)
    state.has_own_rotation = any(map(_compat.has_own_rotation, modules))  # train() and eval() swap kernels too.
    for module in modules:
        config = module.config
        if _compat.IS_LEGACY:
            _legacy.rebind(module)
        if not isinstance(config, AttentionConfig):
            module.config = AttentionConfig(config, state)
        elif config.state is not state:
            module.config = AttentionConfig(config.shared, state)
    return all(_is_stock_layer(layer) for layer in base.layers)


def _is_stock_layer(layer: nn.Module) -> bool:
    while _compat.has_stock_forward(layer):
        if "self_attn" in layer._modules:
            return True
        layer = next(layer.children())  # Inside one of torch's wrappers.
    return False


def detach(base: nn.Module) -> None:
    for module in base.modules():
        if isinstance(config := module.__dict__.get("config"), AttentionConfig):
            module.config = config.shared


def has_row_adapters(base: nn.Module) -> bool:
    """PEFT hands `adapter_names` and its like to its layers through hooks that last for one call."""
    hooks = (hook for module in base.modules() for hook in module._forward_pre_hooks.values())
    return any(_compat.comes_from(hook, "peft") for hook in hooks)


def likely_request(base: Any, embeds: Tensor | None = None) -> Request:
    """What attention will be asked, as far as the config and the weights tell."""
    like, config = next(base.parameters()) if embeds is None else embeds, base.config
    return Request(
        device=like.device,
        dtype=compute_dtype(like.device, like.dtype),
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        dropout=getattr(config, "attention_dropout", 0.0) if base.training else 0.0,
    )
