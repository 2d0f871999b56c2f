"""What a model is now: who computes its attention, and what else sees its tokens.

Layers and hooks are added and replaced after a model is patched, so every call begins with this.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.backends import compute_dtype
from safeops._core.calls import cache_of
from safeops._core.torch_private import child, children
from safeops._hf import ERA, lazy_cache, origin
from safeops.attention.internal import Request, add_model_kernel, why_sdpa_needs_padding
from safeops.errors import UnsupportedError
from safeops.llama._state import Patch
from safeops.llama.call import rotary
from safeops.llama.call.attention import AttentionConfig
from safeops.llama.call.dropout import running_children
from safeops.llama.call.values import Call, HeadCall, HeadSurvey, Survey
from safeops.llama.families import parts
from safeops.llama.families.declared import projection_of
from safeops.llama.families.family import Family
from safeops.llama.heads import fused

_HOOKS_THAT_KEEP_VALUES = (
    *("safeops", "torch.distributed", "deepspeed"),
    *("transformers.modeling_utils", "peft.peft_model", "peft.utils"),  # These only ask for a gradient.
)


class Layers(NamedTuple):
    """What one walk down to each layer's attention found."""

    attentions: list[Any]
    are_stock: bool
    """Whether every layer hands its arguments on to its attention."""
    mask_reader: str | None
    have_adapters: bool
    """Whether something around an attention reads its angles."""


def survey_model(call: Call) -> Survey:
    """Also points every layer at our attention."""
    base, family, head = call.module, call.patch.family, call.outer
    layers = attach_attention(call.patch, base)
    # After a cache, with no labels, nothing hangs on the other parts, and a decode step cannot afford to look at them.
    cache = cache_of(call.arguments)
    is_step = cache is not None and not lazy_cache.is_fillable(cache) and not (head and head.held_back)
    needs_padding, tells_copies_apart, dropout = (
        ("its parts were not examined",) * 3 if is_step else _examine_parts(family, base)
    )
    reads_mask = family.recurrent and not ERA.takes_mask_for_each_kind
    tables = _tables(family, base)
    is_plain = call.is_stock and layers.are_stock and all(map(origin.is_plain_table, tables))
    is_checkpointed = bool(getattr(base, "gradient_checkpointing", False))
    return Survey(
        family=family,
        has_stock_loop=call.is_stock and layers.are_stock,
        mask_reader="its recurrent layers read the model's own mask" if reads_mask else layers.mask_reader,
        needs_padding=why_sdpa_needs_padding() or rotary.unknown_rotation(family) or needs_padding,
        tells_copies_apart=tells_copies_apart or _why_not_causal(base, layers),
        dropout=dropout,
        output_recorder=_output_recorder(call),
        rotates_fast=not layers.have_adapters and _can_rotate_fast(family, base, layers.attentions),
        scales_by_length=rotary.depends_on_length(family, base),
        vocabulary=min((int(table.num_embeddings) for table in tables), default=None) if is_plain else None,
        is_training=base.training,
        is_checkpointed=is_checkpointed,
        # A base model that checkpoints its layers by itself may fill a cache and not return it.
        pads_caches=ERA.pads_caches and (ERA.checkpoints_inside_layer_call or not (is_checkpointed and base.training)),
        head=_survey_head(head, base) if head and head.is_stock and head.role == "causal_lm" else None,
    )


def examine_layers(family: Family, base: Any) -> Layers:
    """Raises UnsupportedError if a layer would not end in our attention function."""
    attentions: list[Any] = []
    expected, are_stock, have_adapters = family.attention_classes, True, False
    mask_reader = (hook := origin.unknown_hook_on_arguments(None)) and f"every module has {hook}"
    for number, module in enumerate(getattr(base, family.layers, ())):
        in_attention = is_recurrent = False
        while module is not None:  # Down through the layer, and any wrappers, to the attention.
            if hook := origin.unknown_hook_on_arguments(module):
                mask_reader = mask_reader or f"layer {number} has {hook}"
            is_stock = origin.has_stock_forward(module)
            if in_attention and not is_stock and origin.is_attention_adapter(module):
                is_stock = have_adapters = True
            if isinstance(module, expected) or (in_attention and not is_stock):
                break
            are_stock, inner = are_stock and is_stock, children(module)
            in_attention = in_attention or inner.get(family.attention) is not None
            if is_recurrent := family.recurrent in inner and not in_attention:
                break
            module = inner.get(family.attention) or next(iter(inner.values()), None)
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
        if name := ERA.foreign_attention(config, family.module):
            raise UnsupportedError(
                f"The model's attention, {name!r}, is a function from outside transformers, as sequence parallelism "
                "installs, and the patch would pass it by.\nUse one or the other: call unpatch(model), or load the "
                'model with the stock attn_implementation="sdpa".'
            )
    return Layers(attentions, are_stock, mask_reader, have_adapters)


def _shared(config: Any) -> Any:
    return config.shared if isinstance(config, AttentionConfig) else config


def attach_attention(patch: Patch, base: Any) -> Layers:
    layers = examine_layers(patch.family, base)
    if (name := ERA.flash_name(base.config)) and name != patch.model_kernel:
        add_model_kernel(name, functools.partial(ERA.flash_function, name))
    patch.model_kernel = name
    for module in layers.attentions:
        if vars(module.config).get("patch") is not patch:
            module.config = AttentionConfig(_shared(module.config), patch)
        if "forward" in vars(module):
            origin.rebind(module)
    return layers


def detach_attention(family: Family, base: nn.Module) -> None:
    for module in getattr(base, family.layers).modules():
        if isinstance(config := module.__dict__.get("config"), AttentionConfig):
            module.config = config.shared


def _tables(family: Family, base: nn.Module) -> list[Any]:
    found = (child(base, name) for name in (family.embedding, family.second_embedding) if name)
    return [table for table in found if table is not None]


def _examine_parts(family: Family, base: nn.Module) -> tuple[str | None, str | None, str | None]:
    """What after the embedding may rely on the padded layout; else what tells a prefix's copies apart, and dropout."""
    if hook := origin.unknown_hook(None):
        return f"every module has {hook}", None, None
    tables, dropout = _tables(family, base), None
    differs = _why_tables_differ(tables) or _random_rate(base, base, family.rates)
    home = family.module_name
    waiting = [module for module in children(base).values() if module not in tables]
    while waiting:
        if (module := waiting.pop()) is None:
            continue
        waiting += running_children(module)
        part = parts.part_of(module)
        if not part.is_tokenwise or origin.unknown_hook(module):
            return f"{_name(base, module)} has {parts.why_unknown(module)}", None, None
        if differs is None and part.home == home:
            differs = _random_rate(base, module, family.rates)
        elif differs is None and not part.is_steady:
            differs = f"{_name(base, module)}, a {type(module).__name__}, is not known to treat copies alike"
        elif dropout is None and part.rates:
            dropout = _random_rate(base, module, part.rates)
    return None, differs, dropout


def _name(base: nn.Module, module: nn.Module) -> str:
    return next(name for name, other in base.named_modules() if other is module) or "the model"


def _random_rate(base: Any, module: nn.Module, rates: Iterable[str]) -> str | None:
    """The base model stands for its config, from which some modules read their rates."""
    for rate in rates if module.training else ():
        if value := vars(module).get(rate) or (module is base and getattr(base.config, rate, None)):
            return f"{_name(base, module)} has {rate}={value}, so each copy would differ"
    return None


def _why_tables_differ(tables: list[Any]) -> str | None:
    """Even a known package's hook may add noise, as NEFTune's does."""
    for module in (module for table in tables for module in table.modules()):
        hooks = (hook for kind in torch_private.hooks(module) for hook in kind)
        if noisy := [hook for hook in hooks if not origin.comes_from(hook, *_HOOKS_THAT_KEEP_VALUES)]:
            return f"the embedding has the hook {origin.name_of(noisy[0])}"
        if not parts.treats_copies_alike(module):
            return f"the embedding has a {type(module).__name__}"
    return None


def _why_not_causal(base: Any, layers: Layers) -> str | None:
    flags = (getattr(base.config, "is_causal", None), *(vars(module).get("is_causal") for module in layers.attentions))
    return "attention is not causal" if any(flag is not None and not flag for flag in flags) else None


def _can_rotate_fast(family: Family, base: nn.Module, attentions: list[Any]) -> bool:
    """`train()` and `eval()` may have swapped in Hub kernels."""
    module = child(base, family.rotary)
    if not isinstance(module, rotary.PatchedRotary) or origin.unknown_hook(module) or origin.unknown_hook(None):
        return False
    return rotary.is_routed(family) and not any(map(origin.has_hub_rotation, attentions))


def _output_recorder(call: Call) -> str | None:
    family, head = call.patch.family, call.outer.module if call.outer else None
    around = [type(module) for module in (head, head and child(head, "model")) if module is not None]
    for cls in [*around, *([family.cls(family.merger)] if family.merger else [])]:
        if cls is not None and not isinstance(call.module, cls) and origin.records_outputs(cls.forward):
            return f"{cls.__name__} collects the outputs of its layers"
    return None


def _survey_head(head: HeadCall, base: nn.Module) -> HeadSurvey:
    """What would notice if the last hidden state reached the output projection without its padding."""
    between = [module for module in (child(head.module, "model"),) if module is not None and module is not base]
    unknown = origin.unknown_hook(None) or origin.unknown_hook(base)
    projection = list(projection_of(head.module).modules())
    for module in (*between, *projection):
        unknown = unknown or parts.why_unknown(module)
    return HeadSurvey(
        needs_padding=unknown and f"the head or the base model has {unknown}",
        cannot_fuse=fused.why_not(head) if head.patch.settings.fused_loss else None,
        tells_copies_apart=next((type(m).__name__ for m in projection if not parts.treats_copies_alike(m)), None),
    )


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
