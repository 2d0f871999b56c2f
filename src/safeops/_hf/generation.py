"""What the evaluator knows about `generate()` and its caches in each release of transformers."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import transformers

from safeops._core.calls import transformers_version

_VERSION = transformers_version()

PADS_BEAMS = _VERSION >= (4, 37)
"""Before, the length penalty counts a prompt and its padding."""
STOPS_EACH_ROW = _VERSION >= (4, 39)
"""Before, a stopping criterion answers for the whole batch."""
STARTS_EMBEDDED_PROMPTS = _VERSION < (4, 39)
"""Whether the output for `inputs_embeds` begins with a start token."""
MIN_NEW_TOKENS_OVERRIDES = _VERSION >= (4, 40)
"""Whether it replaces `min_length`."""
PADS_BESIDE_MEDIA = _VERSION >= (4, 47)
"""Before, a model makes room for an image by itself."""
FINISHES_BEAMS_AT_LIMIT = _VERSION >= (4, 50)
"""Whether beam search takes a limit for one more way to end, and judges its prospects by the beams that go on."""
ADDS_TO_MODEL_CONFIG = _VERSION >= (4, 50)
"""Before, a `generation_config` argument replaces the model's."""
HAS_CACHE_LAYERS = _VERSION >= (4, 56)
DTYPE_ARGUMENT = "dtype" if _VERSION >= (4, 56) else "torch_dtype"
"""Of `from_pretrained`."""
CHECKS_MASKS_EACH_STEP = _VERSION >= (5, 0)
"""It waits for the device to see if a mask is all ones, unless the cache calls itself compileable."""

_TEMPLATE_OPTIONS = {"chat_template_kwargs": (4, 39), "continue_final_message": (4, 45)}


def release_needed_for(template_option: str) -> str | None:
    """The first release whose chat templates heed the option, if this one is older."""
    since = _TEMPLATE_OPTIONS[template_option]
    return ".".join(map(str, since)) if since > _VERSION else None


def settings(config: Any) -> dict[str, Any]:
    """What a GenerationConfig sets, beyond the library's defaults."""
    defaults = vars(transformers.GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if name in defaults
        and value is not None
        and value != defaults[name]
        and not name.startswith(("_", "transformers"))
    }


def model_settings(model: Any, config: Any) -> dict[str, Any]:
    """The same for a model's generation config, as its `generate()` reads it."""
    found = settings(config)
    if _VERSION >= (5, 0):
        return {name: value for name, value in found.items() if (name, value) != ("cache_implementation", "hybrid")}
    if config.top_k is None:  # Which turns it off here, and means "not set" later.
        found["top_k"] = None
    # transformers 4 still heeds options set on the model's config, unless the generation config was edited.
    if not config._from_model_config:
        return found
    if hasattr(config, "_original_object_hash") and config._original_object_hash != hash(config):
        return found
    legacy = settings(transformers.GenerationConfig.from_model_config(model.config))
    return {name: value for name, value in found.items() if name.endswith("token_id")} | legacy


def validate(model: Any, stored: Any, config: Any, given: Mapping[str, Any]) -> None:
    """Raise what `generate(generation_config=config, **given)` would, for a model whose config is `stored`."""
    options = {name: value for name, value in given.items() if name in vars(transformers.GenerationConfig())}
    if _VERSION >= (5, 0):
        model._prepare_generation_config(config, **options)
    else:
        merged = copy.deepcopy(stored if config is None else config)
        merged.update(**options)
        merged.validate()


def has_special_cache(model: Any) -> bool:
    """Whether the model declares a recurrent state, or a cache class that is not the usual one."""
    has_usual_cache = getattr(model, "_supports_default_dynamic_cache", lambda: False)
    return bool(getattr(model, "_is_stateful", False)) or (_VERSION >= (4, 54) and not has_usual_cache())


def caches_every_token(config: Any) -> bool:
    """Whether a stock model is sure to make a cache of plain layers, with no window or other state."""
    if _VERSION < (5, 0):
        return False
    return all(type(layer) is transformers.DynamicLayer for layer in transformers.DynamicCache(config=config).layers)


def takes_ready_encoder_mask(model: Any) -> bool:
    """Whether an encoder-decoder hands a 4-D boolean mask to its cross-attention unread."""
    if _VERSION < (5, 0):
        return False
    decoder = model.get_decoder()
    is_builder_used = hasattr(sys.modules.get(type(decoder).__module__), "create_bidirectional_mask")
    return is_builder_used and decoder.config._attn_implementation == "sdpa"


def balancing(model: Any, config: Any) -> tuple[float, int]:
    """The weight of a mixture of experts' balancing loss, and how many experts a token goes to. 0 where unknown."""

    def first(*names: str) -> Any:
        return next((value for name in names for owner in (model, config) if (value := getattr(owner, name, None))), 0)

    return first("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"), first("num_experts_per_tok")


def auto_class(config: Any, has_media: bool) -> Any:
    """The class that loads a model which generates text. Some have a part that reads text alone, too."""
    text = ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM") if config.is_encoder_decoder else ("CAUSAL_LM", "CausalLM")
    media = [("SPEECH_SEQ_2_SEQ", "SpeechSeq2Seq"), ("IMAGE_TEXT_TO_TEXT", "ImageTextToText")]
    media += [("VISION_2_SEQ", "Vision2Seq"), ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM")]
    for table, name in [*media, text] if has_media else [text, *media]:
        if type(config) in getattr(transformers, f"MODEL_FOR_{table}_MAPPING", ()):
            return getattr(transformers, f"AutoModelFor{name}")
    return getattr(transformers, f"AutoModelFor{text[1]}")  # Which says what it can load.
