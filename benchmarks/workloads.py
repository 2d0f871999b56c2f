"""What is compared. A workload maps each side to a builder, and a builder returns the step to time.

A step returns the tensors that the sides must agree on. Sides are built apart, so that a fresh process can
measure one alone.
"""

import functools
import os

import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

from safeops.guard import guard_indices
from safeops.llama import patch_flash_attn
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
SMOKE = os.environ.get("SAFEOPS_BENCH_SMOKE") == "1"
"""Tiny sizes and random weights: shows that the benchmarks run, and measures nothing."""

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}


def ragged_mask(rows, length, padding):
    """Right padding, with lengths spread evenly from a full row down, so that `padding` is 0 or a half."""
    lengths = torch.linspace(length, 0 if padding else length, rows).round().long()
    if padding:  # An empty row would flatter the patch.
        lengths[-1] += length // 16
        lengths[1] -= length // 16
    return (torch.arange(length) < lengths[:, None]).long().to(DEVICE)


def llama():
    """SmolLM2 cut to 8 layers in float32 on a CPU; a random 1B model in bfloat16 on a GPU."""
    torch.manual_seed(0)
    if not (CUDA or SMOKE):
        return transformers.LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", num_hidden_layers=8).float()
    sizes = TINY if SMOKE else ONE_BILLION
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with DEVICE:
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16 if CUDA else torch.float32)


def training_step(rows, length, padding, fused_loss=False):
    """Forward and backward with labels."""

    def build(flatten=False, **patch):
        model, mask = llama().train(), ragged_mask(rows, 32 if SMOKE else length, padding)
        assert model.config._attn_implementation == "sdpa"
        ids = torch.randint(model.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        if flatten:
            features = [{"input_ids": row[real.bool()].tolist()} for row, real in zip(ids, mask, strict=True)]
            batch = {name: x.to(DEVICE) for name, x in transformers.DataCollatorWithFlattening()(features).items()}
        if patch:
            patch_flash_attn(model, **patch)

        def step():
            output = model(**batch, use_cache=False)
            output.loss.backward()
            grad = model.model.layers[0].self_attn.v_proj.weight.grad
            model.zero_grad()
            return output.loss.detach(), grad

        return step

    sides = {"safeops": functools.partial(build, fused_loss=fused_loss), "stock SDPA": build}
    if padding and not fused_loss:
        sides["flattening + SDPA"] = functools.partial(build, flatten=True)
    return sides


def decode():
    """32 greedy tokens after a prompt of 64, at batch 1."""

    def build(patched):
        model, ids = llama().eval(), torch.arange(10, 74, device=DEVICE)[None]
        model = patch_flash_attn(model) if patched else model
        options = {"max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0, "output_logits": True}
        return lambda: model.generate(ids, attention_mask=ids > 0, return_dict_in_generate=True, **options).logits[:1]

    return {"safeops": lambda: build(True), "stock SDPA": lambda: build(False)}


def rotary(backward):
    """The angles, the position check and the rotation of 8 x 32 heads x 2,048 x 128."""

    def build(ours):
        torch.manual_seed(0)
        length, dtype = 16 if SMOKE else 2048, torch.bfloat16 if CUDA else torch.float32
        q, k = (torch.randn(8, length, 32, 128, device=DEVICE, dtype=dtype).transpose(1, 2) for _ in range(2))
        q.requires_grad_(backward), k.requires_grad_(backward)
        config, ids = transformers.LlamaConfig(), torch.arange(length, device=DEVICE).repeat(8, 1)
        rope = RotaryEmbedding.from_config(config) if ours else modeling_llama.LlamaRotaryEmbedding(config).to(DEVICE)
        apply = apply_rotary_pos_emb if ours else modeling_llama.apply_rotary_pos_emb

        def step():
            out = apply(q, k, *rope(q, ids))
            return torch.autograd.grad(out, (q, k), (k, q)) if backward else out

        return step

    return {"safeops": lambda: build(True), "transformers": lambda: build(False)}


def guard():
    """A distilgpt2 forward at 8 x 256; random weights of its size on a GPU."""

    def build(guarded):
        torch.manual_seed(0)
        if CUDA or SMOKE:
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, n_embd=24 if SMOKE else 768))
        else:
            model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
        model, ids = model.to(DEVICE).eval(), torch.randint(50257, (8, 8 if SMOKE else 256), device=DEVICE)
        if guarded:
            guard_indices(model)
        return torch.no_grad()(lambda: (model(ids).logits,))

    return {"safeops": lambda: build(True), "unguarded": lambda: build(False)}


def loss(classes):
    """2,048 tokens x 512 in float32 with smoothing 0.1, forward and backward. Memory includes the gradients."""

    def build(function):
        torch.manual_seed(0)
        tokens, size = (16, 300) if SMOKE else (2048, classes)
        x = torch.randn(tokens, 512, device=DEVICE, requires_grad=True)
        weight = torch.randn(size, 512, device=DEVICE).mul_(0.05).requires_grad_()
        target = torch.randint(size, (tokens,), device=DEVICE)

        def step():
            value = function(x, weight, target, label_smoothing=0.1)
            return value.detach(), *torch.autograd.grad(value, (x, weight))

        return step

    def plain(x, weight, target, **options):
        return F.cross_entropy(F.linear(x, weight), target, **options)

    functions = {"safeops": linear_cross_entropy, "plain": plain}
    if hasattr(F, "linear_cross_entropy"):
        functions["torch's own"] = F.linear_cross_entropy
    return {side: functools.partial(build, function) for side, function in functions.items()}


def rows(direction):
    """Half the rows of 16 x 853 x 12,288 in bfloat16, beside torch and a plain copy of as many bytes."""

    def build(side):
        torch.manual_seed(0)
        layout = SequenceLayout.from_mask(ragged_mask(16, 32 if SMOKE else 853, 0.5))
        padded = torch.randn(*layout.shape, 64 if SMOKE else 12288, device=DEVICE, dtype=torch.bfloat16)
        tokens = layout.unpad(padded)
        if side == "copy":
            # A pad reads the tokens and writes the whole batch.
            source = padded.flatten()[
                : tokens.numel() if direction == "gather" else (tokens.numel() + padded.numel()) // 2
            ]
            return lambda: (source.clone(),)
        if direction == "gather":
            return lambda: (layout.unpad(padded, backend=side),)
        return lambda: (layout.pad(tokens, backend=side),)

    return {
        "safeops": lambda: build("auto"),
        "torch indexing": lambda: build("reference"),
        "plain copy": lambda: build("copy"),
    }


WORKLOADS = {
    "rotary-forward": rotary(backward=False),
    "rotary-both-ways": rotary(backward=True),
    "guard": guard(),
    "decode": decode(),
    "loss-100k": loss(100_000),
    "loss-500k": loss(500_000),
}
for size in ((8, 1024), (16, 853)) if CUDA else ((8, 256), (16, 853)):
    WORKLOADS["train-{}x{}-half-padded".format(*size)] = training_step(*size, padding=0.5)
    if size[0] == 8:
        WORKLOADS["train-{}x{}-unpadded".format(*size)] = training_step(*size, padding=0)
        WORKLOADS["train-{}x{}-fused-loss".format(*size)] = training_step(*size, padding=0.5, fused_loss=True)
if CUDA or SMOKE:
    WORKLOADS |= {"gather": rows("gather"), "pad": rows("pad")}
