"""Rotary settings from a model config, in its old and new spellings."""

from collections.abc import Mapping
from typing import Any

from safeops.errors import InputError

_INTERLEAVED = ("codegen", "cohere", "cohere2", "gptj")


def read_config(config: object, layer_type: str | None) -> dict[str, Any]:
    """The arguments of `RotaryEmbedding` for a transformers config or the dict from its JSON file."""

    def setting(*names: str) -> Any:
        values = (config.get(n) if isinstance(config, Mapping) else getattr(config, n, None) for n in names)
        return next((value for value in values if value is not None), None)

    scaling = setting("rope_parameters", "rope_scaling") or {}
    if local_base := setting("rope_local_base_freq"):  # Gemma 3's older spelling.
        scaling = {"full_attention": scaling, "sliding_attention": {"rope_theta": local_base}}
    if by_layer := [name for name, value in scaling.items() if isinstance(value, Mapping)]:
        if layer_type not in by_layer:
            raise InputError(f"The config has rope settings for each of {by_layer}. Pass one as layer_type.")
        scaling = scaling[layer_type]
    scaling = {name: value for name, value in scaling.items() if value is not None}

    width, heads = setting("hidden_size", "n_embd"), setting("num_attention_heads", "n_head")
    head_size = setting("qk_rope_head_dim", "head_dim") or (width and heads and width // heads)
    if not head_size:
        raise InputError(
            "The config has neither head_dim nor hidden_size and num_attention_heads.\n"
            "Pass the language model's own config, such as config.text_config."
        )
    share = scaling.pop("partial_rotary_factor", None) or setting("partial_rotary_factor", "rotary_pct") or 1
    base = scaling.pop("rope_theta", None) or setting("rope_theta", "rotary_emb_base") or 10000.0

    longest = setting("max_position_embeddings", "n_positions")
    name = "original_max_position_embeddings"
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "dynamic":
        scaling[name] = longest
    elif kind in ("yarn", "llama3", "longrope", "su"):
        scaling[name] = setting(name) or scaling.get(name) or longest
        if longest and kind != "llama3":
            scaling.setdefault("factor", longest / scaling[name])
    return {
        "dim": setting("rotary_dim") or int(head_size * share),
        "base": base,
        "scaling": scaling,
        "interleaved": setting("model_type") in _INTERLEAVED,
    }
