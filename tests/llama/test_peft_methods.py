"""Every method of the installed PEFT, against the allow-list of families/parts.py."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from safeops.llama import patch_flash_attn, patch_info
from safeops.llama.families import parts
from tests.llama.models import LEFT, Batch, build, gradients
from tests.support import assert_near
from tests.versions import VERSION

if VERSION < (5, 0):
    pytest.skip("needs transformers 5.0 or later", allow_module_level=True)
peft = pytest.importorskip("peft", minversion="0.22")
pytestmark = pytest.mark.cpu_only  # The allow-list knows no device, and the simulator has no sparse tensors.

TARGETS = ["q_proj", "v_proj", "down_proj"]
SETTINGS = {
    "adalora": {"total_step": 10},
    "adamss": {"r": 8, "num_subspaces": 2},
    "adaption_prompt": {"adapter_layers": 2, "adapter_len": 4, "target_modules": "self_attn"},
    "c3a": {"block_size": 8},
    "fourierft": {"n_frequency": 20, "scaling": 10.0},
    "ia3": {"feedforward_modules": ["down_proj"]},
    "ln_tuning": {"target_modules": ["input_layernorm"]},
    "oft": {"r": 0, "oft_block_size": 8},
    "road": {"group_size": 8},
    "trainable_tokens": {"target_modules": ["embed_tokens"], "token_indices": [3, 4]},
    "vblora": {"vector_length": 8, "num_vectors": 8},
    "waveft": {"n_frequency": 20, "scaling": 1.0},
}
VARIANTS = {
    "dora": {"use_dora": True, "target_modules": [*TARGETS, "embed_tokens"]},
    "bdlora": {"use_bdlora": peft.BdLoraConfig(["q_proj"], ["v_proj", "down_proj"], nblocks=2)},
    "alora": {"alora_invocation_tokens": [3, 4]},
    "kasa": {"kasa_config": peft.KasaConfig()},
    "monteclora": {"monteclora_config": peft.MontecloraConfig()},
    "velora": {"velora_config": peft.VeloraConfig(num_groups=2)},
}
CONFIGS = {kind.value.lower(): cls for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
PROMPTS = {name for name, cls in CONFIGS.items() if issubclass(cls, peft.PromptLearningConfig)}
STEADY = {*parts._PEFT_METHODS, "dora", "bdlora"} - {"_buffer_dict"}
UNLISTED = {*CONFIGS, *VARIANTS} - STEADY - PROMPTS
SAMPLES = {"lora", "loha", "lily", "pvera", "prefix_tuning"}
GRID = [[1] * 27, [1] * 25 + [0] * 2, [0] + [1] * 26]


def each_of(names):
    marks = {name: () if name in SAMPLES else pytest.mark.slow for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in sorted(names)])


def shared_batch(grid=GRID):
    batch = Batch(grid)
    for row, columns in batch.documents:
        batch.ids[row, columns[:20]] = torch.arange(1, 21).to(batch.ids)
    batch.labels = batch.ids.masked_fill(~batch.real, -100)
    return batch


def adapted(model, name, rate=0.0, folder=None):
    """With weights as after some training, and every kind of dropout at this rate."""
    cls = CONFIGS["lora" if name in VARIANTS else name]
    fields = {field.name for field in dataclasses.fields(cls)}
    wanted = {"target_modules": TARGETS, "r": 4, "num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}
    wanted |= {field: rate for field in fields if field.endswith(("dropout", "dropout_p"))}
    settings = {key: value for key, value in wanted.items() if key in fields} | (SETTINGS | VARIANTS).get(name, {})
    if name == "xlora":
        adapted(build(), "lora").save_pretrained(folder)
        settings |= {"hidden_size": 32, "adapters": {"0": str(folder), "1": str(folder)}}
        model.config.use_cache = False
    if name == "shadow":
        del settings["target_modules"]
    torch.manual_seed(1)
    model = peft.get_peft_model(model, cls(**copy.deepcopy(settings)))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model.train()


def seeded(model, **inputs):
    torch.manual_seed(2)
    return model(**inputs, use_cache=False)


def assert_as_alone(stock, patched, batch, **per_row):
    rows = [
        seeded(
            stock,
            input_ids=batch.ids[row, columns][None],
            attention_mask=batch.mask[row, columns][None],
            **{key: x[row][None] for key, x in per_row.items()},
        ).logits[0]
        for row, columns in batch.documents
    ]
    logits = seeded(patched, input_ids=batch.ids, attention_mask=batch.mask, **per_row).logits
    actual = logits[:, -batch.ids.shape[1] :][batch.real]
    expected = torch.cat([each[-len(columns) :] for each, (_, columns) in zip(rows, batch.documents, strict=True)])
    assert_same(stock, expected, patched, actual, batch)


def assert_same(stock, expected, patched, actual, batch):
    assert_near(actual, expected)
    expected = gradients(stock, F.cross_entropy(expected, batch.ids[batch.real]))
    actual = gradients(patched, F.cross_entropy(actual, batch.ids[batch.real]))
    expected = {key: grad for key, grad in expected.items() if grad is not None}
    scale = max(grad.abs().max().item() for grad in expected.values()) / 100
    for key, grad in expected.items():
        assert_near(actual[key], grad, name=key, scale=scale)


def is_shared(model):
    return patch_info(model).tokens_computed < patch_info(model).tokens_given


def test_the_allow_list_names_only_methods_that_exist():
    assert {*CONFIGS, *VARIANTS} >= STEADY


@each_of(STEADY)
@pytest.mark.parametrize("first", ["patch", "adapter"])
def test_a_listed_method_shares_prefixes_and_gives_the_rows_alone(name, first):
    patched = adapted(patch_flash_attn(build()), name) if first == "patch" else patch_flash_attn(adapted(build(), name))
    assert_as_alone(adapted(build(), name), patched, shared_batch())
    assert is_shared(patched), patch_info(patched)


@each_of(STEADY)
def test_with_dropout_a_listed_method_shares_only_what_stock_computes_alike(name):
    stock, patched = adapted(build(), name, 0.3), patch_flash_attn(adapted(build(), name, 0.3))
    inputs = {"input_ids": shared_batch().ids[:2, :25]}
    expected, actual = seeded(stock, **inputs).logits, seeded(patched, **inputs).logits
    assert is_shared(patched) == torch.allclose(expected[0, :20], expected[1, :20], atol=1e-4), patch_info(patched)
    assert_near(actual, expected)


@each_of(UNLISTED)
def test_any_other_method_shares_nothing_and_gives_what_stock_gives(name, tmp_path):
    if name == "adamss":
        pytest.importorskip("sklearn")
    stock, patched = adapted(build(), name, 0.0, tmp_path), patch_flash_attn(adapted(build(), name, 0.0, tmp_path))
    # These two average over the batch, and so over its padding, whose values mean nothing.
    batch = shared_batch([[1] * 27] * 3 if name in ("lily", "velora") else GRID)
    inputs = {"input_ids": batch.ids, "attention_mask": batch.mask}
    inputs |= {"task_ids": torch.zeros_like(batch.ids[:, 0])} if name == "poly" else {}
    expected, actual = (seeded(model, **inputs).logits[batch.real] for model in (stock, patched))
    assert_same(stock, expected, patched, actual, batch)
    assert not is_shared(patched)


@each_of(PROMPTS)
def test_virtual_tokens_before_right_padded_rows(name):
    batch = shared_batch(GRID[:2])
    per_row = {"task_ids": torch.zeros_like(batch.ids[:, 0])} if name == "multitask_prompt_tuning" else {}
    assert_as_alone(adapted(build(), name), patch_flash_attn(adapted(build(), name)), batch, **per_row)


@each_of(["adaption_prompt", "lora", "prefix_tuning", "prompt_tuning"])
@pytest.mark.parametrize("first", ["patch", "adapter"])
def test_generate_gives_what_stock_gives(name, first):
    patched = adapted(patch_flash_attn(build()), name) if first == "patch" else patch_flash_attn(adapted(build(), name))
    batch, options = Batch(LEFT), {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"input_ids": batch.ids, "attention_mask": batch.mask}
    assert_near(*(torch.stack(model.eval().generate(**options).logits) for model in (patched, adapted(build(), name))))


def test_an_embedding_whose_adapter_is_picked_by_row_shares_nothing():
    config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False, task_type="CAUSAL_LM")
    stock, batch = peft.get_peft_model(build(), config).eval(), shared_batch()
    patched = patch_flash_attn(copy.deepcopy(stock))
    inputs = {"input_ids": batch.ids, "attention_mask": batch.mask, "adapter_names": ["default", "__base__", "default"]}
    assert_near(*(seeded(model, **inputs).logits[batch.real] for model in (patched, stock)))
    assert not is_shared(patched)
