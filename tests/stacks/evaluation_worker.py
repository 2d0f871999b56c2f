"""One of two gloo ranks: evaluating a sharded model must give what one process gives."""

import sys
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

from safeops import InputError, SafeOpsError, UnsupportedError
from safeops.evaluation import GenerationTrainer, evaluate
from safeops.llama import patch_flash_attn
from tests.llama.models import VOCABULARY, build
from tests.stacks import engines
from tests.stacks.training import ROWS, arguments, tokenizer

# Many end tokens make rows stop at different steps, and an odd count leaves one rank a batch short.
ENDS = {"eos_token_id": list(range(40, 50)), "max_new_tokens": 7}


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 5.0}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, dropout_rate=0.0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def rows_for(model, count):
    if model.config.is_encoder_decoder:
        return [{"input_ids": row, "labels": row[:3]} for row in ROWS[:count]]
    return [{"input_ids": row, "labels": [-100] * (len(row) - 2) + row[-2:]} for row in ROWS[:count]]


def trainer_for(library, model, folder, **changes):
    config = engines.zero_config(3) | {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    if library == "deepspeed":
        changes |= {"deepspeed": config, "max_grad_norm": 0.0}
    else:  # The Trainer sets FSDP up only on an accelerator.
        blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
        engines.fully_shard(model, *blocks)
    args = transformers.TrainingArguments(**arguments(folder, use_cpu=True, ddp_backend="gloo", **changes))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    rows = {"train_dataset": rows_for(model, 16), "eval_dataset": rows_for(model, 5)}
    return GenerationTrainer(model, args, collator, **rows, generate_kwargs=ENDS, token_budget=40)


def assert_as_one_process(trainer, stock, count, **options):
    rows = rows_for(stock, count)
    result, total, targets, lengths = trainer.predict(rows, **options), 0, 0, set()
    for row, actual in zip(rows, result.predictions, strict=True):
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        prompt = ids if stock.config.is_encoder_decoder else ids[:, :-2]
        expected = stock.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **ENDS, **options)[0]
        expected = expected[1 if stock.config.is_encoder_decoder else prompt.shape[1] :].numpy()
        np.testing.assert_array_equal(actual, np.pad(expected, (0, len(actual) - len(expected))))
        own = (labels != -100).sum()
        total, targets = total + stock(input_ids=ids, labels=labels).loss * own, targets + own
        lengths.add(len(expected))
    assert result.metrics["test_loss"] == pytest.approx((total / targets).item(), rel=1e-4)
    return lengths


def check(library, make, patch, folder):
    stock, model = make(), patch(make())
    trainer = trainer_for(library, model, folder, eval_strategy="steps", eval_steps=1, learning_rate=0.01)
    if library == "deepspeed":
        trainer.train()
        assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 2
        stock.load_state_dict({name: engines.whole(p) for name, p in model.named_parameters()}, strict=False)
        assert all(p.numel() == 0 for p in model.parameters())
    lengths = assert_as_one_process(trainer, stock, 7)
    assert len(lengths) > 1 or make is t5
    assert_as_one_process(trainer, stock, 1)
    assert_as_one_process(trainer, stock, 3, num_beams=2)

    texts = ["3 4 5", "6", "7 8"]
    expected = evaluate(stock, tokenizer(), texts, progress=False, distributed=False, **ENDS).predictions
    assert evaluate(model, tokenizer(), texts, progress=False, **ENDS).predictions == expected
    with pytest.raises(UnsupportedError, match="output_dir"):
        evaluate(model, tokenizer(), texts, output_dir=folder)
    with pytest.raises(InputError, match="distributed=False"):
        evaluate(model, tokenizer(), texts, distributed=False)
    return model


def check_that_a_failure_inside_the_model_is_not_retried(model):
    def fail(*unused):
        raise MemoryError

    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: fail() if args[0].shape[1] > 1 else None)
    with pytest.raises(SafeOpsError, match="token_budget"):
        evaluate(model, tokenizer(), ["3 4 5"] * 4, progress=False, **ENDS)


if __name__ == "__main__":
    library = sys.argv[4]
    engines.join(library)
    with tempfile.TemporaryDirectory() as folder:
        check(library, t5, lambda model: model, folder)
        model = check(library, build, patch_flash_attn, folder)
        check_that_a_failure_inside_the_model_is_not_retried(model)
    dist.destroy_process_group()
    print("matched")
