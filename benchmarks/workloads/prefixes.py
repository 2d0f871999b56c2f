"""Batches whose rows share a prompt."""

import functools
import tempfile

import torch
import transformers

from benchmarks.workloads.llama import STOCK, llama, same_token, stepper
from benchmarks.workloads.setting import CUDA, DEVICE, Workload, by_size, peer
from safeops.llama import patch_flash_attn

SCALE = by_size(1, 4, 32)


def rows(vocabulary, groups, size, prompt):
    """Each row's prompt, and its completion of 64 to 128 tokens."""
    draw = functools.partial(torch.randint, 3, vocabulary, generator=torch.Generator().manual_seed(0))
    prompts = [draw((prompt // SCALE,)).tolist() for _ in range(groups)]
    lengths = torch.linspace(64, 128, groups * size).round().long() // SCALE
    return [(prompts[row // size], draw((length,)).tolist()) for row, length in enumerate(lengths.tolist())]


def through_the_cache(model, batch, size, prompt):
    """Stock's loss with each prompt run once: what a user could write by hand, knowing where the prompts end."""
    ids, mask, labels = (batch[name] for name in ("input_ids", "attention_mask", "labels"))
    cache = model.model(ids[::size, : prompt - 1], use_cache=True).past_key_values
    cache.batch_repeat_interleave(size)
    return model(ids[:, prompt - 1 :], mask, past_key_values=cache, labels=labels[:, prompt - 1 :]).loss


def training_step(groups, size, prompt):
    """Forward and backward, with labels on the completions."""

    def build(flatten=False, by_hand=False, **patch):
        model = llama(attn_implementation="sdpa").train()
        pairs = rows(model.config.vocab_size, groups, size, prompt)
        features = [{"input_ids": start + rest, "labels": [-100] * len(start) + rest} for start, rest in pairs]
        if flatten:
            batch = transformers.DataCollatorWithFlattening()(features)
        else:
            pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_value=-100)
            ids, labels = (pad([torch.tensor(row[name]) for row in features]) for name in ("input_ids", "labels"))
            batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": labels}
        batch = {name: x.to(DEVICE) for name, x in batch.items()}
        if by_hand:
            return stepper(model, lambda: through_the_cache(model, batch, size, prompt // SCALE))
        if patch:
            patch_flash_attn(model, fused_loss=True, **patch)
        return stepper(model, lambda: model(**batch, use_cache=False).loss)

    sides = {"safeops": functools.partial(build, share_prefixes=True)}
    sides["safeops, sharing off"] = functools.partial(build, share_prefixes=False)
    if size > 1:
        sides |= {STOCK: build, "flattening + SDPA": functools.partial(build, flatten=True)}
        sides["stock, prompts cached"] = functools.partial(build, by_hand=True)
    return Workload(sides)


def dpo_step():
    """The loss of TRL's own `DPOTrainer` and its backward, the reference model's pass included."""

    def build(is_patched):
        trl, datasets, tokenizers = (peer(name) for name in ("trl", "datasets", "tokenizers"))
        model, reference = (llama(attn_implementation="sdpa") for _ in range(2))
        words = {str(number): number for number in range(model.config.vocab_size)}
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="1"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        pad, eos = (tokenizers.AddedToken(word, single_word=True, special=True) for word in "02")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad, eos_token=eos)
        texts = [[" " + " ".join(map(str, ids)) for ids in pair] for pair in rows(len(words), 4, 2, 256)]
        pairs = [
            {"prompt": a[0], "chosen": a[1], "rejected": b[1]} for a, b in zip(texts[::2], texts[1::2], strict=True)
        ]
        if is_patched:
            patch_flash_attn(model), patch_flash_attn(reference)
        with tempfile.TemporaryDirectory() as folder:
            config = trl.DPOConfig(folder, report_to=[], bf16=False, gradient_checkpointing=False)
            data = datasets.Dataset.from_list(pairs)
            trainer = trl.DPOTrainer(model, reference, config, train_dataset=data, processing_class=tokenizer)
        batch = {name: x.to(DEVICE) for name, x in trainer.data_collator(list(trainer.train_dataset)).items()}
        return stepper(model.train(), lambda: trainer.compute_loss(model, batch))

    return Workload({"safeops": lambda: build(True), STOCK: lambda: build(False)})


def _sides(build):
    return Workload({"safeops": lambda: build(patch_flash_attn), STOCK: lambda: build(lambda model: model)})


def _padded(sequences, side):
    """Ids, with 0 at padding."""
    width = max(map(len, sequences))
    gaps = [[0] * (width - len(ids)) for ids in sequences]
    pairs = zip(gaps, sequences, strict=True) if side == "left" else zip(sequences, gaps, strict=True)
    return torch.tensor([first + second for first, second in pairs], device=DEVICE)


def answers(questions, system, tokens):
    """`generate()` with its default cache, for questions of 16 to 32 tokens behind one system prompt."""

    def build(prepare):
        model = prepare(llama(attn_implementation="sdpa").eval())
        pairs = rows(model.config.vocab_size, 1, questions, system)
        ids = _padded([start + rest[: max(len(rest) // 4, 1)] for start, rest in pairs], "left")
        options = {"max_new_tokens": max(tokens // SCALE, 2), "eos_token_id": None, "pad_token_id": 0}
        options |= {"logits_processor": [same_token], "output_scores": True, "return_dict_in_generate": True}
        return lambda: (torch.stack(model.generate(ids, attention_mask=(ids > 0).long(), **options).scores)[..., 8:],)

    return _sides(build)


def choices(count, context):
    """As a harness scores them: `model(ids)` in eval mode on right-padded rows, and each choice's log-probabilities."""

    def build(prepare):
        model = prepare(llama(attn_implementation="sdpa").eval())
        pairs = rows(model.config.vocab_size, 1, count, context)
        ids, start = (
            _padded([start + rest[: max(len(rest) // 8, 1)] for start, rest in pairs], "right"),
            context // SCALE,
        )

        @torch.no_grad()
        def step():
            scores = model(ids).logits[:, start - 1 : -1].float().log_softmax(-1)
            return (scores.gather(2, ids[:, start:, None])[..., 0] * (ids[:, start:] > 0),)

        return step

    return _sides(build)


WORKLOADS = {
    "prefix-grpo": training_step(groups=1, size=8, prompt=384),
    "prefix-dpo": training_step(groups=4, size=2, prompt=256),
    "prefix-none": training_step(groups=8, size=1, prompt=64),
    "prefix-trl-dpo": dpo_step(),
    "prefix-generate": answers(questions=8, system=768, tokens=16),
    "prefix-choices": choices(count=4, context=768),
}
if CUDA:  # The batches above hardly keep a large GPU busy.
    WORKLOADS["prefix-grpo-long"] = training_step(groups=2, size=8, prompt=1024)
    WORKLOADS["prefix-dpo-long"] = training_step(groups=8, size=2, prompt=1024)
