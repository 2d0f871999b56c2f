"""Peaks that `estimate_memory` predicts for unlike models, against the allocator's. It prints a Markdown table.

    python -m benchmarks.memory_peaks [MODEL ...]

Each model is built from its config class with random weights, and predicted from a copy on the meta device.
"""

import functools
import sys

import torch
import transformers

from benchmarks.real_peak import real_peak
from benchmarks.workloads.setting import DEVICE
from safeops import UnsupportedError
from safeops.diagnostics import estimate_memory
from safeops.llama import patch_flash_attn

ROWS, LENGTH, WORDS = 4, 128, 3000
SIZES = {"vocab_size": WORDS, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 0}
WIDE = {**SIZES, "intermediate_size": 384}
GROUPED = {**WIDE, "num_key_value_heads": 2, "head_dim": 32}


def text():
    """Rows of four lengths, padded on the right."""
    mask = (torch.arange(LENGTH) < torch.linspace(LENGTH // 3, LENGTH, ROWS)[:, None]).long()
    ids = torch.randint(5, WORDS, (ROWS, LENGTH)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def sentences():
    return text() | {"labels": torch.zeros(ROWS, dtype=torch.long)}


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 96, 96), "labels": torch.zeros(ROWS, dtype=torch.long)}


def speech():
    return {"input_features": torch.randn(ROWS, 256, 80), "labels": torch.randint(5, WORDS, (ROWS, 32))}


TWO_STACKS = {"d_model": 128, "vocab_size": WORDS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 384}.items()
}
MODELS = {
    "GPTJForCausalLM": ({**SIZES, "rotary_dim": 16}, text),
    "GPTBigCodeForCausalLM": (SIZES, text),
    "MistralForCausalLM": ({**GROUPED, "sliding_window": 64}, text),
    "Olmo2ForCausalLM": (WIDE, text),
    "Gemma3ForCausalLM": ({**GROUPED, "sliding_window": 64}, text),
    "Qwen3MoeForCausalLM": ({**GROUPED, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}, text),
    "Mamba2ForCausalLM": ({**SIZES, "num_heads": 8, "head_dim": 32, "state_size": 8, "chunk_size": 16}, text),
    "ModernBertForMaskedLM": (WIDE, text),
    "AlbertForSequenceClassification": (WIDE, sentences),
    "MT5ForConditionalGeneration": ({**SIZES, "d_ff": 384, "d_kv": 32, "num_decoder_layers": 2}, text),
    "PegasusForConditionalGeneration": (TWO_STACKS, text),
    "Speech2TextForConditionalGeneration": ({**TWO_STACKS, "conv_channels": 128}, speech),
    "SwinForImageClassification": ({"embed_dim": 48, "depths": [2, 2], "num_heads": [3, 6], "window_size": 6}, images),
    "ConvNextForImageClassification": ({"hidden_sizes": [32, 64, 128, 256], "depths": [2, 2, 2, 2]}, images),
}
PATCHED = ("MistralForCausalLM", "Olmo2ForCausalLM", "Gemma3ForCausalLM", "Qwen3MoeForCausalLM")
COLUMNS = ("float32", "bfloat16 autocast, checkpointing", "bfloat16, patched, fused loss")


def build(name, column):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**MODELS[name][0]))
    if column == COLUMNS[1] and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    return patch_flash_attn(model.bfloat16(), fused_loss=True) if column == COLUMNS[2] else model


def compare(name, column):
    """Predicted and real bytes."""
    batch, autocast = MODELS[name][1](), torch.bfloat16 if column == COLUMNS[1] else None
    with torch.device("meta"):
        planned = build(name, column)
    predicted = estimate_memory(planned, batch=batch, device=DEVICE, optimizer="adamw", autocast=autocast).peak_bytes
    return predicted, real_peak(functools.partial(build, name, column), batch, DEVICE, autocast=autocast)


def cell(name, column):
    if column == COLUMNS[2] and name not in PATCHED:
        return ""
    try:
        predicted, real = compare(name, column)
    except UnsupportedError as error:
        print(error, file=sys.stderr)
        return "refused"
    return f"{predicted / 2**20:.1f} / {real / 2**20:.1f} ({predicted / real - 1:+.1%})"


if __name__ == "__main__":
    print(f"| predicted / real MiB | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} | {' | '.join(cell(name, column) for column in COLUMNS)} |", flush=True)
