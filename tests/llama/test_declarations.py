"""What some families declare, where the sweep does not reach it."""

import copy

import pytest
import torch

from safeops import InputError, UnsupportedError
from safeops._hf import ERA
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PATHS, RIGHT, VOCABULARY, Batch, alone, assert_as_alone
from tests.llama.tiny import served_types, tiny_model
from tests.support import assert_near, host_syncs
from tests.versions import VERSION, since

LONG = [[1] * 20, [0] * 8 + [1] * 12, [1] * 5 + [2] * 15]

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0}
LONGROPE |= {"short_mscale": 1.1, "long_mscale": 1.5, "original_max_position_embeddings": 12}


def models(name, **changes):
    if name not in served_types():
        pytest.skip("not served on this transformers")
    stock = tiny_model(name, **changes).eval()
    return stock, patch_flash_attn(copy.deepcopy(stock))


@since(5, 0)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["cohere", "deepseek_v2", pytest.param("phimoe", marks=since(5, 17))])
def test_a_models_own_scaling_follows_each_documents_length(name, path):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    if name == "phimoe":
        scaling = LONGROPE
    stock, patched = models(name, max_position_embeddings=12, rope_parameters={"rope_theta": 100.0, **scaling})
    batch = Batch(LONG)
    for _ in range(2):  # A stock dynamic module remembers its longest call.
        assert_near(patched(batch.ids, batch.segments, **PATHS[path]).logits, alone(stock, batch, fresh=True)[0])


@since(4, 57)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "value"), [("gemma3_text", True), ("gemma4_text", "all"), ("gemma4_unified_text", "all")]
)
def test_a_gemma_that_attends_both_ways_keeps_its_window(name, value, path):
    if value == "all" and VERSION < (5, 10):
        pytest.skip("stock eager attention stays causal")
    (stock, patched), batch = models(name, use_bidirectional_attention=value), Batch(LONG)
    assert_near(patched(batch.ids, batch.segments, **PATHS[path]).logits, alone(stock, batch)[0])


def test_ids_are_checked_against_the_second_table_too():
    patched, batch = models("gemma4_text", vocab_size_per_layer_input=VOCABULARY - 10)[1], Batch(LEFT)
    with pytest.raises(InputError, match=str(VOCABULARY - 10)):
        patched(torch.full_like(batch.ids, VOCABULARY - 8), batch.mask)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_moe"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_checkpointing(name, reentrant):
    (stock, patched), batch = models(name), Batch(LONG[:2])
    patched.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    if name == "gemma4_text" and reentrant:  # Stock loses the gradient of its shared keys.
        with pytest.raises(UnsupportedError, match='"use_reentrant": False'):
            patched(**batch.inputs())
        with torch.no_grad():
            assert_near(patched(**batch.inputs()).loss, alone(stock, batch)[1], 1e-4)
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))


def test_a_gemma_that_shares_no_keys_takes_reentrant_checkpointing():
    (stock, patched), batch = models("gemma4_unified_text"), Batch(LEFT)
    patched.train().gradient_checkpointing_enable({"use_reentrant": True})
    assert_as_alone(stock, patched, batch, patched(**batch.inputs()))


def test_a_budget_recomputes_shared_keys_with_their_gradient():
    (stock, patched), batch = models("gemma4_text"), Batch(LONG[:2])
    patched.train().gradient_checkpointing_enable({"use_reentrant": True})
    output = patch_flash_attn(patched, activation_budget="500KiB")(**batch.inputs(), use_cache=False)
    assert patch_info(patched).recomputed_layers > 1
    assert_as_alone(stock, patched, batch, output)


@since(5, 27)
def test_recurrent_layers_cost_no_second_sync():
    patched, batch = models("qwen3_5_text")[1], Batch(LEFT)
    with host_syncs() as syncs:
        patched(**batch.inputs(), use_cache=False)
    assert len(syncs) == 1
    assert "recurrent" in patch_info(patched).reason


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "gemma3_text"])
def test_an_unknown_hook_gets_a_stock_mask(name):
    (stock, patched), batch, masks = models(name), Batch(LONG[:2]), []
    patched.model.layers[1].register_forward_pre_hook(
        lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True
    )
    assert_as_alone(stock, patched, batch, patched(**batch.inputs(), use_cache=False))
    assert masks[0].shape == (2, 1, 20, 20)


@since(5, 17)
def test_phimoe_switches_its_scaling_for_each_row_as_it_generates():
    rope = {"rope_theta": 100.0, **LONGROPE}
    stock, patched = models("phimoe", original_max_position_embeddings=12, rope_parameters=rope)
    batch = Batch([[1] * 14, [0] * 4 + [1] * 10])
    options = {"max_new_tokens": 6, "do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    actual = patched.generate(batch.ids, attention_mask=batch.mask, **options)
    expected = stock.generate(batch.ids[1:, 4:], use_cache=False, **options)
    assert_near(torch.stack(actual.scores)[:, 1:], torch.stack(expected.scores))


def test_one_left_padded_row_behind_a_bias_is_right_or_refused():
    (stock, patched), batch = models("qwen3_next", attention_bias=True), Batch([[0] * 3 + [1] * 9])
    if ERA.masks_a_single_row:
        assert_as_alone(stock, patched, batch, patched(**batch.inputs(), use_cache=False))
    else:
        with pytest.raises(UnsupportedError, match=r"bias of .*self_attn"):
            patched(**batch.inputs())


@pytest.mark.parametrize(("name", "bias"), [("jamba", "mamba_proj_bias"), ("lfm2", "conv_bias")])
def test_left_padding_is_refused_where_a_recurrent_layer_would_project_it(name, bias):
    (stock, patched), batch = models(name, **{bias: True}), Batch(RIGHT)
    assert_as_alone(stock, patched, batch, patched(**batch.inputs(), use_cache=False))
    with pytest.raises(UnsupportedError, match="Pad on the right"):
        patched(**Batch(LEFT).inputs())
