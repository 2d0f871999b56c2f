"""Trainer divides a step's loss by its count of labels, which must leave out those that the loss rule drops."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops import InputError
from safeops.llama import patch_flash_attn
from tests.llama.models import build, modern
from tests.stacks.training import ROWS, arguments, assert_same_steps
from tests.support import DEVICE, run_ranks, tensor
from tests.versions import VERSION, since

pytest.importorskip("accelerate")
pytestmark = since(4, 46)


def left_padded(rows):
    longest = max(len(row["input_ids"]) for row in rows)
    ids = torch.stack([F.pad(torch.tensor(row["input_ids"]), (longest - len(row["input_ids"]), 0)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def packed(rows):
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


def rows_alone(model, rows, **options):
    """The mean loss over all targets, each row run by itself."""
    pairs = ((model(tensor([row])).logits[0, :-1], tensor(row[1:])) for row in rows)
    return sum(F.cross_entropy(*pair, reduction="sum", **options) for pair in pairs) / sum(len(row) - 1 for row in rows)


def trainer(model, folder, collate, **changes):
    settings = transformers.TrainingArguments(**arguments(folder, max_steps=1, max_grad_norm=0.0, **changes))
    return transformers.Trainer(model, settings, collate, train_dataset=[{"input_ids": row} for row in ROWS])


def after_one_step(model, **options):
    model = copy.deepcopy(model)
    loss = rows_alone(model, ROWS, **options)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return model, loss.item()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="several GPUs would change the batches")
@pytest.mark.parametrize("collate", [left_padded, packed])
@pytest.mark.parametrize(("size", "steps"), [(16, 1), (4, 4), (1, 16)])
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_step_is_that_of_the_rows_alone_at_any_batch_size(tmp_path, collate, size, steps, fused_loss):
    (expected, loss), patched = after_one_step(build()), patch_flash_attn(build(), fused_loss=fused_loss)
    run = trainer(patched, tmp_path, collate, per_device_train_batch_size=size, gradient_accumulation_steps=steps)
    assert run.train().training_loss == pytest.approx(loss, rel=1e-4)
    assert_same_steps(build(), expected, patched)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_evaluation_loss(tmp_path, smoothing):
    if smoothing and VERSION < (5, 0):
        pytest.skip("this Trainer makes no count in evaluation, and smooths the labels as they come")
    changes = {"per_device_eval_batch_size": 16, "label_smoothing_factor": smoothing}
    run = trainer(patch_flash_attn(build()), tmp_path, left_padded, **changes)
    expected = rows_alone(build(), ROWS, label_smoothing=smoothing).item()
    assert run.evaluate(run.train_dataset)["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_an_unpatched_model_keeps_stocks_count_and_labels(tmp_path):
    patched, counts = patch_flash_attn(build()), []
    for model in (build(), patched):
        batch = left_padded([{"input_ids": row} for row in ROWS[:4]])
        run, labels = trainer(model, tmp_path, left_padded), batch["labels"]
        drawn, count = run.get_batch_samples(iter([batch]), 1, *[DEVICE] * (VERSION >= (4, 50)))
        assert torch.equal(drawn[0]["labels"], labels) == (model is not patched)
        counts.append(int(count.flatten()[0]) if isinstance(count, torch.Tensor) else count)
    assert counts[0] > counts[1]


def test_labels_on_padding_that_are_no_pad_ids_are_refused(tmp_path):
    def unmasked(rows):
        return (batch := left_padded(rows)) | {"labels": batch["input_ids"] + 1}

    with pytest.raises(InputError, match="inside the padding"):
        trainer(patch_flash_attn(build()), tmp_path, unmasked).train()


def test_a_model_that_only_holds_a_patched_one_keeps_its_labels(tmp_path):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = patch_flash_attn(build())

        def forward(self, input_ids, attention_mask, labels, **unused):
            untouched.append(torch.equal(labels != -100, attention_mask.bool()))
            return {"loss": self.backbone.model(input_ids, attention_mask)[0].sum()}

    untouched = []
    trainer(Tagger(), tmp_path, left_padded).train()
    assert set(untouched) == {True}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="several GPUs would change the batches")
def test_the_first_token_after_a_learned_prompt_is_counted(tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = patch_flash_attn(peft.get_peft_model(build(), settings))
    expected = model(**left_padded([{"input_ids": row} for row in ROWS])).loss.item()
    run = trainer(model, tmp_path, left_padded, per_device_train_batch_size=16, gradient_accumulation_steps=1)
    assert run.train().training_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_two_processes_take_the_step_of_the_rows_alone(tmp_path):
    assert all("matched" in output for output in run_ranks("tests.stacks.label_count_worker", 2, tmp_path, tmp_path))


@modern
@pytest.mark.parametrize(
    "row",
    [
        {"position_ids": [0, 1, 2, -5, 4, 5]},
        {"position_ids": [0, 1, 2, 2**30, 4, 5]},
        {"position_ids": [0, 1, 2, 0, 1, 2]},
        {"input_ids": [5, 6, 7, 0, 0, 0], "attention_mask": [1, 1, 1, 0, 0, 0]},
        {"input_ids": [0, 0, 0, 5, 6, 7], "attention_mask": [0, 0, 0, 1, 1, 1]},
    ],
    ids=str,
)
def test_the_trainer_counts_the_labels_that_the_model_uses(row, tmp_path):
    patched = patch_flash_attn(build(), on_invalid_position="clamp")
    row = {
        name: torch.tensor(x)
        for name, x in ({"input_ids": [5, 6, 7, 8, 9, 10], "attention_mask": [1] * 6} | row).items()
    }
    row["labels"] = row["input_ids"]
    expected = patched(**{name: x[None].to(DEVICE) for name, x in row.items()}).loss.item()
    options = {"max_steps": 1, "report_to": [], "save_strategy": "no", "use_cpu": torch.device(DEVICE).type == "cpu"}
    run = transformers.Trainer(patched, transformers.TrainingArguments(tmp_path, **options), train_dataset=[row])
    assert run.train().training_loss == pytest.approx(expected, rel=1e-5)
