"""The patched model's rotary embedding and position check."""

import copy

import pytest
import torch
from transformers import LlamaForCausalLM

from safeops import SafeOpsError
from safeops._core import checks
from safeops.llama import patch_flash_attn
from safeops.llama.call import rotary
from safeops.llama.families.declared import BY_TYPE
from tests.llama.models import LEFT, PACKED, PATHS, Batch, OwnLoopForCausalLM, alone, build, freely, modern, pair
from tests.support import assert_near, tensor
from tests.versions import VERSION

ORIGINAL = {"original_max_position_embeddings": 4}
SCALINGS = {
    "dynamic": {"max_position_embeddings": 4, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {
        **ORIGINAL,
        "rope_scaling": {
            "rope_type": "longrope",
            "factor": 16.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            **ORIGINAL,
        },
    },
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}},
}
if VERSION < (4, 51):  # Stock never switches there, so the patch keeps its module.
    del SCALINGS["longrope"]
if VERSION < (4, 43):
    SCALINGS = {
        kind: {"max_position_embeddings": 6, "rope_scaling": {"type": kind, "factor": 4.0}}
        for kind in ("dynamic", "linear")
    }


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("path", [*PATHS, "own_loop"])
@pytest.mark.parametrize("ids", ["none", "restart", "count on"])
@pytest.mark.parametrize("grid", [[[1] * 9 + [2] * 3, [0] * 2 + [1] * 4 + [2] * 6], [[1] * 12, [0] * 9 + [1] * 3]])
def test_scaling_applies_to_each_document_alone(kind, path, ids, grid):
    stock, patched = pair(
        OwnLoopForCausalLM if path == "own_loop" else LlamaForCausalLM, **copy.deepcopy(SCALINGS[kind])
    )
    assert rotary.depends_on_length(BY_TYPE["llama"], patched.model) == (kind in ("dynamic", "longrope"))
    batch = Batch(grid)
    position_ids = {"none": None, "restart": batch.positions, "count on": batch.mask.cumsum(1) - 1}[ids]
    patched(batch.ids[:1, :2], position_ids=tensor([[0, 10**6]]))  # Leaves no trace.
    logits = patched(batch.ids, batch.segments, position_ids, **PATHS.get(path, {})).logits
    assert_near(logits, alone(stock, batch, fresh=True)[0])


def test_ids_past_the_trained_length_are_computed():
    (stock, patched), batch = pair(), Batch([[1] * 4])
    ids = tensor([[60, 63, 64, 5000]])
    assert_near(patched(batch.ids, batch.mask, ids).logits, freely(stock, batch.ids, batch.mask, ids).logits)


def test_a_clamped_id_starts_no_document():
    stock, batch = build(), Batch([[1] * 5])
    patched = patch_flash_attn(build(), on_invalid_position="clamp")
    with pytest.warns(RuntimeWarning, match="Clamped 1 of 5") as caught:
        results = [patched(batch.ids, batch.mask, tensor([[0, 1, -9, 3, 4]])).logits for _ in range(2)]
    assert len(caught) == 1
    assert_near(results[1], stock(batch.ids, batch.mask, tensor([[0, 1, 0, 3, 4]])).logits)


@modern
def test_a_cast_does_not_round_the_frequencies():
    (stock, patched), ids = pair(), tensor([[100_000]])
    x = torch.zeros(1, 1, 32, device=ids.device)
    assert_near(patched.bfloat16().model.rotary_emb(x, ids)[0], stock.model.rotary_emb(x, ids)[0], 1e-2)


@modern
def test_frequencies_that_the_user_edited_are_kept():
    stock, batch = build(), Batch(LEFT)
    stock.model.rotary_emb.inv_freq /= 3
    assert_near(patch_flash_attn(copy.deepcopy(stock))(batch.ids, batch.mask).logits, alone(stock, batch)[0])


@modern
def test_frequencies_edited_after_patching_take_effect():
    (stock, patched), batch = pair(), Batch(LEFT)
    patched(batch.ids, batch.mask)
    for model in (stock, patched):
        model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / 2
        model.model.rotary_emb.inv_freq.div_(3)
        model.model.rotary_emb.attention_scaling = 1.5
    assert_near(patched(batch.ids, batch.mask).logits, alone(stock, batch)[0])


def test_a_faulty_copy_between_devices_stops_the_first_forward(two_devices):
    patched, inputs = pair()[1], Batch(LEFT).inputs()
    two_devices.faulty = True
    for _ in range(2):
        with pytest.raises(SafeOpsError, match=r"from cpu:0 to cpu:1[\s\S]*PCIe ACS and the IOMMU"):
            patched(**inputs)
    two_devices.faulty, two_devices.copies = False, 0
    for _ in range(2):
        patched(**inputs)
    assert two_devices.copies == 2  # Each way, once.


def test_devices_include_those_that_run_offloaded_layers():
    hooks = pytest.importorskip("accelerate.hooks")
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1, device="meta"))
    model[1]._hf_hook = hooks.AlignDevicesHook(execution_device="cuda:3")
    assert list(map(str, checks.devices_of(model))) == ["cpu", "cuda:3"]


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
@pytest.mark.parametrize("grid", [LEFT, PACKED])
def test_someone_elses_rotation_is_kept(kernels, name, grid, monkeypatch, request):
    if kernels:
        request.getfixturevalue("kernels_by_default")
    (stock, patched), batch = pair(), Batch(grid)
    before = patched(batch.ids, batch.segments, use_cache=False).logits
    module = BY_TYPE["llama"].module
    function = getattr(module, name)
    changed = (lambda x: function(x) / 2) if name == "rotate_half" else lambda q, *rest: function(2 * q, *rest)
    monkeypatch.setattr(module, name, changed)
    after = patched(batch.ids, batch.segments, batch.positions, use_cache=False).logits
    assert_near(after, alone(stock, batch)[0])
    assert not torch.allclose(after, before, atol=1e-2)
