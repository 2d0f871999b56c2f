"""Any model type of the installed transformers, built tiny, with the windows, scales and caps of released models."""

import copy
import inspect

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from safeops.llama.families.declared import BY_TYPE, FAMILIES
from tests.llama.models import VOCABULARY
from tests.support import DEVICE
from tests.versions import VERSION
from tools import simcuda

CAUSAL_LM_TYPES = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TYPES = {
    name: f"{family.prefix}ForConditionalGeneration"
    for family in FAMILIES
    if family.merger and (name := family.model_type.removesuffix("_text")) in CONFIG_MAPPING
}
IMAGE_TYPES |= {
    name: f"{name.title()}ForConditionalGeneration" for name in ("llava", "mistral3") if name in CONFIG_MAPPING
}
if VERSION < (4, 53):  # They hold a whole causal LM there, which test_families.py covers.
    IMAGE_TYPES = {}
# Types that hold the base model of another family.
HOLDERS = {"fuyu": "persimmon", "got_ocr2": "qwen2", "moss_transcribe_diarize": "qwen3", "llava": "llama"}
HOLDERS |= {"mistral3": "mistral"}
LAYERS, WINDOW = 2, 7


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# A config gets those of these that it has.
SETTINGS = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    **_each(32, "hidden_size d_model n_embd embed_dim"),
    **_each(48, "intermediate_size dense_intermediate_size ffn_dim d_ff"),
    **_each(
        16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
    ),
    **_each(LAYERS, "num_hidden_layers n_layer num_layers decoder_layers encoder_layers"),
    **_each(4, "num_attention_heads n_head num_heads decoder_attention_heads encoder_attention_heads"),
    **_each(2, "num_key_value_heads"),
    **_each(8, "head_dim global_head_dim kv_channels hidden_size_per_layer_input"),
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    **_each(1, "n_group topk_group first_k_dense_replace num_dense_layers max_window_layers"),
    **{"kv_lora_rank": 8, "q_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4},
    **_each(8, "linear_key_head_dim linear_value_head_dim mamba_d_state mamba_chunk_size"),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 16},
    **{"sliding_window": WINDOW, "use_sliding_window": True, "sliding_window_pattern": 2, "full_attention_interval": 2},
    **{"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    **{"logit_scale": 0.25, "logits_scaling": 3.0, "lm_head_multiplier": 0.5, "embedding_multiplier": 2.0},
    **{"attention_multiplier": 0.5, "residual_multiplier": 0.7, "clip_qkv": 2.0},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
    **{"image_token_id": VOCABULARY - 1, "image_token_index": VOCABULARY - 1, "video_token_id": VOCABULARY - 2},
    **{"vision_start_token_id": VOCABULARY - 3, "audio_token_id": VOCABULARY - 4},
}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
_MROPE = {"rope_parameters" if VERSION >= (5, 0) else "rope_scaling": _MROPE}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
SPECIAL = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"), _MROPE),
    **{name: {**_LINEAR, "head_dim": 32} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    "qwen3_vl_moe_text": {**_MROPE, "sliding_window": None},  # Only its cache would slide.
    **dict.fromkeys(("laguna", "mellum", "smollm3"), _SLIDING),
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "dots1": {"n_shared_experts": 1},
    "ministral3": {"rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5}},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "qwen3_next": _LINEAR,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "enable_moe_block": True,
        "global_head_dim": 16,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "olmo_hybrid": _LINEAR,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_attention_heads": 2, "embed_dim": 16}
VISION |= {"depth": 2, "num_hidden_layers": 1, "patch_size": 2, "image_size": 4, "out_hidden_size": 32}
VISION |= {"fullatt_block_indexes": [1], "window_size": 8, "deepstack_visual_indexes": [0], "head_dim": 8}
VISION |= {"num_position_embeddings": 16, "num_key_value_heads": 2, "initializer_range": 0.2}

_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
# In place of default configs from which stock transformers builds no model.
BUILDABLE = {
    "cohere_compass_text": lambda: CONFIG_MAPPING["cohere_compass_text"](rope_parameters={"full_attention": None}),
    "dbrx": lambda: transformers.DbrxConfig(attn_config={"rope_theta": 1e4}),
    "gemma3n": lambda: _without_timm(transformers.Gemma3nConfig()),
    "gemma4_assistant": lambda: transformers.Gemma4AssistantConfig(text_config=dict(_ASSISTANT)),
    "musicgen": lambda: transformers.MusicgenDecoderConfig(),
    "musicgen_melody": lambda: transformers.MusicgenMelodyDecoderConfig(),
}


def _without_timm(config):
    """Its vision tower comes from timm, which the tests do not install."""
    names = ("vocab_size", "vocab_offset", "rms_norm_eps")
    tower = transformers.SiglipVisionConfig(**{name: getattr(config.vision_config, name) for name in names})
    vars(config)["vision_config"] = tower
    return config


def served_types():
    """The family of each type that this transformers has, and whose model the patch should serve."""
    suffixes = ("ForCausalLM", "ForConditionalGeneration")
    heads = {family.prefix + suffix: family for family in FAMILIES if family.since <= VERSION for suffix in suffixes}
    types = CAUSAL_LM_TYPES | IMAGE_TYPES
    held = {name: BY_TYPE[inner] for name, inner in HOLDERS.items() if name in types}
    held = {name: family for name, family in held.items() if family.since <= VERSION}
    return {name: heads[cls] for name, cls in types.items() if cls in heads} | held


def known_settings(default, wanted):
    names = default.to_dict().keys() | inspect.signature(type(default)).parameters.keys()
    return {name: copy.deepcopy(value) for name, value in wanted.items() if name in names}


def tiny_settings(default, **changes):
    settings = {"pad_token_id": 0, **known_settings(default, SETTINGS)}
    if "kv_lora_rank" in settings:  # Latent attention gives every head its own keys.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "sliding_attention" in (getattr(default, "layer_types", None) or ()) and "use_sliding_window" not in settings:
        settings |= known_settings(default, _SLIDING)
    if VERSION < (4, 53) and "use_sliding_window" in settings:  # Stock eager slides in every layer, asked or not.
        settings["max_window_layers"] = 0
    return settings | copy.deepcopy(SPECIAL.get(default.model_type, {})) | changes


def tiny_config(model_type, **changes):
    """`changes` go to the text model."""
    cls = CONFIG_MAPPING[model_type]
    default = cls()
    text = getattr(default, "text_config", None)
    if text is None:
        return cls(**tiny_settings(default, **changes))
    parts = {"text_config": {**tiny_settings(text, **changes), "model_type": text.model_type}}
    if (vision := getattr(default, "vision_config", None)) is not None:
        parts["vision_config"] = known_settings(
            vision, VISION | ({"hidden_size": 32} if model_type == "qwen2_vl" else {})
        )
    if model_type == "moss_transcribe_diarize":
        parts["audio_config"] = known_settings(default.audio_config, SETTINGS)
    if VERSION < (5, 0) and model_type.startswith("qwen"):  # Its config reads this, but declares it only later.
        parts["vision_start_token_id"] = SETTINGS["vision_start_token_id"]
    tokens = {name: value for name, value in SETTINGS.items() if "_token_i" in name}
    return cls(**known_settings(default, {**tokens, "mm_tokens_per_image": 4, "hidden_size": 32}) | parts)


def stray_window(model_type):
    """A window for a type that has no such setting, or one that `use_sliding_window` leaves off."""
    text = getattr(config := CONFIG_MAPPING[model_type](), "text_config", config)
    if VERSION < (4, 53):
        return {}
    if model_type == "smollm3":
        return {"use_sliding_window": False}
    return {} if hasattr(text, "sliding_window") else {"sliding_window": WINDOW}


def _text_part(config, cls):
    return config if isinstance(config, cls.config_class) else getattr(config, "text_config", config)


def tiny_model(model_type, cls=None, **changes):
    """With stock eager attention, and no parameter left at a value that would hide its effect."""
    if model_type == "deepseek_v2" and simcuda.is_active():
        pytest.skip("it rotates with complex numbers, whose gradients the simulator lacks")
    cls = cls or getattr(transformers, (CAUSAL_LM_TYPES | IMAGE_TYPES)[model_type])
    return with_weights(cls, _text_part(tiny_config(model_type, **changes), cls))


def with_weights(cls, config):
    torch.manual_seed(0)
    model = cls._from_config(config, attn_implementation="eager") if VERSION >= (4, 36) else cls(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() and parameter.min() == parameter.max():
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(DEVICE, torch.float32)


def meta_model(model_type):
    """With no memory behind its weights."""
    cls = getattr(transformers, CAUSAL_LM_TYPES[model_type])
    with torch.device("meta"):
        return cls(_text_part(BUILDABLE.get(model_type, CONFIG_MAPPING[model_type])(), cls))
