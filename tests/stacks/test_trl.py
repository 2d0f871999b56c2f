"""TRL's trainers: a patched run ends with the weights of a stock run."""

import importlib
import warnings

import pytest
import torch

from safeops import UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from safeops.llama.trainers import trl_groups
from tests.llama.models import build
from tests.stacks.training import ROWS, arguments, assert_same_steps, assert_same_training, tokenizer
from tests.support import assert_near, host_syncs, run_python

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


PROMPTS = [text(row[:3] * 8)[: -3 * number or None].strip() for number, row in enumerate(ROWS[:8])]
PAIRS = [
    {"prompt": text(row[:2] * 6), "chosen": " " + text(row[2:]), "rejected": " " + text(other)}
    for row, other in zip(ROWS, reversed(ROWS), strict=True)
]
SINGLES = [
    {"prompt": pair["prompt"], "completion": pair[kind], "label": kind == "chosen"}
    for pair in PAIRS
    for kind in ("chosen", "rejected")
]


def reward(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture
def make(tmp_path):
    """A trainer of this kind. GRPO and RLOO get four prompts, four rows of each, in four micro-batches."""
    build().save_pretrained(tmp_path / "start")

    def make(kind, model, cls=None, ref_model=None, **options):
        model.config._name_or_path = str(tmp_path / "start")  # From which TRL loads its reference model.
        if kind in ("GRPO", "RLOO"):
            options = {"num_generations": 4, "max_completion_length": 5, "gradient_accumulation_steps": 4, **options}
            rows, parts = [{"prompt": prompt} for prompt in PROMPTS], {"reward_funcs": reward}
        else:
            rows, parts = PAIRS if kind == "DPO" else SINGLES, {"ref_model": ref_model}
        config = getattr(trl, f"{kind}Config")(**arguments(tmp_path, **options))
        cls, data = cls or getattr(trl, f"{kind}Trainer"), datasets.Dataset.from_list(rows)
        return cls(model, args=config, train_dataset=data, processing_class=tokenizer(), **parts)

    return make


def prompts_in_each_micro_batch(trainer):
    return [len(batch["prompt_ids"].unique(dim=0)) for batch in trainer._buffered_inputs]


def assert_trains_as_stock(make, kind, edit=lambda model: model, patch=None, **options):
    """Returns the patched run's trainer. The logged loss is left out: in GRPO it is a sum that cancels."""
    stock, patched = edit(build()), edit(patch_flash_attn(build(), **patch or {}))
    for model in (stock, patched):
        trainer = make(kind, model, **options)
        trainer.train()
    assert_same_steps(build(), stock, patched)
    return trainer


def share_computed(model):
    totals = patch_info(model).totals
    return totals.tokens_computed / totals.tokens_padded


@pytest.mark.parametrize(("kind", "options"), [("DPO", {}), ("GRPO", {"beta": 0.1}), ("RLOO", {})])
def test_the_reference_that_trl_loads_is_patched_like_the_policy(make, kind, options):
    trainer = assert_trains_as_stock(make, kind, patch={"backend": "sdpa", "fused_loss": True}, **options)
    assert share_computed(trainer.ref_model) < 0.7
    assert "fused_loss" not in patch_info(trainer.ref_model).passed_over
    assert trainer.ref_model.model._safeops.patch.settings.backend == "sdpa"


def test_kto(make):
    assert patch_info(assert_trains_as_stock(make, "KTO").ref_model).totals.tokens_given > 0


def test_dpo_with_reference_log_probabilities_made_beforehand(make):
    assert_shared_prompts(assert_trains_as_stock(make, "DPO", precompute_ref_log_probs=True).model)


def test_a_users_reference_stays_as_given(make):
    with pytest.warns(UserWarning, match=r"patch_flash_attn\(ref_model\)"):
        trainer = make("DPO", patch_flash_attn(build()), ref_model=build())
    assert not patch_info(trainer.ref_model).patched
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ref_model")
        make("DPO", patch_flash_attn(build()), ref_model=patch_flash_attn(build()))


def test_the_trainer_of_a_stock_model_is_left_alone(make):
    other = patch_flash_attn(build())
    trainer = make("GRPO", build(), beta=0.1)
    trainer.train()
    assert patch_info(other).patched
    assert not patch_info(trainer.ref_model).patched
    assert max(prompts_in_each_micro_batch(trainer)) > 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("GRPO", {"loss_type": name}) for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "vespo")),
        ("GRPO", {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
        ("GRPO", {"beta": 0.1, "num_iterations": 2, "max_steps": 3}),
        ("GRPO", {"gradient_accumulation_steps": 8, "steps_per_generation": 4}),
        ("RLOO", {"num_iterations": 2, "max_steps": 3}),
    ],
    ids=str,
)
def test_a_prompts_rows_are_gathered_and_the_update_is_stocks(make, kind, options):
    if options.get("loss_type") == "vespo" and not hasattr(trl.GRPOTrainer, "get_gamma_weights"):
        pytest.skip("this TRL has no vespo")
    trainer = assert_trains_as_stock(make, kind, **options)
    assert prompts_in_each_micro_batch(trainer) == [1] * 4
    assert_shared_prompts(trainer.model)


@pytest.mark.parametrize(("accumulation", "generation"), [(2, 4), (4, 6), (3, 4), (1, 4)])
def test_no_row_crosses_to_another_optimizer_step(make, accumulation, generation):
    sizes = {"gradient_accumulation_steps": accumulation, "steps_per_generation": generation}
    assert_trains_as_stock(make, "GRPO", **sizes, num_iterations=2, max_steps=5, learning_rate=0.1)


@pytest.mark.parametrize(
    "options", [{"loss_type": "bnpo"}, {"top_entropy_quantile": 0.5}, {"entropy_coef": 0.1}], ids=str
)
def test_rows_stay_where_the_update_depends_on_the_grouping(make, options):
    (name,) = options
    if name not in trl.GRPOConfig.__dataclass_fields__:
        pytest.skip(f"this TRL has no {name}")
    with pytest.warns(UserWarning, match=f"stay scattered.*{name}"):
        assert max(prompts_in_each_micro_batch(assert_trains_as_stock(make, "GRPO", **options))) > 1


def test_rows_stay_for_a_loss_of_the_users(make):
    class Squared(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return (super()._compute_loss(model, inputs) + 1) ** 2

    with pytest.warns(UserWarning, match="Squared overrides _compute_loss"):
        assert_trains_as_stock(make, "GRPO", cls=Squared)


def test_rows_stay_for_a_hook_that_may_couple_them(make):
    def couple(model):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + 0.1 * out.mean(0))
        return model

    trainer = make("GRPO", couple(patch_flash_attn(build())))
    trainer.train()
    assert max(prompts_in_each_micro_batch(trainer)) > 1


@pytest.mark.parametrize("is_for_each_row", [True, False])
def test_a_subclasss_fields_move_with_their_rows_or_nothing_moves(make, monkeypatch, is_for_each_row):
    class Noting(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            rows = super()._generate_and_score_completions(inputs)
            return {**rows, "notes": rows["prompt_ids"].tolist() * (1 if is_for_each_row else 2)}

    if not is_for_each_row:  # TRL's own reordering would cut the field to size.
        module = importlib.import_module(trl.GRPOTrainer.__module__)
        monkeypatch.setattr(module, "shuffle_sequence_dict", lambda rows: rows)
        monkeypatch.setattr(module, "permute_sequence_dict", lambda rows, order: rows, raising=False)
    trainer = make("GRPO", patch_flash_attn(build()), Noting)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert any("notes does not have one entry" in str(notice.message) for notice in caught) != is_for_each_row
    assert prompts_in_each_micro_batch(trainer) == [1] * 4
    assert all(batch["notes"] == batch["prompt_ids"].tolist() for batch in trainer._buffered_inputs)


def test_gathering_adds_no_host_sync():
    prompts = torch.tensor([[0, 4, 5], [0, 5, 4]] * 4)
    with host_syncs() as seen:
        rows = trl_groups._by_prompt({"prompt_ids": prompts, "row": torch.arange(8), "count": torch.tensor(3)}, parts=2)
    assert seen == []
    assert torch.equal(rows["prompt_ids"], prompts[rows["row"]])
    assert [sorted(part) for part in rows["row"].view(2, 2, 2).tolist()] == [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]


def with_lora(model, dropout):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def test_grpo_with_lora_dropout(make):
    def train(model, dropout, **options):
        trainer = make("GRPO", with_lora(model, dropout), **options)
        trainer.train()
        return trainer

    with pytest.warns(UserWarning, match='share_prefixes="always"'):
        apart = train(patch_flash_attn(build()), 0.05, beta=0.1)
    always = train(patch_flash_attn(build(), share_prefixes="always"), 0.05, beta=0.1)
    assert prompts_in_each_micro_batch(always) == [1] * 4
    assert share_computed(always.model) < 0.8 * share_computed(apart.model)

    class SamplesWithoutDropout(trl.GRPOTrainer):
        """Fewer tokens take fewer random numbers, which would give the two runs other completions."""

        def _generate(self, *args, **kwargs):
            self.model.get_decoder().eval()
            try:
                return super()._generate(*args, **kwargs)
            finally:
                self.model.train()

    stock, patched = build(), patch_flash_attn(build(), share_prefixes="always")
    for model in (stock, patched):
        train(model, 1e-9, cls=SamplesWithoutDropout, max_steps=1)  # This rate drops nothing.
    for (name, theirs), ours in zip(stock.named_parameters(), patched.parameters(), strict=True):
        assert_near(ours, theirs, 1e-3, name)


def test_on_a_cpu_trls_head_skips_the_positions_without_a_label(make, monkeypatch):
    utils = importlib.import_module("trl.trainer.utils")
    if not trl.__version__.startswith("1.21."):
        pytest.skip("only this release's head is known")
    stock_apply, rows = utils._ChunkedLogProbFunction.apply, []
    monkeypatch.setattr(
        utils._ChunkedLogProbFunction, "apply", lambda x, *rest: rows.append(len(x)) or stock_apply(x, *rest)
    )
    trainers = [make("DPO", model, use_cpu=True) for model in (build(), patch_flash_attn(build()))]
    batch = trainers[0].data_collator(list(trainers[0].train_dataset))
    assert_near(*(trainer.compute_loss(trainer.model, batch) for trainer in trainers))
    assert rows == [batch["input_ids"][:, 1:].numel()] * 2 + [int(batch["completion_mask"].sum())] * 2


@pytest.mark.cpu_only
def test_a_release_that_looks_different_runs_unassisted_and_unpatching_restores_trl():
    run_python("-c", OTHER_RELEASE)


@pytest.mark.cpu_only
def test_trl_may_be_imported_after_the_model_is_patched():
    run_python("-c", IMPORTED_LATER)


IMPORTED_LATER = """
from safeops._hf.installer import is_ours
from safeops.llama import patch_flash_attn
from tests.llama.models import build

model = patch_flash_attn(build())
from trl.trainer import grpo_trainer
assert is_ours(grpo_trainer.split_tensor_dict) and is_ours(grpo_trainer.create_model_from_path)
"""
OTHER_RELEASE = """
import tempfile, pytest, datasets, trl
from trl.trainer import dpo_trainer, grpo_trainer, utils
from safeops.llama import patch_flash_attn, patch_info, unpatch
from tests.llama.models import build
from tests.stacks.test_trl import PAIRS
from tests.stacks.training import arguments, tokenizer

def helpers():
    return trl.GRPOTrainer.__init__, trl.GRPOTrainer._prepare_inputs, grpo_trainer.split_tensor_dict, dict(vars(utils))

del dpo_trainer.create_model_from_path
stock, model = helpers(), patch_flash_attn(build())
assert helpers() != stock
with tempfile.TemporaryDirectory() as folder, pytest.warns(UserWarning, match="no create_model_from_path"):
    config, rows = trl.DPOConfig(**arguments(folder)), datasets.Dataset.from_list(PAIRS)
    trl.DPOTrainer(model, build(), config, train_dataset=rows, processing_class=tokenizer()).train()
unpatch(model)
assert helpers() == stock
"""


def test_a_budget_counts_one_tile_of_trls_head(tmp_path):
    model = patch_flash_attn(build(vocab_size=2**17), activation_budget="64MiB")  # Whole logits would take over 100.
    config, rows = trl.SFTConfig(**arguments(tmp_path, per_device_train_batch_size=8)), {"input_ids": ROWS}
    trainer = trl.SFTTrainer(
        model, config, train_dataset=datasets.Dataset.from_dict(rows), processing_class=tokenizer()
    )
    if hasattr(trl.trainer.utils, "add_fused_lm_head"):
        finish(trainer)
        assert patch_info(model).parts == 1
