"""The patched model beside the stock one."""

import functools

import torch
import transformers

from benchmarks.workloads.setting import CUDA, DEVICE, SMOKE, ragged_mask
from safeops.llama import patch_flash_attn

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}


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


LENGTH = 1024 if CUDA else 256
WORKLOADS = {
    f"train-8x{LENGTH}-half-padded": training_step(8, LENGTH, padding=0.5),
    f"train-8x{LENGTH}-unpadded": training_step(8, LENGTH, padding=0),
    f"train-8x{LENGTH}-fused-loss": training_step(8, LENGTH, padding=0.5, fused_loss=True),
    "train-16x853-half-padded": training_step(16, 853, padding=0.5),
    "decode": decode(),
}
