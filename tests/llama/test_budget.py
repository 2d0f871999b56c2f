"""The activation budget: the same update, within the budget, from as little recomputation as that allows."""

import copy
import dataclasses
import gc

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from safeops import InputError, InsufficientMemoryError, UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from safeops.llama.budget.choose import Needs, choose
from tests.llama.models import CACHE, Batch, assert_as_alone, build, gradients
from tests.llama.test_shared_prefixes import grouped
from tests.llama.tiny import served_types, tiny_model
from tests.support import DEVICE, assert_near, host_syncs
from tests.versions import VERSION, since
from tools import simcuda

pytestmark = pytest.mark.filterwarnings("ignore:With an activation_budget")
newer = since(4, 53)

NEEDS = Needs(layers=[(100, 0)] * 4, hidden=1, logits=0, positions=40, tokens=40, lengths=[10, 20, 5, 5])


@pytest.mark.parametrize(
    ("budget", "recomputed", "parts", "is_over"),
    [
        (10**6, 0, (), False),
        (14_000, 1, (), False),
        (6_000, 3, (), False),
        (5_000, 4, [2, 2], False),
        (3_100, 4, [1, 1, 2], False),
        (2_000, 4, [1, 1, 2], True),
    ],
)
def test_the_choice(budget, recomputed, parts, is_over):
    fit = choose(NEEDS, budget)
    assert (fit.recomputed, fit.parts, fit.is_over, fit.peak > budget) == (recomputed, parts, is_over, is_over)


def test_what_cannot_run_in_parts_says_why():
    assert "since it has a hook" in choose(NEEDS, 5_000, "it has a hook").reason
    assert "one sequence" in choose(dataclasses.replace(NEEDS, lengths=[40]), 5_000).reason


def chosen(model):
    return patch_info(model).recomputed_layers, patch_info(model).parts


def least_budgets(model, inputs):
    """Shrinks the budget until the call is refused, and yields the output of each new choice."""
    budget, seen = 2**22, set()
    while True:
        try:
            output = patch_flash_attn(model, activation_budget=(budget := int(budget * 0.8)))(**inputs)
        except InsufficientMemoryError:
            return
        if chosen(model) not in seen:
            seen.add(chosen(model))
            yield output


GRIDS = {
    "left": [[1] * 9, [0] * 4 + [1] * 5, [0] * 9, [0] * 2 + [1] * 7] * 2,
    "packed": [[1] * 5 + [2] * 6 + [3] * 4 + [4] * 7 + [5] * 6 + [0]],
    "holes": [[1, 1, 0, 0, 1, 1, 1, 1, 1]] * 5,
}


@newer
@pytest.mark.parametrize("grid", ["left", "packed", "shared"])
@pytest.mark.parametrize("checkpointing", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_every_choice_gives_the_rows_alone(grid, checkpointing):
    stock, model, batch = build(), build(), grouped() if grid == "shared" else Batch(GRIDS[grid])
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    seen = []
    for output in least_budgets(model, batch.inputs() | {"attention_mask": batch.segments}):
        seen.append(chosen(model))
        assert_as_alone(stock, model, batch, output)
    assert seen[0] == (0, 1)
    assert seen[-1][1] > 1
    assert model.model.layers[0].gradient_checkpointing == (checkpointing is not None)
    assert chosen(patch_flash_attn(model)) == (None, 1)


@newer
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("gemma3_text", {}), ("qwen3_moe", {"output_router_logits": True}), ("qwen3_next", {}), ("phi3", {})],
)
def test_other_families_and_a_balancing_loss_give_the_undivided_call(name, options):
    if name not in served_types():
        pytest.skip("docs/reference/models.md gives its first release")
    model, inputs = tiny_model(name), Batch(GRIDS["holes" if name == "gemma3_text" else "left"]).inputs() | options
    whole = patch_flash_attn(copy.deepcopy(model))
    loss = whole(**inputs, use_cache=False).loss
    expected, seen = gradients(whole, loss), []
    if options:  # It would lose the gradient of the balancing loss.
        model.gradient_checkpointing_enable({"use_reentrant": True})
    for output in least_budgets(model, inputs):
        seen.append(chosen(model))
        assert_near(output.loss, loss)
        for key, grad in gradients(model, output.loss).items():
            assert_near(grad, expected[key], 1e-4, key, scale=1e-2)
    assert seen[-1][0] > 0
    assert (seen[-1][1] > 1) == (name != "qwen3_next")


@newer
def test_a_part_draws_the_same_dropout_in_its_backward():
    model, inputs = build(attention_dropout=0.3).double(), Batch(GRIDS["left"]).inputs()
    for _ in least_budgets(model, inputs):
        budget = model._safeops.patch.settings.activation_budget
    patch_flash_attn(model, activation_budget=budget)
    weight = model.model.layers[0].self_attn.v_proj.weight

    def loss(step):
        torch.manual_seed(1)
        weight.data[0, 0] += step
        return model(**inputs).loss

    slope = gradients(model, loss(0))["model.layers.0.self_attn.v_proj.weight"][0, 0]
    assert chosen(model)[1] > 1
    assert_near((loss(1e-2).detach() - loss(-2e-2).detach()) / 2e-2, slope, 1e-2)


def with_a_passing_hook(model, inputs):
    with model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").register_forward_hook(lambda *a: a[2] * 2):
        return model(**inputs).loss


def without_the_adapter(model, inputs):
    with model.disable_adapter():
        loss = model(**inputs).loss
    return loss * model(**inputs).loss


def with_a_weaker_adapter(model, inputs):
    with pytest.importorskip("peft.helpers").rescale_adapter_scale(model, 0.5):
        return model(**inputs).loss


def before_evaluation(model, inputs):
    loss = model.train()(**inputs).loss
    model.eval()
    return loss


@newer
@pytest.mark.parametrize(
    ("forward", "budget", "parts"),
    [
        (with_a_passing_hook, "300KiB", False),
        (without_the_adapter, "120KiB", True),
        (with_a_weaker_adapter, "120KiB", True),
        (before_evaluation, "120KiB", True),
    ],
)
def test_a_layer_is_recomputed_as_it_was_in_the_forward(forward, budget, parts):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.enable_input_require_grads()
    inputs = Batch(GRIDS["left"]).inputs() | {"use_cache": False}
    expected = gradients(model, forward(patch_flash_attn(model), inputs))
    for key, grad in gradients(model, forward(patch_flash_attn(model, activation_budget=budget), inputs)).items():
        assert_near(grad, expected[key], 1e-4, key)
    assert chosen(model)[0] > 0
    assert (chosen(model)[1] > 1) == parts


@newer
def test_one_layer_may_appear_twice():
    stock, model, batch = build(), build(), Batch(GRIDS["left"])
    for each in (stock, model):
        each.model.layers[1], each.config.use_cache = each.model.layers[0], False
    for output in least_budgets(model, batch.inputs()):
        assert_as_alone(stock, model, batch, output)


@newer
def test_layers_are_measured_again_when_later_ones_are_unfrozen():
    model, inputs = build(num_hidden_layers=4).requires_grad_(False), Batch(GRIDS["left"]).inputs()
    patch_flash_attn(model, activation_budget="250KiB")(**inputs)
    assert chosen(model) == (0, 1)
    model.model.layers[1:].requires_grad_(True)
    model(**inputs)
    assert chosen(model)[0] > 0


@newer
@pytest.mark.simulated
def test_a_hook_that_needs_the_batchs_shape_does_not_end_an_auto_run():
    model, batch = build(), Batch(GRIDS["left"])
    model.model.embed_tokens.register_forward_hook(lambda *a: a[2] * batch.mask[..., None])
    with pytest.warns(UserWarning, match="cannot be measured"):
        patch_flash_attn(model, activation_budget="auto")(**batch.inputs()).loss.backward()
    with pytest.raises(UnsupportedError, match=r"cannot be measured.*RuntimeError: .*must match"):
        patch_flash_attn(model, activation_budget="1GiB")(**batch.inputs())


@newer
def test_running_out_of_memory_while_measuring_is_not_blamed_on_the_model():
    def fail(*unused):
        raise torch.cuda.OutOfMemoryError("no room")

    model, inputs = patch_flash_attn(build(), activation_budget="1GiB"), Batch(GRIDS["left"]).inputs()
    with model.model.norm.register_forward_hook(fail), pytest.raises(torch.cuda.OutOfMemoryError):
        model(**inputs)
    model(**inputs)
    assert chosen(model) == (0, 1)


@newer
@pytest.mark.simulated
def test_auto_leaves_a_replica_of_data_parallel_alone():
    model = patch_flash_attn(build(), activation_budget="auto")
    (replica,) = torch.nn.parallel.replicate(model, [0])
    with pytest.warns(UserWarning, match="DataParallel"):
        replica(**Batch(GRIDS["left"]).inputs()).loss.backward()


def larger(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 6, "head_dim": 16}
    return build(**sizes | changes), Batch([[1] * n + [0] * (96 - n) for n in range(52, 97, 4)]).inputs()


def peak_and_operations(model, inputs):
    model(**inputs).loss.backward()
    with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
        model(**inputs).loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    summed_apart = sum(weight.grad.nbytes for weight in model.parameters() if weight.requires_grad)
    return int(sizes.cumsum(0).max()) - summed_apart * (chosen(model)[1] > 1), sum(
        event.flops() for event in events if event.name().endswith("mm")
    )


@newer
@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["full", "lora", "large vocabulary"])
def test_activations_stay_within_the_budget_and_ample_room_recomputes_nothing(kind):
    model, inputs = larger(vocab_size=1024 if kind == "large vocabulary" else 61)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
        model.enable_input_require_grads()  # As checkpointing does.
    whole, least = peak_and_operations(patch_flash_attn(model), inputs | {"use_cache": False})
    model.gradient_checkpointing_enable()
    assert peak_and_operations(patch_flash_attn(model, activation_budget=2 * whole), inputs)[1] == least
    for share in (0.7, 0.5) if kind == "large vocabulary" else (0.6, 0.3, 0.15):
        peak, _ = peak_and_operations(patch_flash_attn(model, activation_budget=int(share * whole)), inputs)
        assert 0.5 * share * whole < peak <= 1.25 * share * whole


@newer
def test_it_adds_no_host_sync_and_leaves_the_random_numbers():
    model, inputs = patch_flash_attn(build(attention_dropout=0.3), activation_budget="1GiB"), grouped().inputs()
    losses = []
    for _ in range(2):  # Only the first call measures the layers.
        torch.manual_seed(1)
        with host_syncs() as syncs:
            losses.append(model(**inputs).loss)
        assert len(syncs) == 1
    assert torch.equal(*losses)
    assert patch_info(model).totals.tokens_given == 2 * 48


@newer
def test_one_sequence_that_cannot_fit_is_refused_before_any_layer_runs():
    model, batch = patch_flash_attn(build(), activation_budget="20KiB"), Batch(GRIDS["left"])
    with pytest.raises(
        InsufficientMemoryError, match=r"KiB with its sequence of 9 tokens, over the budget of 20.0 KiB"
    ):
        model(**batch.inputs())
    with torch.no_grad():
        assert model(**batch.inputs()).loss.isfinite()


@newer
def test_a_training_call_makes_no_cache_and_says_so():
    model, batch = patch_flash_attn(build(), activation_budget="1GiB"), Batch(GRIDS["left"])
    with pytest.warns(UserWarning, match="makes no cache"):
        assert model(batch.ids, batch.mask).get(CACHE) is None
    with pytest.raises(UnsupportedError, match="fills no cache"):
        model(batch.ids, batch.mask, use_cache=True)
    assert model.eval()(batch.ids, batch.mask)[CACHE] is not None


@pytest.mark.parametrize("budget", [0, -1, 0.5, "6", "all", True])
def test_a_bad_budget(budget):
    with pytest.raises(InputError, match="activation_budget"):
        patch_flash_attn(build(), activation_budget=budget)


@pytest.mark.skipif(VERSION >= (4, 53), reason="docs/reference/memory.md: only older releases are refused")
def test_an_older_transformers_is_refused():
    with pytest.raises(UnsupportedError, match=r"4\.53"):
        patch_flash_attn(build(), activation_budget="1GiB")(**Batch(GRIDS["left"]).inputs())


@newer
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's free memory is known")
def test_where_free_memory_is_unknown_auto_keeps_the_users_checkpointing():
    model, batch = build(), Batch(GRIDS["left"])
    model.gradient_checkpointing_enable()
    operations = []
    for budget in (None, "auto"):
        with FlopCounterMode(display=False) as counter:
            patch_flash_attn(model, activation_budget=budget)(**batch.inputs()).loss.backward()
        operations.append(counter.get_total_flops())
    assert operations[0] == operations[1]
    assert "not known" in patch_info(model).why_recomputed


@newer
@pytest.mark.simulated
@pytest.mark.real_sizes
@pytest.mark.parametrize("checkpointing", [False, True])
def test_auto_fits_wherever_the_call_fitted_and_further_and_spends_only_spare_memory(checkpointing):
    def fits(limit, budget):
        gc.collect()
        model, inputs = larger(num_hidden_layers=4)
        if checkpointing:
            model.gradient_checkpointing_enable()
        patch_flash_attn(model, activation_budget=budget)
        with simcuda.memory_limit(torch.cuda.memory_allocated() + limit), simcuda.skip_kernels():
            try:  # Two forwards before one backward, as in contrastive training.
                (model(**inputs).loss + model(**inputs).loss).backward()
            except torch.OutOfMemoryError:
                return None
        return chosen(model)

    assert fits(2**30, "auto") == (0, 1)
    assert fits(6 * 2**20, None) is None
    assert all(fits(size * 2**20, "auto") for size in (6, 12, 24, 48))


@newer
@pytest.mark.simulated
@pytest.mark.real_sizes
def test_auto_runs_no_parts_whose_gradients_cost_more_than_they_save():
    model, batch = larger(hidden_size=256, intermediate_size=256, num_hidden_layers=8)[0], Batch([[1] * 16] * 4)
    model.gradient_checkpointing_enable()
    patch_flash_attn(model, activation_budget="auto")(**batch.inputs()).loss.backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("safeops.llama.budget.fit.free_on_gpu", lambda device: 2**20)
        with pytest.warns(UserWarning, match="their gradients"):
            model(**batch.inputs())
    assert chosen(model) == (8, 1)


class OneGpu(transformers.TrainingArguments):
    n_gpu = 1


@newer
@pytest.mark.simulated
@pytest.mark.real_sizes
def test_a_trainer_survives_one_long_batch_with_the_same_weights(tmp_path):
    rows = [torch.randint(61, (length,)) for length in [8] * 12 + [96] * 12 + [8] * 12]
    options = {"per_device_train_batch_size": 12, "num_train_epochs": 1, "learning_rate": 0.1, "optim": "sgd"}

    def train(limit, budget):
        gc.collect()
        model = patch_flash_attn(larger(num_hidden_layers=4)[0], activation_budget=budget)
        arguments = OneGpu(tmp_path, **options, save_strategy="no", report_to=[], train_sampling_strategy="sequential")
        with simcuda.memory_limit(torch.cuda.memory_allocated() + limit):
            transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in rows]).train()
        return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])

    with pytest.raises(torch.OutOfMemoryError):
        train(6 * 2**20, None)
    assert_near(train(6 * 2**20, "auto"), train(2**30, None))
