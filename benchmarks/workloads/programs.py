"""Whole programs on NTREX news, from loading the model to the result. Our side adds one line to each.

Settings are the libraries' defaults, but for the amount of work. A CPU runs SmolLM2 in float32, and a GPU a random 1B
model in bfloat16.
"""

import functools
import tempfile

import torch
import transformers

from benchmarks.workloads.evaluation import sentences
from benchmarks.workloads.llama import HEADS, ONE_BILLION, with_attention
from benchmarks.workloads.setting import CUDA, DEVICE, SIMULATED, SMOKE, NotRun, Workload, by_size, peer
from safeops.llama import patch_flash_attn, patch_info

NAME = "HuggingFaceTB/SmolLM2-135M"
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PASSAGE = by_size(24 if CUDA else 8, 3, 2)
"""The sentences in a long prompt."""
GRPO_PROMPTS = by_size(8 if CUDA else 2, 2, 2)
QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": not CUDA, "num_train_epochs": 1}


@functools.cache
def load_tokenizer():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        raise NotRun(f"{NAME} cannot be downloaded") from error
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@functools.cache
def random_checkpoint(**sizes):
    """In a folder, since TRL loads its reference model from there."""
    folder = tempfile.TemporaryDirectory()
    sizes |= {"vocab_size": len(load_tokenizer()), "max_position_embeddings": 8192}
    torch.manual_seed(0)
    with DEVICE:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(folder.name)
    return folder


def checkpoint():
    return random_checkpoint(**TINY).name if SMOKE else random_checkpoint(**ONE_BILLION, **HEADS).name if CUDA else NAME


def news(count):
    lines = sentences(min(count, 1997))[0]
    return [lines[number % len(lines)] for number in range(count)]


def passages(count, length):
    """Runs of consecutive sentences."""
    lines = news(count * length)
    return [lines[start : start + length] for start in range(0, len(lines), length)]


def program(run, patch=None, attention="sdpa", compare_in_float32=False):
    """The step that loads a model and calls `run(model, tokenizer, is_brief)`. `patch` holds our options."""
    tokenizer = load_tokenizer()

    def step(name, dtype=torch.bfloat16 if CUDA else torch.float32, attention=attention, is_brief=False):
        load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name, dtype=dtype)
        model = with_attention(load, attention).to(DEVICE)
        if patch is not None:
            patch_flash_attn(model, **patch)
        result = run(model, tokenizer, is_brief)
        if patch is not None:
            print(patch_info(model).totals)
        return result

    if attention == "flash" and (SIMULATED or not CUDA):
        raise NotRun("needs a real GPU")
    if not (CUDA and compare_in_float32):
        return functools.partial(step, checkpoint())
    # In bfloat16, rounding changes sampled text, and swamps the difference of two log-probabilities.
    compared = step(checkpoint(), torch.float32, "sdpa", is_brief=True)

    def timed_step():
        step(checkpoint())
        return compared

    return timed_step


def arguments(config_class, folder, **options):
    args = config_class(folder, **QUIET, **options)
    args._n_gpu = min(args.n_gpu, 1)  # With more, the Trainer would use DataParallel, which TRL refuses.
    return args


def gradient_means(trainer):
    """Trains, and gives Adam's running mean of some gradients. Its first updates would show little but their signs."""
    trainer.train()
    layer = trainer.model.model.layers[0]
    watched = (trainer.model.lm_head.weight, layer.self_attn.k_proj.weight, layer.mlp.down_proj.weight)
    return [trainer.optimizer.state[weight]["exp_avg"].cpu() for weight in watched]


def training(kind, rows, patch=None, attention="sdpa", trainer_options=None, brief=None, **options):
    """With `brief`, a GPU's sides are compared in float32, on a run that these options shorten."""
    trl, datasets = peer("trl"), peer("datasets")
    trainer_class, config_class, data = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config"), rows()

    def run(model, tokenizer, is_brief):
        settings = options | {"bf16": model.dtype == torch.bfloat16} | (brief if is_brief else {})
        with tempfile.TemporaryDirectory() as folder:
            given = {"train_dataset": datasets.Dataset.from_list(data), "processing_class": tokenizer}
            return gradient_means(
                trainer_class(model, args=arguments(config_class, folder, **settings), **given, **trainer_options or {})
            )

    return program(run, patch, attention, compare_in_float32=brief is not None)


def sft_rows():
    """Texts of one to four sentences, or on a GPU to 32."""
    longest, count = (32, 256) if CUDA and not SMOKE else (4, by_size(16, 8, 2))
    return [{"text": " ".join(lines[: 1 + row % longest])} for row, lines in enumerate(passages(count, longest))]


def dpo_rows():
    """After a passage, what follows it is preferred to the start of another."""
    answer = max(PASSAGE // 6, 1)
    texts = passages(by_size(64 if CUDA else 8, 4, 2), PASSAGE * 3 // 4 + answer)
    return [
        {
            "prompt": " ".join(lines[:-answer]),
            "chosen": " " + " ".join(lines[-answer:]),
            "rejected": " " + " ".join(texts[row - 1][:answer]),
        }
        for row, lines in enumerate(texts)
    ]


def grpo_rows():
    return [{"prompt": " ".join(lines) + "\nIn short:"} for lines in passages(GRPO_PROMPTS, PASSAGE)]


def letters_in_common(prompts, completions, **unused):
    """A reward: how much of a completion is taken from its prompt, in runs of three letters."""
    return [
        sum(text[start : start + 3] in prompt for start in range(len(text))) / max(len(text), 1)
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def lm_eval(patch=None, attention="sdpa"):
    """Which of four endings is the sentence's own, after five examples. The result is each ending's score."""
    harness, datasets, models = peer("lm_eval"), peer("datasets"), peer("lm_eval.models.huggingface")
    count = by_size(512 if CUDA else 16, 2, 2)
    words = [line.split() for line in news(count + 48)]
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

    def run(model, tokenizer, is_brief):
        # At its default of one row a call, there is nothing to share.
        scorer = models.HFLM(model, tokenizer=tokenizer, batch_size=32 if CUDA else 8)
        only_local = peer("lm_eval.tasks").TaskManager(include_defaults=False)  # Listing the others takes seconds.
        found = harness.simple_evaluate(scorer, tasks=[dict(task)], task_manager=only_local)
        samples = found["samples"][task["task"]]
        return [torch.tensor([score for sample in samples for score, _ in sample["filtered_resps"]])]

    return program(run, patch, attention)


def long_batch(patch=None, **options):
    """The Trainer on 24 batches of short texts, and one of rows that fill the model's context."""
    if not CUDA:
        raise NotRun("needs CUDA")
    ids = load_tokenizer()(" ".join(news(1997)))["input_ids"] * (99 if SMOKE else 4)
    lengths = [by_size(384, 32, 4) - row % 3 for row in range(8 * by_size(24, 2, 1))]
    lengths[8:8] = [by_size(8192, 256, 16) - row for row in range(8)]
    data = [{"input_ids": ids[100 * row : 100 * row + length]} for row, length in enumerate(lengths)]

    def run(model, tokenizer, is_brief):
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        with tempfile.TemporaryDirectory() as folder:
            args = arguments(transformers.TrainingArguments, folder, train_sampling_strategy="sequential", **options)
            return gradient_means(transformers.Trainer(model, args, train_dataset=data, data_collator=collator))

    return program(run, patch)


def if_it_fits(build):
    step = build()
    try:
        step()
    except torch.OutOfMemoryError:
        pass  # Raising in here would keep the failed step's tensors alive.
    else:
        return step
    raise NotRun("runs out of memory")


def beside_stock(build, **others):
    sides = {"safeops": functools.partial(build, patch={}), "stock": build}
    return Workload(sides | others | {"stock flash": functools.partial(build, attention="flash")}, is_long=True)


sft = functools.partial(training, "SFT", sft_rows)
grpo = functools.partial(
    training,
    "GRPO",
    grpo_rows,
    trainer_options={"reward_funcs": letters_in_common},
    gradient_accumulation_steps=GRPO_PROMPTS,
    max_completion_length=by_size(64 if CUDA else 24, 8, 4),
    brief={"max_steps": 1, "gradient_accumulation_steps": 1, "max_completion_length": 4},
)
padding_free = functools.partial(sft, attention="flash" if CUDA else "sdpa", padding_free=True, max_length=None)
long_batch_sides = {
    "safeops": functools.partial(long_batch, {"activation_budget": "auto"}),
    "stock": functools.partial(if_it_fits, long_batch),
    "checkpointing": functools.partial(if_it_fits, functools.partial(long_batch, gradient_checkpointing=True)),
    "batch 2, accumulation 4": functools.partial(
        long_batch, per_device_train_batch_size=2, gradient_accumulation_steps=4
    ),
}
WORKLOADS = {
    "program-sft": beside_stock(sft, padding_free=padding_free),
    "program-dpo": beside_stock(functools.partial(training, "DPO", dpo_rows, brief={"max_steps": 1})),
    "program-grpo": beside_stock(grpo),
    "program-lm-eval": beside_stock(lm_eval),
    "program-long-batch": Workload(long_batch_sides, is_long=True),
}
