"""TRL's trainers: a patched run ends with the weights of a stock run."""

import pytest
import torch

from safeops import UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import build
from tests.stacks.training import ROWS, arguments, assert_same_training, tokenizer

pytestmark = pytest.mark.slow
trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def text(ids):
    return " ".join(map(str, ids))


def finish(trainer):
    return trainer.train().training_loss


@pytest.mark.parametrize("options", [{}, {"padding_free": True}, {"packing": True, "max_length": 32}], ids=str)
@pytest.mark.parametrize("fused_loss", [False, True])
def test_sft(tmp_path, options, fused_loss):
    def train(model, **options):
        # One step takes every row, so that packing changes the batches and not the sum.
        sizes = {"per_device_train_batch_size": 8, "max_length": None}
        config = trl.SFTConfig(**arguments(tmp_path, **sizes | options))
        rows = datasets.Dataset.from_dict({"input_ids": ROWS})
        return finish(trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer()))

    if fused_loss and trl.__version__.startswith("0."):  # It reads the logits for its own metrics.
        with pytest.raises(UnsupportedError, match="fused_loss=False"):
            train(patch_flash_attn(build(), fused_loss=True), **options)
    else:
        assert_same_training(train, options, fused_loss=fused_loss)


def assert_shared_prompts(model):
    info = patch_info(model)
    assert not info.patched or info.tokens_computed < 0.8 * info.tokens_given, info


def test_dpo(tmp_path):
    pairs = [
        {"prompt": text(row[:2] * 6), "chosen": " " + text(row[2:]), "rejected": " " + text(other)}
        for row, other in zip(ROWS, reversed(ROWS), strict=True)
    ]
    build().save_pretrained(tmp_path / "start")

    def train(model):
        model.config._name_or_path = str(tmp_path / "start")  # From which TRL loads its reference model.
        config, rows = trl.DPOConfig(**arguments(tmp_path)), datasets.Dataset.from_list(pairs)
        loss = finish(trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer()))
        assert_shared_prompts(model)
        return loss

    assert_same_training(train)


def test_grpo(tmp_path):
    def reward(completion_ids, **unused):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def train(model):
        config = trl.GRPOConfig(**arguments(tmp_path, num_generations=8, max_completion_length=5))
        rows = datasets.Dataset.from_dict({"prompt": list(map(text, ROWS))})
        torch.manual_seed(0)
        loss = finish(trl.GRPOTrainer(model, reward, config, train_dataset=rows, processing_class=tokenizer()))
        assert_shared_prompts(model)
        return loss

    assert_same_training(train)
