"""The patched model beside the stock one."""

import contextlib
import functools
import importlib.util
from unittest import mock

import torch
import transformers
from transformers.models.llama import modeling_llama

from benchmarks.workloads.setting import (
    CUDA,
    DEVICE,
    QUICK,
    SIMULATED,
    SMOKE,
    NotRun,
    Workload,
    chunked_loss,
    peer,
    ragged_mask,
)
from safeops._core.calls import transformers_version
from safeops.llama import patch_flash_attn
from tools import torch_flash

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
IS_OLD = transformers_version() < (4, 38)
STOCK = "stock eager" if IS_OLD else "stock SDPA"
TINY = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}
DEEP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2 if SMOKE else 32, "vocab_size": 128}
DEEP |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def llama(**options):
    """SmolLM2 cut to 8 layers in float32 on a CPU; a random 1B model in bfloat16 on a GPU."""
    torch.manual_seed(0)
    if IS_OLD:  # Its own attention is eager, and it reads neither SmolLM2's rotary base nor its tied head.
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**(TINY if SMOKE else SMOL))).to(DEVICE)
    if not (CUDA or SMOKE):
        return transformers.LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", num_hidden_layers=8).float()
    sizes = TINY if SMOKE else ONE_BILLION
    config = transformers.LlamaConfig(**sizes, **HEADS, tie_word_embeddings=True)
    with DEVICE:
        return in_training_dtype(transformers.AutoModelForCausalLM.from_config(config, **options))


def in_training_dtype(model):
    for parameter in model.parameters():  # Not the buffers: a cast would round stock's rotary frequencies.
        parameter.data = parameter.data.to(torch.bfloat16 if CUDA else torch.float32)
    return model


def random_model(model_type, **changes):
    """Another family at the size of `llama()`, with random weights."""

    def build(**options):
        if model_type not in transformers.CONFIG_MAPPING:
            raise NotRun(f"this transformers has no {model_type}")
        sizes = {**TINY, **HEADS} if SMOKE else {**ONE_BILLION, **HEADS} if CUDA else SMOL
        sizes = {**sizes, "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"], "tie_word_embeddings": True}
        config = transformers.AutoConfig.for_model(model_type, **sizes, **changes)
        torch.manual_seed(0)
        with DEVICE:
            return in_training_dtype(transformers.AutoModelForCausalLM.from_config(config, **options))

    return build


def deep_and_narrow(**options):
    """A real depth with next to no arithmetic, so that the host sets the pace on any device."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**DEEP)
    with DEVICE:
        return in_training_dtype(transformers.AutoModelForCausalLM.from_config(config, **{} if IS_OLD else options))


def with_attention(make_model, attention):
    """For "flash", flash-attn or else torch's copy of its kernel, under transformers' own flash code."""
    if attention == "sdpa":
        model = make_model(attn_implementation=attention)
        assert IS_OLD or model.config._attn_implementation == attention
        return model
    if not CUDA or SIMULATED:
        raise NotRun("needs a real GPU")
    if importlib.util.find_spec("flash_attn"):
        return make_model(attn_implementation="flash_attention_2")
    with torch_flash.as_hub_kernel() as name:
        return make_model(attn_implementation=name)


def with_liger(model):
    """Its norms, MLP and loss. Returns the context for its rotation, which it would give to every model for good."""
    liger = peer("liger_kernel.transformers", needs_cuda=True)
    with mock.patch.dict(vars(modeling_llama)):
        liger.apply_liger_kernel_to_llama(model=model)
    return functools.partial(mock.patch.object, modeling_llama, "apply_rotary_pos_emb", liger.liger_rotary_pos_emb)


def stepper(model, loss):
    def step():
        value = loss()
        value.backward()
        grad = model.model.layers[0].self_attn.v_proj.weight.grad
        model.zero_grad()
        return value.detach(), grad

    return step


def lora_step(rows, length):
    """LoRA on whole rows with checkpointing on, as TRL has it, and room to spare."""

    def build(**patch):
        peft, model = peer("peft"), llama(attn_implementation="sdpa").train()
        model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
        shape = rows, 32 if SMOKE else length
        ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        if patch:
            patch_flash_attn(model, **patch)

        def step():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            grad = next(weight.grad for weight in model.parameters() if weight.requires_grad)
            model.zero_grad()
            return loss.detach(), grad

        return step

    sides = {"safeops": functools.partial(build, activation_budget="auto" if CUDA else "8GiB")}
    return Workload(sides | {"safeops, no budget": functools.partial(build, activation_budget=None), STOCK: build})


def training_step(rows, length, padding, fused_loss=False, sweep=None, make_model=llama, liger=False):
    """Forward and backward with labels. With `liger`, every side has Liger's kernels."""

    def build(flatten=False, attention="sdpa", chunk=False, **patch):
        head_loss = chunked_loss() if chunk else None
        model = with_attention(make_model, attention).train()
        context = with_liger(model) if liger else contextlib.nullcontext
        mask = ragged_mask(rows, 32 if SMOKE else length, padding)
        ids = torch.randint(model.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        if flatten:
            features = [{"input_ids": row[real.bool()].tolist()} for row, real in zip(ids, mask, strict=True)]
            options = {"return_flash_attn_kwargs": True} if attention == "flash" else {}
            batch = transformers.DataCollatorWithFlattening(**options)(features)
            batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
        if patch:
            patch_flash_attn(model, **patch)

        def loss():
            if not chunk:
                with context():
                    return model(**batch, use_cache=False).loss
            hidden = model.model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)[0]
            return head_loss(hidden[0, :-1], model.lm_head.weight, batch["labels"][0, 1:])

        return stepper(model, loss)

    sides = {"safeops": functools.partial(build, fused_loss=fused_loss), STOCK: build}
    if IS_OLD:
        return Workload(sides, sweep)
    if padding:
        sides["flattening + SDPA"] = functools.partial(build, flatten=True)
    if fused_loss:
        sides["flattening + chunked loss"] = functools.partial(build, flatten=True, chunk=True)
    if not sweep:
        sides["stock flash"] = functools.partial(build, attention="flash")
    if padding and not sweep:
        sides["flattening + flash"] = functools.partial(build, flatten=True, attention="flash")
    return Workload(sides, sweep)


def same_token(ids, scores):
    """Rounding would otherwise lead the sides to other texts."""
    scores[:, 7].fill_(100)
    return scores


def decode(rows, length, padding, make_model=llama, **options):
    """32 tokens after left-padded prompts. Every run has the same lengths, so stock has its cuDNN plans ready."""
    tokens = 3 if SMOKE else 32
    options |= {"max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0, "output_scores": True}

    def build(patched=False, attention="sdpa"):
        if "cache_implementation" in options and SMOKE:
            raise NotRun("compiling takes too long at this size")
        model, mask = with_attention(make_model, attention).eval(), ragged_mask(rows, 32 if SMOKE else length, padding)
        ids = torch.randint(3, 128, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        model, inputs = patch_flash_attn(model) if patched else model, {"attention_mask": mask.flip(1), **options}

        def step():
            out = model.generate(ids, logits_processor=[same_token], return_dict_in_generate=True, **inputs)
            return (out.scores[-1][:, 8:],)

        return step

    sides = {"safeops": functools.partial(build, patched=True), STOCK: build}
    if "cache_implementation" not in options:
        sides["stock flash"] = functools.partial(build, attention="flash")
    return Workload(sides)


LENGTH = 64 if QUICK else 1024 if CUDA else 256
WORKLOADS = {
    "train-half-padded": training_step(8, LENGTH, padding=0.5),
    "train-fused-loss": training_step(8, LENGTH, padding=0.5, fused_loss=True),
    "train-host-time": training_step(4, 16, padding=0.25, make_model=deep_and_narrow),
    "train-host-time-unpadded": training_step(4, 16, padding=0, make_model=deep_and_narrow),
    "decode": decode(1, 64, padding=0),
    "decode-host-time": decode(4, 16, padding=0, make_model=deep_and_narrow),
    "decode-host-time-padded": decode(4, 16, padding=0.25, make_model=deep_and_narrow),
}
if not QUICK:
    WORKLOADS["train-unpadded"] = training_step(8, LENGTH, padding=0)
    if transformers_version() >= (4, 53):
        WORKLOADS["train-lora-budget"] = lora_step(8 if CUDA else 2, LENGTH)
    WORKLOADS["decode-padded"] = decode(8, 2048 if CUDA else 64, padding=0.25)
    if CUDA:
        WORKLOADS["train-liger"] = training_step(8, LENGTH, padding=0.5, liger=True)
        WORKLOADS["train-long-rows"] = training_step(2, 8192, padding=0.05)
        WORKLOADS["decode-compiled"] = decode(4, 64, padding=0.25, cache_implementation="static")
    # Two experts of eight do the work of the dense model's one MLP.
    EXPERTS = {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32 if SMOKE else 4096 if CUDA else 768,
    }
    WORKLOADS["train-qwen3-moe"] = training_step(8, LENGTH, 0.5, make_model=random_model("qwen3_moe", **EXPERTS))
    GEMMA = random_model("gemma3_text", sliding_window=LENGTH // 2)
    WORKLOADS["train-gemma3"] = training_step(8, LENGTH, 0.5, make_model=GEMMA)
    WORKLOADS["train-16x853"] = training_step(16, 853, padding=0.5)
    for percent in (0, 25, 50, 75):
        WORKLOADS[f"sweep-padding-{percent}"] = training_step(
            8, LENGTH // 4, percent / 100, sweep=("padding, %", percent)
        )
    for length in (16, 128, 1024):
        WORKLOADS[f"sweep-length-{length}"] = training_step(2, length, 0.25, sweep=("sequence length", length))
