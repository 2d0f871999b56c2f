"""Single operations beside their plain forms."""

import functools

import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

from benchmarks.workloads.setting import CUDA, DEVICE, SMOKE, ragged_mask
from safeops.guard import guard_indices
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb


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
    "loss-100k": loss(100_000),
    "loss-500k": loss(500_000),
}
if CUDA or SMOKE:
    WORKLOADS |= {"gather": rows("gather"), "pad": rows("pad")}
