"""Rotary settings from a model config, in its old and new spellings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from safeops.errors import InputError, UnsupportedError
from safeops.rope import _model_types as types


@dataclass(frozen=True)
class _Config:
    """A config object or dict, as one of the model's layers sees it."""

    source: object
    model_type: str | None  # None for a type that the tables do not describe.
    layer_settings: Mapping[str, Any] = field(default_factory=dict)

    def get(self, *names: str) -> Any:
        """The first of these settings that has a value."""
        spellings = types.SPELLINGS.get(self.model_type or "", {})
        for name in (*names, *(spellings[name] for name in names if name in spellings)):
            if (value := self.layer_settings.get(name, _read(self.source, name))) is not None:
                return value
        return None

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(
            f"This {self.model_type} model {reason}, so no RotaryEmbedding matches it.\n"
            "Keep the model's own position code."
        )


def _read(source: object, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def read_config(source: object, layer_type: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `RotaryEmbedding` for a transformers config or the dict from its JSON file."""
    if getattr(source, "is_heterogeneous", False):  # Such an object raises for a setting that varies by layer.
        source = source.to_dict()  # type: ignore[attr-defined]
    config = _Config(source, _known_type(source, overrides))
    _require_rotation(config, layer_type)
    first, *others = (_arguments(layer, layer_type, overrides) for layer in _layers(config, layer_type))
    if any(other != first for other in others):
        raise UnsupportedError(
            f"With layer_type={layer_type!r}, the layers of this {config.model_type} model differ in rope settings.\n"
            "Pass a layer_type whose layers agree, or build a RotaryEmbedding for each layer."
        )
    return first


def rotates_a_separate_part(source: object) -> bool:
    return _read(source, "model_type") in types.LATENT


def _known_type(source: object, overrides: Mapping[str, Any]) -> str | None:
    name: str | None = _read(source, "model_type") or None
    if name is None or name in types.SERVED:
        return name
    for reason, names in types.REFUSED.items():
        if name in names:
            _Config(source, name).refuse(reason)
    if "interleaved" in overrides:
        return None
    if _read(source, "text_config") is not None:
        raise UnsupportedError(f"A {name} model has several parts.\nPass the config of one, such as its text_config.")
    raise UnsupportedError(
        f"The model type {name!r} has no rotary embedding, or one whose pairing of channels is not known here.\n"
        "If it has one, pass interleaved=True for neighbouring pairs, or interleaved=False for a channel from each "
        "half. If it has several parts, pass the config of one."
    )


def _require_rotation(config: _Config, layer_type: str | None) -> None:
    if config.model_type in types.ROTATES_IF:
        name, needed, default = types.ROTATES_IF[config.model_type]
        if (value := default if config.get(name) is None else config.get(name)) != needed:
            config.refuse(f"has {name}={value!r} and does not rotate")
    if config.model_type in types.SLIDING_ONLY and layer_type == "full_attention" and config.get("sliding_window"):
        config.refuse("does not rotate in its full_attention layers")
    if config.model_type == "olmo_hybrid" and not (
        _read(config.get("rope_parameters"), "rope_theta") or config.get("rope_theta")
    ):
        config.refuse("has no rope_theta and does not rotate")


def _layers(config: _Config, layer_type: str | None) -> list[_Config]:
    """The config of each rotating layer of this type, or just `config` where they cannot differ."""
    if config.model_type is None:
        return [config]
    listed = config.get("per_layer_config")
    if listed is None and config.model_type in types.WIDE_GLOBAL_HEADS and layer_type == "full_attention":
        return [replace(config, layer_settings={"head_dim": config.get("global_head_dim") or 512})]
    changes = {int(index): dict(values) for index, values in listed.items()} if isinstance(listed, Mapping) else {}
    rope = config.get("rope_parameters", "rope_scaling") or {}
    kinds = config.get("layer_types") or [layer_type] * (config.get("num_hidden_layers") or 0)
    chosen = [index for index, kind in enumerate(kinds) if layer_type in (None, kind)]
    if chosen and (marks := config.get("layer_rope_theta", "no_rope_layers")):  # In both, 0 means no rotation.
        chosen = [index for index, mark in enumerate(marks) if mark and index in chosen]
        if not chosen:
            config.refuse(f"has no rotating layer for layer_type={layer_type!r}")
    if config.model_type in ("granite_swa", "granitemoe_swa") and (bases := config.get("layer_rope_theta")):
        changes = {index: {"rope_parameters": {**rope, "rope_theta": base}} for index, base in enumerate(bases)}
        chosen = chosen or list(changes)
    if config.model_type == "molmo2_text" and (scaled := config.get("rope_scaling_layers")) is not None:
        plain = {"rope_parameters": {"rope_theta": rope.get("rope_theta")}}
        changes = {index: plain for index in chosen if index not in scaled and _kind(rope) != "default"}
    if not (changes and chosen):
        return [config]
    return [replace(config, layer_settings=changes.get(index, {})) for index in chosen]


def _rope_settings(config: _Config, layer_type: str | None) -> dict[str, Any]:
    rope = config.get("rope_parameters", "rope_scaling") or {}
    if not _is_nested(rope):
        rope = _nest_old_spelling(config, rope)
    if _is_nested(rope):
        if layer_type not in rope:
            raise InputError(f"The config has rope settings for each of {list(rope)}. Pass one as layer_type.")
        if not isinstance(rope := rope[layer_type], Mapping):
            config.refuse(f"does not rotate in its {layer_type} layers")
    elif config.model_type in types.BY_LAYER_TYPE and config.model_type != "olmo3":
        _missing(config, "rope_parameters for each layer type")
    return {name: value for name, value in rope.items() if value is not None}


def _is_nested(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in rope.values())


def _nest_old_spelling(config: _Config, rope: Mapping[str, Any]) -> Mapping[str, Any]:
    """Before transformers 5, each family had its own way to give two layer types different settings."""
    if local_base := config.get("rope_local_base_freq"):  # Gemma 3.
        return {"full_attention": rope, "sliding_attention": {"rope_theta": local_base}}
    if config.model_type in ("modernbert", "modernbert-decoder") and (base := config.get("global_rope_theta")):
        return {
            "full_attention": {**rope, "rope_theta": base},
            "sliding_attention": {**rope, "rope_theta": config.get("local_rope_theta") or base},
        }
    if config.model_type == "olmo3" and _kind(rope) != "default":
        return {"full_attention": rope, "sliding_attention": {}}
    return rope


def _kind(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type", "default"))


def _missing(config: _Config, name: str) -> NoReturn:
    raise InputError(
        f"The config leaves out {name}, for which {config.model_type} has a default of its own.\n"
        "Add the setting, or pass the object from transformers.AutoConfig."
    )


def _stated(config: _Config, name: str, value: Any) -> Any:
    """`value`, unless a dict leaves it to a default that only the config class knows."""
    if value is None and isinstance(config.source, Mapping) and config.model_type in types.OWN_DEFAULT[name]:
        _missing(config, name)
    return value


def _arguments(config: _Config, layer_type: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    rope = _rope_settings(config, layer_type)
    share = rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor", "rotary_pct")
    base = rope.pop("rope_theta", None) or config.get("rope_theta", "rotary_emb_base")
    if config.model_type == "dbrx":
        base = base or _read(config.get("attn_config"), "rope_theta")
    if _kind(rope) == "proportional":  # Here the share stills the slowest pairs, and leaves the width alone.
        rope["partial_rotary_factor"], share = share, 1
    dim = overrides["dim"] if "dim" in overrides else _width(config, share)
    base = overrides["base"] if "base" in overrides else _stated(config, "rope_theta", base) or 10000.0

    if config.model_type in ("hunyuan_v1_dense", "hunyuan_v1_moe") and _kind(rope) == "dynamic" and rope.get("alpha"):
        base, rope = base * rope["alpha"] ** (dim / (dim - 2)), {}
    if config.model_type in ("phi3", "phi4_multimodal") and _kind(rope) == "yarn":  # Their first name for LongRoPE.
        rope["rope_type"] = "longrope"
    if config.model_type == "phimoe" and _kind(rope) != "default":
        config.refuse("changes its amplitude with the length")
    _fill_in_lengths(config, rope)

    interleaved = config.model_type in types.INTERLEAVED
    if config.model_type in types.SWITCHED:  # Only a missing switch is on: the models read None as off.
        source, name = config.source, "rope_interleave"
        interleaved = bool(source.get(name, True) if isinstance(source, Mapping) else getattr(source, name, True))
    return {"scaling": rope, "interleaved": interleaved, **overrides, "dim": dim, "base": base}


def _width(config: _Config, share: float | None) -> Any:
    """How many channels of a head rotate."""
    name = config.model_type
    if name in types.LATENT:
        return config.get("qk_rope_head_dim") or _missing(config, "qk_rope_head_dim")
    if name in ("codegen", "gptj"):
        return config.get("rotary_dim") or _missing(config, "rotary_dim")
    width, heads = config.get("hidden_size", "n_embd"), config.get("num_attention_heads", "n_head")
    if name == "clvp_encoder" and heads:
        return max((config.get("projection_dim") or 768) // (2 * heads), 32)
    head_size = config.get("qk_rope_head_dim", "head_dim") if name is None else config.get("head_dim")
    head_size = _stated(config, "head_dim", head_size) or (width and heads and width // heads)
    if not head_size:
        raise InputError(
            "The config has neither head_dim nor hidden_size and num_attention_heads.\n"
            "Pass the language model's own config, such as config.text_config."
        )
    if (name is None or (name == "minimax_m2" and not share)) and config.get("rotary_dim"):
        return config.get("rotary_dim")
    if name is None or name in types.PARTIAL:
        return int(head_size * (_stated(config, "partial_rotary_factor", share) or 1))
    return head_size


def _fill_in_lengths(config: _Config, rope: dict[str, Any]) -> None:
    longest = config.get("max_position_embeddings", "n_positions")
    name, kind = "original_max_position_embeddings", _kind(rope)
    if kind == "dynamic":
        rope[name] = longest
    elif kind in ("yarn", "llama3", "longrope", "su"):
        rope[name] = config.get(name) or rope.get(name) or longest
        if longest and kind != "llama3":
            rope.setdefault("factor", longest / rope[name])
