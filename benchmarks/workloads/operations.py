"""Single operations beside their plain forms."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers.models.llama import modeling_llama

from benchmarks.workloads.setting import (
    CUDA,
    DEVICE,
    QUICK,
    SMOKE,
    Workload,
    by_size,
    chunked_loss,
    compiled,
    peer,
    ragged_mask,
)
from safeops.attention import varlen_attention
from safeops.attention.internal import Plan
from safeops.loss import linear_cross_entropy
from safeops.padding import SequenceLayout, pad_input, unpad_input
from safeops.padding.internal import Mask
from safeops.rope import RotaryEmbedding, apply_rotary_pos_emb


def rotary(backward):
    """The angles, the position check and the rotation of 8 x 32 heads x 2,048 x 128."""

    length, dtype = by_size(2048, 256, 16), torch.bfloat16 if CUDA else torch.float32

    def build(side):
        torch.manual_seed(0)
        ours = side == "safeops"
        q, k = (torch.randn(8, length, 32, 128, device=DEVICE, dtype=dtype).transpose(1, 2) for _ in range(2))
        q.requires_grad_(backward), k.requires_grad_(backward)
        config, ids = transformers.LlamaConfig(), torch.arange(length, device=DEVICE).repeat(8, 1)
        rope = RotaryEmbedding.from_config(config) if ours else modeling_llama.LlamaRotaryEmbedding(config).to(DEVICE)
        apply = apply_rotary_pos_emb if ours else modeling_llama.apply_rotary_pos_emb
        if side == "Liger":
            apply = peer("liger_kernel.transformers.rope", needs_cuda=True).liger_rotary_pos_emb

        def step():
            out = apply(q, k, *rope(q, ids))
            return torch.autograd.grad(out, (q, k), (k, q)) if backward else out

        return step

    # Liger rotates in place. Its first forward can be compared, but a backward fed with q and k could not.
    names = ("safeops", "transformers") if backward else ("safeops", "transformers", "Liger")
    moved = (8 if backward else 4) * 8 * length * 32 * 128 * dtype.itemsize
    return Workload({side: functools.partial(build, side) for side in names}, bytes_moved=moved)


def loss(classes, tokens=2048, dtype=torch.float32, smoothing=0.0, sweep=None, width=512):
    """Forward and backward. Memory includes the gradients."""

    def build(choose):
        function = choose()
        torch.manual_seed(0)
        count, size = (16, 300) if SMOKE else (tokens, classes)
        x = torch.randn(count, width, device=DEVICE).to(dtype).requires_grad_()
        weight = torch.randn(size, width, device=DEVICE).mul_(0.05).to(dtype).requires_grad_()
        target = torch.randint(size, (count,), device=DEVICE)

        def step():
            value = function(x, weight, target, label_smoothing=smoothing)
            return value.detach(), *torch.autograd.grad(value, (x, weight))

        return step

    def plain(x, weight, target, **options):
        return F.cross_entropy(F.linear(x, weight).float(), target, **options)

    def liger():
        return peer("liger_kernel.transformers.functional", needs_cuda=True).liger_fused_linear_cross_entropy

    functions = {"safeops": lambda: linear_cross_entropy, "plain": lambda: plain}
    if not smoothing:
        functions["F.linear_cross_entropy"] = chunked_loss
    sides = {side: functools.partial(build, choose) for side, choose in functions.items()}
    if not sweep:
        sides["Liger"] = functools.partial(build, liger)
        sides["plain, compiled"] = lambda: compiled(lambda wrap: build(lambda: wrap(plain)))
    return Workload(sides, sweep)


def rows(direction):
    """Half the rows of 16 x 853 x 12,288 in bfloat16; narrower on a CPU."""
    mask, width = ragged_mask(16, by_size(853, 256, 32), 0.5), 64 if SMOKE else 12288 if CUDA else 4096

    def build(side):
        unpad, pad = unpad_input, pad_input
        if side == "flash_attn.bert_padding":
            unpad, pad = peer(side).unpad_input, peer(side).pad_input
        torch.manual_seed(0)
        padded, real = torch.randn(*mask.shape, width, device=DEVICE, dtype=torch.bfloat16), mask.bool()
        tokens, indices = unpad_input(padded, mask)[:2]
        if side == "torch indexing":
            unpad = lambda x, mask: (x[real],)  # noqa: E731
            pad = lambda x, index, *shape: x.new_zeros(real.numel(), width).index_copy_(0, index, x).view_as(padded)  # noqa: E731
        if direction == "unpad":
            return lambda: unpad(padded, mask)[:1]
        return lambda: (pad(tokens, indices, *mask.shape),)

    sides = {side: functools.partial(build, side) for side in ("safeops", "torch indexing", "flash_attn.bert_padding")}
    written = mask.sum().item() if direction == "unpad" else mask.numel()
    return Workload(sides, bytes_moved=(mask.sum().item() + written) * width * 2)


def capped_attention():
    """Gemma 2's attention on 8 half-padded rows of 2,048 without flash-attn, forward and backward. Shorter on a CPU."""
    mask, size = ragged_mask(8, by_size(2048 if CUDA else 512, 256, 32), 0.5), 16 if SMOKE else 256

    def build(side):
        torch.manual_seed(0)
        layout, dtype = SequenceLayout.from_mask(mask), torch.bfloat16 if CUDA else torch.float32
        qkv = [torch.randn(layout.num_tokens, n, size, device=DEVICE).to(dtype).requires_grad_() for n in (8, 4, 4)]

        def padded(*qkv):
            q, k, v = (layout.pad(x).transpose(1, 2).repeat_interleave(8 // x.shape[1], 1) for x in qkv)
            scores = 50 * torch.tanh(q @ k.mT * (size**-0.5 / 50)) + q.new_full(mask.shape[1:] * 2, -torch.inf).triu(1)
            return layout.unpad((scores.softmax(-1, dtype=torch.float32).to(dtype) @ v).transpose(1, 2))

        def step():
            out = varlen_attention(*qkv, layout, softcap=50.0, backend="sdpa") if side == "safeops" else padded(*qkv)
            return out.detach(), *torch.autograd.grad(out, qkv, qkv[0])

        return step

    return Workload({side: functools.partial(build, side) for side in ("safeops", "eager")})


def prefixes(share):
    """Planning 64 x 8,192 ids on the host, where groups of 8 rows have this share of their tokens in common."""
    length = by_size(8192, 1024, 32)

    def build(side):
        ids, prompt = np.random.default_rng(0).integers(64, 50_000, (64, length)), int(length * share)
        ids[:, 0] = ids[:, prompt] = np.arange(64)
        ids[:, :prompt] = ids[::8, :prompt].repeat(8, 0)
        real, positions = np.ones(ids.shape, dtype=bool), np.tile(np.arange(length), (64, 1))

        def planned():
            plan = Plan(Mask(keys=real), ~real, DEVICE, is_unpadded=True)
            plan.share_prefixes(ids, positions, 4096, torch.bfloat16)
            return (torch.tensor(plan.tokens_computed),)

        def trie():
            nodes = {}
            for row in ids.tolist():
                functools.reduce(lambda node, token: nodes.setdefault((node, token), len(nodes)), row, -1)
            return (torch.tensor(len(nodes)),)

        return planned if side == "safeops" else trie

    return Workload({side: functools.partial(build, side) for side in ("safeops", "a trie in Python")})


WORKLOADS = {
    "unpad": rows("unpad"),
    "pad": rows("pad"),
    "rotary-forward": rotary(backward=False),
    "rotary-both-ways": rotary(backward=True),
    "capped-attention": capped_attention(),
    "find-prefixes-half": prefixes(0.5),
    "find-prefixes-none": prefixes(0),
    "loss-100k": loss(100_000, 256 if QUICK else 2048),
}
if not QUICK:
    WORKLOADS["loss-500k"] = loss(500_000, smoothing=0.1)
    # Most CPUs have no bfloat16 matmul, and emulate it slowly.
    WORKLOADS["loss-bf16"] = loss(32_000, 8192, torch.bfloat16) if CUDA else loss(8000, 256, torch.bfloat16)
    if CUDA:
        WORKLOADS["loss-llama-3"] = loss(128_256, 32_768, torch.bfloat16, width=4096)
    for classes in (1000, 8000, 32_000, 128_000):
        WORKLOADS[f"sweep-vocabulary-{classes}"] = loss(classes, 1024, sweep=("vocabulary", classes))
