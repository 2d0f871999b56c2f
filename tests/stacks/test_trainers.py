"""Real training libraries: a patched run ends with the weights of a stock run."""

import copy
import inspect

import pytest
import torch
import transformers

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, RIGHT, VOCABULARY, Batch, alone, assert_as_alone, build, gradients
from tests.support import DEVICE, assert_near, host_syncs

pytest.importorskip("accelerate")

ROWS = [[1 + (7 * row + 3 * n) % (VOCABULARY - 2) for n in range(3 + row * 5 % 11)] for row in range(16)]


def arguments(folder, **changes):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_steps": 2,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **changes,
    }


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token=str(VOCABULARY - 1)
    )


def assert_same_training(train, patched_options=None, **patch):
    start, stock, patched = build(), build(), patch_flash_attn(build(), **patch)
    expected, actual = train(stock), train(patched, **(patched_options or {}))
    assert actual == pytest.approx(expected, rel=1e-4)
    for (name, before), theirs, ours in zip(
        start.named_parameters(), stock.parameters(), patched.parameters(), strict=True
    ):
        assert (theirs != before).any()
        assert_near(ours - before, theirs - before, 1e-3, name)


@pytest.mark.parametrize("extra", [{}, {"gradient_checkpointing": True}, {"neftune_noise_alpha": 5.0}], ids=str)
@pytest.mark.parametrize("fused_loss", [False, True])
def test_trainer(tmp_path, extra, fused_loss):
    def train(model):
        rows = [{"input_ids": row, "labels": row} for row in ROWS]
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments(tmp_path, **extra)),
            transformers.DataCollatorForSeq2Seq(tokenizer()),
            train_dataset=rows,
        )
        loss = trainer.train().training_loss
        assert patch_info(model).path in (None, "whole_stack")
        return loss, trainer.evaluate(rows)["eval_loss"]

    assert_same_training(train, fused_loss=fused_loss)


@pytest.mark.parametrize("packed", [False, True])
def test_sft_trainer(tmp_path, packed):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def train(model, **options):
        config = trl.SFTConfig(**arguments(tmp_path, max_length=None, **options))
        rows = datasets.Dataset.from_dict({"input_ids": ROWS})
        loss = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer()).train().training_loss
        assert patch_info(model).path in (None, "whole_stack")
        return loss

    assert_same_training(train, {"padding_free": packed})


def skip_if_peft_bypasses_hooks():
    if ".forward(" in inspect.getsource(pytest.importorskip("peft.tuners.tuners_utils").BaseTuner.forward):
        pytest.skip("this PEFT calls the head's forward directly, so the labels are seen only by the loss")


def with_lora(model, targets=("q_proj", "v_proj", "down_proj")):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False)
    )


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [("q_proj", "down_proj"), ("v_proj", "lm_head", "embed_tokens")])
def test_lora(patch_first, targets):
    stock, batch = with_lora(build(), targets), Batch(PACKED)
    patched = (
        with_lora(patch_flash_attn(build()), targets) if patch_first else patch_flash_attn(with_lora(build(), targets))
    )
    patched.load_state_dict(stock.state_dict())
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))
    assert patch_info(patched).path == "whole_stack"


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_takes_one_host_sync(patch_first):
    if patch_first:
        skip_if_peft_bypasses_hooks()
    patched = with_lora(patch_flash_attn(build())) if patch_first else patch_flash_attn(with_lora(build()))
    inputs = Batch(LEFT).inputs()
    with host_syncs() as syncs:
        patched(**inputs)
    assert len(syncs) == 1


@pytest.mark.parametrize(("targets", "fused"), [(("q_proj",), True), (("q_proj", "lm_head"), False)])
def test_lora_with_the_fused_loss(targets, fused):
    skip_if_peft_bypasses_hooks()
    stock, batch = with_lora(build(), targets), Batch(PACKED)
    patched = with_lora(patch_flash_attn(build(), fused_loss=True), targets)
    loss, expected = patched(batch.ids, batch.segments, labels=batch.labels).loss, alone(stock, batch)[1]
    torch.testing.assert_close(gradients(patched, loss), gradients(stock, expected))
    assert patch_info(patched).fused_loss == fused


def test_an_adapter_for_each_row():
    stock, batch = with_lora(build()).eval(), Batch(RIGHT)
    patched = patch_flash_attn(copy.deepcopy(stock))
    actual, expected = (
        model(batch.ids, batch.mask, use_cache=False, adapter_names=["__base__", "default"]).logits
        for model in (patched, stock)
    )
    assert_near(actual[batch.real], expected[batch.real])
    assert "PEFT" in patch_info(patched).reason


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens(method):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(build(), getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)).to(DEVICE)
    patched, inputs = patch_flash_attn(copy.deepcopy(stock)), Batch(RIGHT).inputs()
    assert_near(patched(**inputs).loss, stock(**inputs).loss)
