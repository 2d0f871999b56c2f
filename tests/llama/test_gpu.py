"""What only a GPU shows: which attention runs, at what cost in launches, and on two devices."""

import copy

import pytest
import torch
import transformers

from safeops import UnsupportedError
from safeops._core import backends
from safeops.attention import _plan, _shared
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PATHS, Batch, alone, assert_as_alone, build, causal_lm, gradients, modern, pair
from tests.llama.test_families import FAMILIES, LONG
from tests.llama.test_shared_prefixes import grouped
from tests.support import DEVICE, assert_near
from tools import simcuda

pytestmark = [
    pytest.mark.real_dtypes,
    pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, real or simulated"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, real or simulated")


@pytest.mark.parametrize("family", ["Llama", *FAMILIES])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_a_fused_back_end_and_is_as_accurate_as_stock(family, path, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU")
    (stock, patched), batch = pair(causal_lm(family), **FAMILIES.get(family, {})), Batch(LONG)

    def flat(model, loss):
        return torch.cat([grad.flatten() for grad in gradients(model, loss).values()])

    true_logits, true_loss = alone(stock, batch)
    with torch.autocast("cuda", dtype):
        stock_logits, stock_loss = alone(stock, batch)
        out = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path])
    info = patch_info(patched)
    assert info.backend != "sdpa" or (family == "Gemma2" and "soft cap" in info.passed_over["varlen"])
    assert (out.logits - true_logits).norm() < 1.5 * (stock_logits - true_logits).norm()
    truth = flat(stock, true_loss)
    assert (flat(patched, out.loss) - truth).norm() < 1.5 * (flat(stock, stock_loss) - truth).norm()


@pytest.mark.parametrize("family", ["Llama", *FAMILIES])
@pytest.mark.parametrize("path", PATHS)
def test_float32_goes_through_padded_buckets(family, path):
    (stock, patched), batch = pair(causal_lm(family), **FAMILIES.get(family, {})), Batch(LONG)
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path]))
    assert patch_info(patched).backend == "sdpa"


def training_step(model, batch):
    with simcuda.counting() as counts, simcuda.skip_kernels():
        model(**batch.inputs(), use_cache=False).loss.backward()
    return counts


@modern
@pytest.mark.simulated
@pytest.mark.parametrize("longest", [40, 160])
@pytest.mark.parametrize(
    ("family", "changes", "dtype", "capability"),
    [
        ("Llama", {}, torch.float16, (7, 5)),
        ("Llama", {}, torch.float32, (9, 0)),
        ("Llama", {"attention_dropout": 0.1}, torch.bfloat16, (9, 0)),
        ("Mistral", {"sliding_window": 16}, torch.float16, (7, 5)),
        ("Gemma2", {"sliding_window": 16}, torch.bfloat16, (9, 0)),
    ],
    ids=["T4", "float32", "dropout", "window", "soft cap"],
)
def test_forty_ragged_rows_take_at_most_a_quarter_more_launches_than_stock(family, changes, dtype, capability, longest):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 4}
    models = pair(causal_lm(family), attn_implementation=None, **sizes, **changes)
    batch = Batch([[1] * n + [0] * (longest - n) for n in range(longest, 0, -(longest // 40))][:40])
    with simcuda.capability(*capability):
        theirs, ours = (training_step(model.to(dtype), batch) for model in models)
    assert patch_info(models[1]).backend == "sdpa"
    assert ours.launches <= 1.25 * theirs.launches
    assert ours.syncs == 1


@modern
@pytest.mark.simulated
def test_an_unpadded_batch_gets_the_attention_kernel_that_stock_gets():
    models, batch = pair(attn_implementation=None), Batch([[1] * 8] * 3)
    theirs, ours = (training_step(model.bfloat16(), batch) for model in models)
    assert ours.events["sdpa cudnn"] == theirs.events["sdpa cudnn"] == 2
    assert len(ours.sdpa_problems["cudnn"]) == 1
    assert ours.launches < theirs.launches


@two_gpus
@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("return_dict", [True, False])
def test_data_parallel(fused_loss, return_dict):
    stock, patched, batch = build(), patch_flash_attn(build(), fused_loss=fused_loss), Batch(LEFT)
    losses, logits = torch.nn.DataParallel(patched, [0, 1])(**batch.inputs(), return_dict=return_dict)[:2]
    loss = (losses * losses.new_tensor([5, 2])).sum() / 7  # Each replica's mean, weighted by its targets.
    expected_logits, expected = alone(stock, batch)
    assert_near(loss, expected)
    actual = gradients(patched, loss)
    for name, grad in gradients(stock, expected).items():
        assert_near(actual[name], grad, name=name)
    assert patch_info(patched).fused_loss == fused_loss
    if fused_loss:
        with pytest.raises(UnsupportedError, match="fused_loss=True"):
            list(logits)
    else:
        assert_near(logits, expected_logits)


@modern
@two_gpus
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_plain_trainer_that_sees_two_gpus(tmp_path, fused_loss):
    pytest.importorskip("accelerate")
    from tests.stacks.training import ROWS, arguments, assert_same_steps, tokenizer

    start, losses = build(), []
    models = copy.deepcopy(start), patch_flash_attn(copy.deepcopy(start), fused_loss=fused_loss)
    for model in models:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments(tmp_path)),
            transformers.DataCollatorForSeq2Seq(tokenizer()),
            train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
        )
        assert trainer.args.n_gpu > 1
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_same_steps(start, *models)
    assert patch_info(models[1]).fused_loss == fused_loss


@modern
@pytest.mark.simulated
@pytest.mark.parametrize("grid", [LEFT, [[1] * 6] * 2], ids=["padded", "unpadded"])
def test_a_training_step_at_a_real_depth_asks_less_of_the_host_than_stocks(grid):
    models = [model.bfloat16() for model in pair(attn_implementation=None, num_hidden_layers=32)]
    theirs, ours = (training_step(model, Batch(grid)) for model in models)
    assert ours.launches < 0.8 * theirs.launches
    assert ours.syncs == 1
    # An operator that is written in Python costs the host more than ten launches do.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        training_step(models[1], Batch(grid))
    namespaces = {event.name.partition("::")[0] for event in profile.events()}
    assert "aten" in namespaces
    assert namespaces.isdisjoint({"safeops", "torch_attn"})


@modern
@pytest.mark.real_sizes
@pytest.mark.parametrize("make_batch", [grouped, lambda: Batch([[1] * 6] * 2)], ids=["shared prompts", "whole rows"])
def test_a_batch_that_leaves_the_gpu_idle_costs_the_host_no_triton_rotation_and_no_sharing(make_batch, launches):
    (stock, patched), batch = pair(), make_batch()
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
    assert not [name for name in launches if "rot" in name]
    assert patch_info(patched).tokens_computed == patch_info(patched).tokens_given


@pytest.mark.simulated
@pytest.mark.real_sizes
@pytest.mark.parametrize(("tokens", "width", "is_idle"), [(2816, 2048, True), (8192, 2048, False), (2048, 4096, False)])
def test_the_sizes_at_which_an_h100_waits_for_the_host(tokens, width, is_idle):
    assert backends.waits_for_host(torch.device("cuda", 0), torch.bfloat16, tokens, width) == is_idle


@modern
def test_shared_tokens_that_leave_the_gpu_idle_are_not_recomputed(monkeypatch):
    monkeypatch.setattr(_plan, "waits_for_host", lambda device, dtype, tokens, width: tokens < 30)
    monkeypatch.setattr(_shared, "checkpoint", None)
    (stock, patched), batch = pair(), grouped()
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))
    assert patch_info(patched).tokens_computed == 22
