"""transformers' Trainer: a patched run ends with the weights of a stock run."""

import pytest
import transformers

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import build
from tests.stacks.training import ROWS, arguments, assert_same_steps, assert_same_training, tokenizer

pytest.importorskip("accelerate")


def trainer(model, folder, **changes):
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments(folder, **changes)),
        transformers.DataCollatorForSeq2Seq(tokenizer()),
        # Stock counts a row's first label on transformers 4, though it is never a target.
        train_dataset=[{"input_ids": row, "labels": [-100, *row[1:]]} for row in ROWS],
    )


@pytest.mark.parametrize("extra", [{}, {"gradient_checkpointing": True}, {"neftune_noise_alpha": 5.0}], ids=str)
@pytest.mark.parametrize("fused_loss", [False, True])
def test_trainer(tmp_path, extra, fused_loss):
    seen = []

    def train(model):
        model.config.use_cache = False  # As the Trainer itself does from transformers 5.
        own = trainer(model, tmp_path, **extra)
        loss = own.train().training_loss
        seen.append((patch_info(model).path, patch_info(model).fused_loss))
        return loss, own.evaluate(own.train_dataset)["eval_loss"]

    assert_same_training(train, fused_loss=fused_loss)
    assert seen == [(None, False), ("whole_stack", fused_loss)]  # Stock, then patched.


@pytest.mark.slow
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_resumed_run_ends_as_an_unbroken_stock_run(tmp_path, fused_loss):
    stock, first, second = build(), *(patch_flash_attn(build(), fused_loss=fused_loss) for _ in range(2))
    trainer(stock, tmp_path / "stock", max_steps=3).train()
    trainer(first, tmp_path, max_steps=3, save_strategy="steps", save_steps=1).train()
    trainer(second, tmp_path / "resumed", max_steps=3).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_steps(build(), stock, second)
    assert patch_info(second).path == "whole_stack"
