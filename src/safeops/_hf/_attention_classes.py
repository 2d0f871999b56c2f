"""transformers 4.31 to 4.47: a class for each kind of attention, so this adapter brings a forward of its own."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.calls import parameter_names, transformers_version
from safeops._core.torch_private import never_compiled
from safeops._hf import caches, installer, origin
from safeops._hf._era import MASK_METHODS, Callbacks
from safeops._hf._mask_method import MaskMethod, PlanAsMask, build_mask
from safeops._hf.installer import Function
from safeops.errors import UnsupportedError
from safeops.rope.internal import rotate


class AttentionClasses(MaskMethod):
    calls_rotation_function = False
    pads_caches = False  # These models return tuples, which cannot wait to be padded.
    pools_at_token_count = transformers_version() < (4, 32)

    def install(self, modeling: ModuleType, prefix: str, callbacks: Callbacks) -> None:
        def attend(stock: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not callbacks.serves(module):
                return stock(module, *args, **kwargs)
            return _attention(
                callbacks, modeling, module, **dict(zip(parameter_names(stock), args, strict=False)), **kwargs
            )

        for kind in ("Attention", "SdpaAttention", "FlashAttention2"):
            installer.wrap(getattr(modeling, prefix + kind, None), "forward", attend)
        for name in MASK_METHODS:
            installer.wrap(getattr(modeling, f"{prefix}Model"), name, build_mask)
        for name in ("_prepare_4d_causal_attention_mask", "_prepare_4d_causal_attention_mask_for_sdpa"):
            installer.wrap(modeling, name, build_mask)

    def foreign_attention(self, config: Any, modeling: ModuleType) -> None:
        return None

    def flash_name(self, config: Any) -> str | None:
        name = getattr(config, "_attn_implementation", None)
        return name if name == "flash_attention_2" else None

    def is_generating(self, arguments: Mapping[str, Any]) -> bool:
        if transformers_version() >= (4, 45):
            return super().is_generating(arguments)
        is_plain = arguments.get("return_dict") is True and "labels" not in arguments and not torch.is_grad_enabled()
        return is_plain and {"past_key_values", "position_ids", "use_cache"} <= arguments.keys()

    def prepare_cache(self, base: Any, cache: Any, past: int, length: int) -> None:
        if any(hasattr(getattr(layer, "self_attn", None), "past_key_value") for layer in base.layers[:1]):
            raise UnsupportedError(
                "Before transformers 4.41 a static cache hides in the layers, where the patch cannot check it.\n"
                "Use the default cache, or a later transformers."
            )


@never_compiled
def _attention(
    callbacks: Callbacks,
    modeling: ModuleType,
    module: Any,
    hidden_states: Tensor,
    attention_mask: PlanAsMask | Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_value: Any = None,
    output_attentions: bool | None = False,
    use_cache: bool | None = False,
    cache_position: Tensor | None = None,
    position_embeddings: tuple[Tensor, ...] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None, Any]:
    x, cache = hidden_states, past_key_value
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 4 and attention_mask.shape[2] > x.shape[1]:
        attention_mask = attention_mask[:, :, cache_position]  # 4.38 sends a row for every position there is.
    kwargs.update(position_ids=position_ids, output_attentions=output_attentions)
    is_replaced = not all(map(origin.is_upstream, (modeling.apply_rotary_pos_emb, modeling.rotate_half)))
    if position_embeddings is None:
        past = 0 if isinstance(attention_mask, PlanAsMask) else _cached_in_layer(cache, module)
        as_table = is_replaced and transformers_version() < (4, 38)  # What the function took until then.
        position_embeddings = callbacks.angles(module, x, attention_mask, kwargs, past, as_table)
    projections = module.q_proj, module.k_proj, module.v_proj
    q, k, v = (project(x).unflatten(2, (-1, module.head_dim)) for project in projections)
    cos, sin, *ids = position_embeddings
    if not is_replaced:
        q, k = rotate(q, k, cos.to(q), sin.to(q), dtype=q.dtype)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if is_replaced:
        q, k = modeling.apply_rotary_pos_emb(q, k, cos.to(q), sin.to(q), *ids)
    if caches.is_object(cache):
        k, v = cache.update(k, v, module.layer_idx, {"cache_position": cache_position})
    elif transformers_version() < (4, 36):
        if cache is not None:
            k, v = torch.cat((cache[0], k), 2), torch.cat((cache[1], v), 2)
        cache = (k, v) if use_cache else None
    dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
    out, weights = callbacks.attention(module, q, k, v, attention_mask, dropout=dropout, **kwargs)
    return module.o_proj(out.flatten(2)), weights, cache


def _cached_in_layer(cache: Any, module: Any) -> int:
    if caches.is_object(cache):
        return int(cache.get_seq_length(module.layer_idx))
    return 0 if cache is None else int(cache[0].shape[2])
