"""Whole programs on SmolLM2 and NTREX news, from loading the model to the result. Our side adds one line to each.

Settings are the libraries' defaults, but for the amount of work and float32, in which the results can be compared.
"""

import functools
import tempfile

import torch
import transformers

from benchmarks.workloads.evaluation import sentences
from benchmarks.workloads.setting import CUDA, DEVICE, SMOKE, NotRun, Workload, by_size, peer
from safeops.llama import patch_flash_attn, patch_info

NAME = "HuggingFaceTB/SmolLM2-135M"
PASSAGE = by_size(8, 3, 2)
"""The sentences in a long prompt."""


@functools.cache
def load_tokenizer():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        raise NotRun(f"{NAME} cannot be downloaded") from error
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@functools.cache
def tiny_checkpoint():
    """In a folder, since TRL loads its reference model from there."""
    folder = tempfile.TemporaryDirectory()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(load_tokenizer()), **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder.name)
    return folder


def news(count):
    lines = sentences(count)[0]
    return [lines[number % len(lines)] for number in range(count)]


def passages(count, length):
    """Runs of consecutive sentences."""
    lines = news(count * length)
    return [lines[start : start + length] for start in range(0, len(lines), length)]


def program(run, is_patched):
    tokenizer, tiny = load_tokenizer(), tiny_checkpoint().name

    def step(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        if is_patched:
            patch_flash_attn(model)
        result = run(model, tokenizer)
        if is_patched:
            print(patch_info(model).totals)
        return result

    if is_patched and not SMOKE:  # The first side would pay for the libraries' lazy imports, which serve all.
        step(tiny)
    return functools.partial(step, tiny if SMOKE else NAME)


def training(kind, rows, is_patched=False, trainer_options=None, **options):
    """The result is Adam's running mean of the gradients. Its first updates would show little but their signs."""
    trl, datasets = peer("trl"), peer("datasets")
    trainer_class, config_class, data = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config"), rows()
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}

    def run(model, tokenizer):
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_class(
                model,
                args=config_class(folder, bf16=False, use_cpu=not CUDA, num_train_epochs=1, **quiet, **options),
                train_dataset=datasets.Dataset.from_list(data),
                processing_class=tokenizer,
                **(trainer_options or {}),
            )
            trainer.train()
        layer = model.model.layers[0]
        watched = (model.lm_head.weight, layer.self_attn.k_proj.weight, layer.mlp.down_proj.weight)
        return [trainer.optimizer.state[weight]["exp_avg"] for weight in watched]

    return program(run, is_patched)


def sft_rows():
    """Texts of one to four sentences."""
    return [{"text": " ".join(lines[: 1 + row % 4])} for row, lines in enumerate(passages(by_size(16, 8, 2), 4))]


def dpo_rows():
    """After a passage, its next sentence is preferred to that of another."""
    texts = passages(by_size(8, 4, 2), PASSAGE * 3 // 4 + 1)
    return [
        {"prompt": " ".join(lines[:-1]), "chosen": f" {lines[-1]}", "rejected": f" {texts[row - 1][0]}"}
        for row, lines in enumerate(texts)
    ]


def grpo_rows():
    return [{"prompt": " ".join(lines) + "\nIn short:"} for lines in passages(2, PASSAGE)]


def letters_in_common(prompts, completions, **unused):
    """A reward: how much of a completion is taken from its prompt, in runs of three letters."""
    return [
        sum(text[start : start + 3] in prompt for start in range(len(text))) / max(len(text), 1)
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def lm_eval(is_patched=False):
    """Which of four endings is the sentence's own, after five examples. The result is each ending's score."""
    harness, datasets, models = peer("lm_eval"), peer("datasets"), peer("lm_eval.models.huggingface")
    count, words = by_size(16, 2, 2), [line.split() for line in news(64)]
    starts, ends = [" ".join(line[:-4]) for line in words], [" ".join(line[-4:]) for line in words]
    rows = [
        {"start": start, "endings": [ends[row - other] for other in range(4)], "answer": 0}
        for row, start in enumerate(starts)
    ]
    splits = {"test": rows[:count], "train": rows[count:]}
    task = {
        "task": "news_endings",
        "custom_dataset": lambda **unused: {name: datasets.Dataset.from_list(part) for name, part in splits.items()},
        "training_split": "train",
        "test_split": "test",
        "num_fewshot": by_size(5, 5, 1),
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def run(model, tokenizer):
        # At its default of one row a call, there is nothing to share.
        scorer = models.HFLM(model, tokenizer=tokenizer, batch_size=8)
        only_local = peer("lm_eval.tasks").TaskManager(include_defaults=False)  # Listing the others takes seconds.
        found = harness.simple_evaluate(scorer, tasks=[dict(task)], task_manager=only_local)
        samples = found["samples"][task["task"]]
        return [torch.tensor([score for sample in samples for score, _ in sample["filtered_resps"]])]

    return program(run, is_patched)


def beside_stock(build, **others):
    return Workload({"safeops": functools.partial(build, is_patched=True), "stock": build, **others}, is_long=True)


sft = functools.partial(training, "SFT", sft_rows)
grpo = functools.partial(
    training,
    "GRPO",
    grpo_rows,
    trainer_options={"reward_funcs": letters_in_common},
    gradient_accumulation_steps=2,
    max_completion_length=by_size(24, 8, 4),
)
WORKLOADS = {
    "program-sft": beside_stock(sft, padding_free=functools.partial(sft, padding_free=True, max_length=None)),
    "program-dpo": beside_stock(functools.partial(training, "DPO", dpo_rows)),
    "program-grpo": beside_stock(grpo),
    "program-lm-eval": beside_stock(lm_eval),
}
