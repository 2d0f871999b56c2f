"""Looking at a base model's layers: who computes their attention, and what else sees their tokens."""

import functools
from typing import Any

from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.backends import compute_dtype
from safeops._hf import ERA, origin
from safeops.attention.internal import Request, add_model_kernel
from safeops.errors import UnsupportedError
from safeops.llama import _rotary
from safeops.llama._attention import AttentionConfig
from safeops.llama._family import Family
from safeops.llama._record import Layers, Patch


def examine(family: Family, base: Any) -> Layers:
    """Raises UnsupportedError if a layer would not end in our attention function."""
    attentions: list[Any] = []
    expected, are_stock = family.attention_classes, True
    mask_reader = (hook := origin.unknown_hook_on_arguments(None)) and f"every module has {hook}"
    for number, module in enumerate(getattr(base, family.layers, ())):
        in_attention = is_recurrent = False
        while module is not None:  # Down through the layer, and any of torch's wrappers, to the attention.
            if hook := origin.unknown_hook_on_arguments(module):
                mask_reader = mask_reader or f"layer {number} has {hook}"
            is_stock = origin.has_stock_forward(module)
            if isinstance(module, expected) or (in_attention and not is_stock):
                break
            are_stock, children = are_stock and is_stock, torch_private.children(module)
            in_attention = in_attention or children.get(family.attention) is not None
            if is_recurrent := family.recurrent in children and not in_attention:
                break
            module = children.get(family.attention) or next(iter(children.values()), None)
        if is_recurrent:
            continue
        if not (isinstance(module, expected) and is_stock):
            raise UnsupportedError(
                f"Layer {number} of {type(base).__name__} does not run the stock {family.prefix}Attention.forward, "
                "so it would ignore the unpadded layout.\nRemove the other attention patch, such as a call to "
                "replace_llama_attn_with_flash_attn(); patch_flash_attn() replaces it."
            )
        attentions.append(module)
    configs = (_shared(module.config) for module in attentions)
    for config in {id(config): config for config in (base.config, *configs)}.values():
        _require_stock_function(family, config)
    return Layers(attentions, are_stock, mask_reader, _can_rotate_fast(family, base, attentions))


def _shared(config: Any) -> Any:
    return config.shared if isinstance(config, AttentionConfig) else config


def _require_stock_function(family: Family, config: Any) -> None:
    if name := ERA.foreign_attention(config, family.module):
        raise UnsupportedError(
            f"The model's attention, {name!r}, is a function from outside transformers, as sequence parallelism "
            "installs, and the patch would pass it by.\nUse one or the other: call unpatch(model), or load the model "
            'with the stock attn_implementation="sdpa".'
        )


def attach(patch: Patch, base: Any) -> Layers:
    """Point every layer at our attention.

    This runs before every call, because layers are added, replaced and patched after a model is.
    """
    layers = examine(patch.family, base)
    if (name := ERA.flash_name(base.config)) and name != patch.model_kernel:
        add_model_kernel(name, functools.partial(ERA.flash_function, name))
    patch.model_kernel = name
    for module in layers.attentions:
        if vars(module.config).get("patch") is not patch:
            module.config = AttentionConfig(_shared(module.config), patch)
        if "forward" in vars(module):
            origin.rebind(module)
    return layers


def detach(family: Family, base: nn.Module) -> None:
    for module in getattr(base, family.layers).modules():
        if isinstance(config := module.__dict__.get("config"), AttentionConfig):
            module.config = config.shared


def has_hooks(module: nn.Module) -> bool:
    return any(torch_private.hooks(module))


def find_unknown(family: Family, base: nn.Module) -> str | None:
    """A hook or a module after the embedding that may rely on the padded layout."""
    if hook := origin.unknown_hook(None):
        return f"every module has {hook}"
    tables = (family.embedding, family.second_embedding)
    waiting = [module for name, module in torch_private.children(base).items() if name not in tables]
    while waiting:
        if (module := waiting.pop()) is not None:
            if part := origin.unknown_part(module):
                name = next(name for name, other in base.named_modules() if other is module)
                return f"{name} has {part}"
            waiting += torch_private.children(module).values()
    return None


def _can_rotate_fast(family: Family, base: nn.Module, attentions: list[Any]) -> bool:
    """`train()` and `eval()` may have swapped in Hub kernels."""
    rotary = torch_private.child(base, family.rotary)
    if not isinstance(rotary, _rotary.PatchedRotary) or origin.unknown_hook(rotary) or origin.unknown_hook(None):
        return False
    return _rotary.is_routed(family) and not any(map(origin.has_hub_rotation, attentions))


def likely_request(patch: Patch, base: Any, embeds: Tensor | None = None) -> Request:
    """What attention will be asked, as far as the config and the weights tell."""
    like, config = next(base.parameters()) if embeds is None else embeds, base.config
    attention = next(module for module in base.modules() if isinstance(module, patch.family.attention_classes))
    sizes = (getattr(attention, name, None) for name in ("qk_head_dim", "head_dim", "head_size"))
    return Request(
        device=like.device,
        dtype=compute_dtype(like.device, like.dtype),
        head_size=next(filter(None, sizes), 0) or config.hidden_size // config.num_attention_heads,
        dropout=getattr(config, "attention_dropout", 0.0) if base.training else 0.0,
        model_kernel=patch.model_kernel,
    )
