"""The model types that hold a served base model among other parts, built tiny."""

import functools

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from safeops.llama.families.declared import BY_TYPE
from tests.llama.tiny import (
    CAUSAL_LM_TYPES,
    SETTINGS,
    VISION,
    known_settings,
    served_types,
    tiny_settings,
    with_weights,
)

# Their configs default to OPT, and released ones also hold LLaMA.
AROUND_LLAMA = ("blip-2", "instructblip", "instructblipvideo")
LANGUAGE_MODELS = (
    *("aria", "audioflamingo3", "aya_vision", "cohere2_vision", "cosmos3_omni", "deepseek_vl", "deepseek_vl_hybrid"),
    *("exaone4_5", "fast_vlm", "fun_asr_nano", "glmasr", "granite_speech", "granite_speech_plus"),
    *("hyperclovax_vision_v2", "idefics2", "idefics3", "internvl", "janus", "kimi_k25", "lfm2_vl", "lighton_ocr"),
    *("llava_next", "llava_next_video", "llava_onevision", "llava_onevision1_5", "minicpm_ocr", "minicpmv4_6"),
    *("minicpmv4_7", "musicflamingo", "omniasr", "ovis2", "ovis2_5", "paligemma", "perception_lm", "pp_chart2table"),
    *("qianfan_ocr", "qwen2_audio", "qwen3_asr", "smolvlm", "vibevoice", "vibevoice_asr", "video_llama_3"),
    *("video_llava", "vipllava", "voxtral", *AROUND_LLAMA),
)
OTHERS = ("colpali", "colqwen2", "jev", "pi0", "pi05", "shieldgemma2")
WRAPPERS = (*LANGUAGE_MODELS, *OTHERS)

_HEADS = {
    "colpali": "ColPaliForRetrieval",
    "colqwen2": "ColQwen2ForRetrieval",
    "jev": "JevForDecision",
    "pp_chart2table": "GotOcr2ForConditionalGeneration",
    "shieldgemma2": "ShieldGemma2ForImageClassification",
}
_TOKENS = {name: value for name, value in SETTINGS.items() if "_token_i" in name and name != "eos_token_id"}
_TOKENS |= {f"{kind}_token_index": _TOKENS[f"{kind}_token_id"] for kind in ("audio", "video")}
_OUTER = _TOKENS | {"projection_dim": 32, "hidden_size": 32, "vocab_size": SETTINGS["vocab_size"]}
_TOWER = SETTINGS | VISION | {"projection_dim": 32, "hidden_size": 32, "encoder_hidden_size": 32}
_TOWER |= {"hidden_dim": 16, "output_channels": 8, "mlp_dim": 16, "base_channels": 32, "channel_multiplier": [1]}
_TOWER |= {"num_embeddings": 8, "latent_channels": 32, "num_filters": 1, "depths": [1, 1], "downsampling_ratios": [2]}
_TOWER |= {"num_mel_bins": 4, "max_source_positions": 8, "encoder_ffn_dim": 16, "conv_dim": [4] * 7}
del _TOWER["eos_token_id"], _TOWER["initializer_range"]
_CHANGES = {
    "cohere2_vision": {"alignment_intermediate_size": 16},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}},
    "vipllava": {"vision_feature_layers": [-1]},
    "shieldgemma2": {"yes_token_index": 5, "no_token_index": 6},
    **{name: {"chunk_size": 3} for name in ("pi0", "pi05")},
    **{name: {"num_query_tokens": 4} for name in AROUND_LLAMA},
}


def _parts(config):
    return {name: part for name, part in vars(config).items() if isinstance(part, transformers.PretrainedConfig)}


def _holds_served_model(config):
    return config.model_type in BY_TYPE or any(map(_holds_served_model, _parts(config).values()))


@functools.cache
def found_wrappers():
    """Each type whose default config holds a served model, but for those that test_sweep.py covers."""
    names = set(CONFIG_MAPPING.keys()) - served_types().keys() - CAUSAL_LM_TYPES.keys()
    return {name for name in names if CONFIG_MAPPING[name].sub_configs and _holds_served_model(CONFIG_MAPPING[name]())}


def _shrunk(default):
    kind = {"model_type": default.model_type} if default.model_type else {}
    if default.model_type in BY_TYPE:
        return tiny_settings(default) | kind
    parts = {name: _shrunk(part) for name, part in _parts(default).items()}
    return known_settings(default, _OUTER if parts else _TOWER) | parts | kind | _CHANGES.get(default.model_type, {})


def wrapper_model(model_type, text_type=None):
    """With its main head, in eval mode."""
    cls, text_type = CONFIG_MAPPING[model_type], "llama" if model_type in AROUND_LLAMA else text_type
    settings = _shrunk(cls(text_config={"model_type": text_type}) if text_type else cls())
    config = cls(**{name: value for name, value in settings.items() if name != "model_type"})
    if config.get_text_config() is not config and "timm" in getattr(config, "vision_config", config).model_type:
        tower = known_settings(transformers.SiglipVisionConfig(), _TOWER)  # The tests do not install timm.
        config.vision_config = transformers.SiglipVisionConfig(**tower, model_args={"embed_dim": 32})
    head = _HEADS.get(model_type, f"{cls.__name__.removesuffix('Config')}ForConditionalGeneration")
    return with_weights(getattr(transformers, head), config).eval()
