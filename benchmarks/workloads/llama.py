"""The patched model beside the stock one."""

import functools

import torch
import transformers

from benchmarks.workloads.setting import CUDA, DEVICE, QUICK, SMOKE, NotRun, Workload, chunked_loss, peer, ragged_mask
from safeops._core.calls import transformers_version
from safeops.llama import patch_flash_attn

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 49152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
IS_OLD = transformers_version() < (4, 38)
STOCK = "stock eager" if IS_OLD else "stock SDPA"
TINY = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}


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


def stepper(model, loss):
    def step():
        value = loss()
        value.backward()
        grad = model.model.layers[0].self_attn.v_proj.weight.grad
        model.zero_grad()
        return value.detach(), grad

    return step


def training_step(rows, length, padding, fused_loss=False, sweep=None, make_model=llama):
    """Forward and backward with labels."""

    def build(flatten=False, attention="sdpa", chunk=False, **patch):
        head_loss = chunked_loss() if chunk else None
        if attention != "sdpa":
            peer("flash_attn", needs_cuda=True)
        model = make_model(attn_implementation=attention).train()
        mask = ragged_mask(rows, 32 if SMOKE else length, padding)
        assert IS_OLD or model.config._attn_implementation == attention
        ids = torch.randint(model.config.vocab_size, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        if flatten:
            features = [{"input_ids": row[real.bool()].tolist()} for row, real in zip(ids, mask, strict=True)]
            batch = {name: x.to(DEVICE) for name, x in transformers.DataCollatorWithFlattening()(features).items()}
        if patch:
            patch_flash_attn(model, **patch)

        def loss():
            if not chunk:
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
        sides["stock flash-attn"] = functools.partial(build, attention="flash_attention_2")
    if padding and not (fused_loss or sweep):
        sides["flattening + flash-attn"] = functools.partial(build, flatten=True, attention="flash_attention_2")
    return Workload(sides, sweep)


def decode():
    """32 greedy tokens after a prompt of 64, at batch 1."""

    def build(patched):
        model, ids = llama().eval(), torch.arange(10, 74, device=DEVICE)[None]
        model = patch_flash_attn(model) if patched else model
        options = {"max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0, "output_scores": True}

        def step():
            scores = model.generate(ids, attention_mask=ids > 0, return_dict_in_generate=True, **options).scores
            return (scores[0].nan_to_num(neginf=0),)

        return step

    return Workload({"safeops": lambda: build(True), STOCK: lambda: build(False)})


LENGTH = 64 if QUICK else 1024 if CUDA else 256
WORKLOADS = {
    "train-half-padded": training_step(8, LENGTH, padding=0.5),
    "train-fused-loss": training_step(8, LENGTH, padding=0.5, fused_loss=True),
    "decode": decode(),
}
if not QUICK:
    WORKLOADS["train-unpadded"] = training_step(8, LENGTH, padding=0)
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
