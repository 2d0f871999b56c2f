"""The model families that the patch serves. Nothing outside this file knows one by name."""

from typing import Any

from torch import Tensor, nn

from safeops._core.torch_private import child
from safeops.llama.families.family import RATES, Family, Head, Holder


def _window_of_config(attention: Any, named: int | None) -> int | None:
    kinds = getattr(attention.config, "layer_types", None)
    slides = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return (attention.config.sliding_window or None) if slides else None


def _no_window(attention: Any, named: int | None) -> None:
    return None


def _gemma3_window(attention: Any, named: int | None) -> int | None:
    """A layer that attends both ways has already added the key that such a mask reaches further."""
    return named if named is None or attention.is_causal else named - 1


def _gemma4_image_types(config: Any) -> str | None:
    return "mm_token_type_ids" if config.use_bidirectional_attention == "vision" else None


def _per_layer_inputs(base: Any, ids: Tensor) -> dict[str, Tensor]:
    return {"per_layer_inputs": base.get_per_layer_inputs(ids, None)} if base.hidden_size_per_layer_input else {}


_CAPPED = Head(cap=lambda head: head.config.get_text_config().final_logit_softcapping)
_COHERE = Head(scale=lambda head: head.logit_scale)
_GRANITE = Head(scale=lambda head: 1 / head.config.logits_scaling)
_GEMMA: dict[str, Any] = {"base": "TextModel", "head": _CAPPED, "merger": "Model"}
_GEMMA4: dict[str, Any] = {**_GEMMA, "image_types": _gemma4_image_types}
_GEMMA4["shares_keys"] = lambda config: bool(getattr(config, "num_kv_shared_layers", 0))
_GEMMA4["padded_arguments"] = ("shared_kv_states", "return_shared_kv_states")
_QWEN_VL: dict[str, Any] = {"base": "TextModel", "position_axes": 3, "merger": "Model"}

_DENSE = (
    Family("llama", "Llama", since=(4, 31), plain_rope=True),
    Family("apertus", "Apertus", plain_rope=True),
    Family("arcee", "Arcee", plain_rope=True),
    Family("bitnet", "BitNet", plain_rope=True),
    Family("cohere", "Cohere", head=_COHERE),
    Family("cohere2", "Cohere2", head=_COHERE),
    Family("cwm", "Cwm", plain_rope=True),
    Family("diffllama", "DiffLlama", since=(5, 13), plain_rope=True),
    Family("ernie4_5", "Ernie4_5"),
    Family("exaone4", "Exaone4", plain_rope=True),
    Family("gemma", "Gemma", plain_rope=True),
    Family("gemma2", "Gemma2", since=(4, 48), plain_rope=True, head=_CAPPED),
    Family("glm", "Glm"),
    Family("glm4", "Glm4"),
    Family("gpt_neox", "GPTNeoX", embedding="embed_in", attention="attention"),
    Family("granite", "Granite", plain_rope=True, head=_GRANITE),
    Family("granite_swa", "GraniteSWA", head=_GRANITE),
    Family("helium", "Helium"),
    Family("hunyuan_v1_dense", "HunYuanDenseV1", absolute_positions=True),
    Family("hyperclovax", "HyperCLOVAX", plain_rope=True, head=Head(scale=lambda head: head.config.logits_scaling)),
    Family("jais2", "Jais2", plain_rope=True),
    Family("minicpm3", "MiniCPM3"),
    Family("ministral", "Ministral", plain_rope=True),
    Family("ministral3", "Ministral3", since=(5, 4), plain_rope=True, absolute_positions=True),
    Family("mistral", "Mistral", since=(4, 48), plain_rope=True),
    Family("nanochat", "NanoChat", head=_CAPPED),
    Family("olmo", "Olmo"),
    Family("olmo2", "Olmo2"),
    Family("olmo3", "Olmo3"),
    Family("persimmon", "Persimmon"),
    Family("phi", "Phi"),
    Family("phi3", "Phi3", since=(4, 48), plain_rope=True, refills_cache=True),
    Family("qwen2", "Qwen2", since=(4, 48), plain_rope=True),
    Family("qwen3", "Qwen3", since=(4, 48), plain_rope=True),
    Family("seed_oss", "SeedOss", plain_rope=True, rates=(*RATES, "residual_dropout")),
    Family("smollm3", "SmolLM3", plain_rope=True, window=_window_of_config),
    Family("starcoder2", "Starcoder2", plain_rope=True, rates=(*RATES, "residual_dropout", "embedding_dropout")),
    Family("vaultgemma", "VaultGemma", plain_rope=True, head=_CAPPED),
    Family("youtu", "Youtu"),
)
_EXPERTS = (
    Family("afmoe", "Afmoe", plain_rope=True),
    Family("aria_text", "AriaText", plain_rope=True),
    Family("axk1", "AXK1"),
    Family("beam", "Beam", absolute_positions=True, head=_CAPPED),
    Family("cohere2_moe", "Cohere2Moe", head=_COHERE),
    Family("deepseek_v2", "DeepseekV2"),
    Family("deepseek_v3", "DeepseekV3"),
    Family("dots1", "Dots1", plain_rope=True),
    Family("ernie4_5_moe", "Ernie4_5_Moe"),
    Family("exaone_moe", "ExaoneMoe", plain_rope=True),
    Family("flex_olmo", "FlexOlmo"),
    Family("flint", "Flint", plain_rope=True),
    Family("glm4_moe", "Glm4Moe"),
    Family("glm4_moe_lite", "Glm4MoeLite"),
    Family("gpt_oss", "GptOss"),
    Family("granitemoe", "GraniteMoe", since=(5, 0), plain_rope=True, head=_GRANITE),
    Family("granitemoe_swa", "GraniteMoeSWA", head=_GRANITE),
    Family("granitemoeshared", "GraniteMoeShared", since=(5, 0), plain_rope=True, head=_GRANITE),
    Family("hunyuan_v1_moe", "HunYuanMoEV1", absolute_positions=True),
    Family("hy_v3", "HYV3", plain_rope=True),
    Family(
        "jetmoe", "JetMoe", since=(5, 0), attention="self_attention", plain_rope=True, balancing_weight="aux_loss_coef"
    ),
    Family("kolibri1", "Kolibri1", plain_rope=True),
    Family("laguna", "Laguna"),
    Family("mellum", "Mellum"),
    Family("mimo_v2_flash", "MiMoV2Flash"),
    Family("minicpm5_moe", "MiniCPM5Moe"),
    Family("minimax_m2", "MiniMaxM2", rates=(*RATES, "jitter_noise")),
    Family("mixtral", "Mixtral", plain_rope=True, rates=(*RATES, "jitter_noise")),
    Family("olmoe", "Olmoe", since=(5, 0), plain_rope=True, window=_no_window),
    Family(
        "phimoe",
        "Phimoe",
        since=(5, 0),
        refills_cache=True,
        rates=(*RATES, "input_jitter_noise", "router_jitter_noise", "training"),  # Its router always samples.
        window=_window_of_config,
    ),
    Family("qwen2_moe", "Qwen2Moe", since=(5, 0), plain_rope=True, window=_window_of_config),
    Family("qwen3_moe", "Qwen3Moe", plain_rope=True),
    Family("solar_open", "SolarOpen", plain_rope=True),
)
_RECURRENT = (
    Family(
        "falcon_h1",
        "FalconH1",
        since=(5, 15),
        recurrent="mamba",
        embedding_scale=lambda base: base.embedding_multiplier,
        head=Head(scale=lambda head: head.model.lm_head_multiplier),
    ),
    Family("granitemoehybrid", "GraniteMoeHybrid", since=(5, 15), recurrent="mamba", head=_GRANITE),
    Family("jamba", "Jamba", since=(5, 0), recurrent="mamba"),
    Family("lfm2", "Lfm2", recurrent="conv"),
    Family("lfm2_moe", "Lfm2Moe", recurrent="conv"),
    Family("olmo_hybrid", "OlmoHybrid", recurrent="linear_attn"),
    Family("qwen3_next", "Qwen3Next", recurrent="linear_attn"),
)
_WITH_IMAGES = (
    Family("gemma3_text", "Gemma3", image_types=lambda config: "token_type_ids", window=_gemma3_window, **_GEMMA),
    Family(
        "gemma4_text",
        "Gemma4",
        per_token_inputs=("per_layer_inputs",),
        from_ids=_per_layer_inputs,
        second_embedding="embed_tokens_per_layer",
        **_GEMMA4,
    ),
    Family("gemma4_unified_text", "Gemma4Unified", **_GEMMA4),
    Family("qwen2_vl_text", "Qwen2VL", **_QWEN_VL),
    Family("qwen2_5_vl_text", "Qwen2_5_VL", **_QWEN_VL),
    Family("qwen3_vl_text", "Qwen3VL", per_token_inputs=("visual_pos_masks",), **_QWEN_VL),
    Family("qwen3_vl_moe_text", "Qwen3VLMoe", per_token_inputs=("visual_pos_masks",), **_QWEN_VL),
    Family("qwen3_5_text", "Qwen3_5", recurrent="linear_attn", **_QWEN_VL),
    Family("qwen3_5_moe_text", "Qwen3_5Moe", recurrent="linear_attn", **_QWEN_VL),
)
FAMILIES = (*_DENSE, *_EXPERTS, *_RECURRENT, *_WITH_IMAGES)
BY_TYPE = {family.model_type: family for family in FAMILIES}

_BY_BASE = {(family.module_name, family.prefix + family.base): family for family in FAMILIES}
_PLAIN = ("Gemma3", "GotOcr2", "Llava", "Mistral3", "MossTranscribeDiarize", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL")
_MULTIMODAL_HEADS = {
    **{f"{name}ForConditionalGeneration": Head() for name in (*_PLAIN, "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")},
    **{f"{name}ForConditionalGeneration": _CAPPED for name in ("Gemma4", "Gemma4Unified")},
    "FuyuForCausalLM": Head(),
}
"""Any other head around a served base model is taken for one with a loss of its own."""
MASK_READERS = (
    Holder("colqwen2", "ColQwen2ForRetrieval"),
    Holder("cosmos3_omni", "Cosmos3OmniModel", is_merger=True),
    Holder("minicpmv4_7", "MiniCPMV4_7Model", is_merger=True),
    Holder("paligemma", "PaliGemmaModel", builds_masks=True, takes_documents=False),
    Holder("shieldgemma2", "ShieldGemma2ForImageClassification", takes_documents=False, takes_right_padding=False),
)
"""Where the head reads the mask too, the model inside it stands for both."""
PLACEHOLDERS = tuple(f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index"))
"""A config's names for the ids that stand in the text for something else."""
REFUSED_HOLDERS = ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM")
"""They run a served base model on another model's keys and values."""
_PROJECTIONS = ("lm_head", "embed_out")


def family_of(module: nn.Module) -> Family | None:
    """The family of which `module` is a base model."""
    return next(filter(None, (_BY_BASE.get((cls.__module__, cls.__name__)) for cls in type(module).__mro__)), None)


def declared_head(cls: type, family: Family) -> Head | None:
    """What this class's `forward` does with the last hidden state, if we know."""
    if (cls.__module__, cls.__name__) == (family.module_name, f"{family.prefix}ForCausalLM"):
        return family.head
    return _MULTIMODAL_HEADS.get(cls.__name__) if cls.__module__.startswith("transformers.") else None


def projection_of(head: nn.Module) -> Any:
    """The module that makes a causal head's logits, or None."""
    return next((found for name in _PROJECTIONS if (found := child(head, name)) is not None), None)
