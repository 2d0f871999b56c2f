"""Models on the meta device, for people who have a config or a toolkit's settings and no model in hand."""

import torch
from torch import nn

from safeops._core.calls import transformers_version
from safeops.errors import InputError, UnsupportedError


def from_config(name: str, dtype: torch.dtype | None) -> nn.Module:
    """A transformers model from its name, its folder or its config.json. No weights are read.

    With no `dtype` it has the one that `from_pretrained` would give it: the config's, from transformers 5.
    """
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        dtype = dtype or (config.dtype if transformers_version() >= (5,) else None) or torch.float32
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if architecture is not None:
                model = architecture(config)
            elif config.is_encoder_decoder:
                model = transformers.AutoModelForSeq2SeqLM.from_config(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # transformers and its hub client raise many types for one bad config.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot build a model from the config of {name!r}: {reason}") from error
    sized: nn.Module = nn.Module.to(model, dtype)
    return sized


def stored_quantization(model: nn.Module) -> str | None:
    """The `quantize` of `estimate_memory` for the checkpoint that a model's config describes."""
    stored = getattr(getattr(model, "config", None), "quantization_config", None)
    if not stored:
        return None
    settings = stored if isinstance(stored, dict) else stored.to_dict()
    if skipped := [name for name in settings.get("llm_int8_skip_modules") or () if name != "lm_head"]:
        raise UnsupportedError(
            f"The checkpoint leaves some layers unquantized, such as {skipped[0]}, and so its config gives no size.\n"
            "Pass --quantize for a floor with all of them quantized, or give the loaded model to estimate_memory."
        )
    if settings.get("load_in_4bit"):
        return "4bit_double" if settings.get("bnb_4bit_use_double_quant") else "4bit"
    if settings.get("load_in_8bit"):
        return "8bit"
    raise UnsupportedError(
        f"The checkpoint is quantized with {settings.get('quant_method')}, and only bitsandbytes' sizes are known.\n"
        "Pass --quantize with the nearest of them, or --quantize none if you train it dequantized."
    )


def translation_model(
    vocab: int, width: int, layers: int, ffn: int | None, tied: bool, dtype: torch.dtype
) -> nn.Module:
    """An encoder-decoder Transformer with `layers` on each side, two embedding tables and an output table."""
    with torch.device("meta"):
        sizes = (width, 1, ffn or 4 * width)
        model = nn.ModuleDict(
            {
                "source_embedding": nn.Embedding(vocab, width),
                "target_embedding": nn.Embedding(vocab, width),
                "encoder": nn.ModuleList(nn.TransformerEncoderLayer(*sizes) for _ in range(layers)),
                "decoder": nn.ModuleList(nn.TransformerDecoderLayer(*sizes) for _ in range(layers)),
                "output": nn.Linear(width, vocab),
            }
        ).to(dtype)
    if tied:
        model["target_embedding"].weight = model["output"].weight = model["source_embedding"].weight
    return model
