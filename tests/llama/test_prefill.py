"""A call that fills a new cache runs on distinct, real tokens, and the cache goes on as stock's does."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops import MaskError
from safeops._hf import ERA
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import CACHE, LEFT, UNCOMPILED, Batch, alone, causal_lm, gradients, modern, pair, projected_rows
from tests.llama.test_shared_prefixes import PROMPT, alike, batch_of, counts, grouped
from tests.llama.tiny import served_types, tiny_model
from tests.support import DEVICE, assert_near, host_syncs, randn
from tests.versions import since
from tools import simcuda

pytestmark = modern

SCORES = {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}


def questions():
    """Left-padded rows behind one system prompt: 42 tokens, of which 18 are distinct."""
    return batch_of([[[*PROMPT, 20, 21, 22]], [[*PROMPT, 30]], [[*PROMPT, 40, 41]]], [0, 2, 1])


def generate(model, batch, **options):
    torch.manual_seed(0)
    return model.eval().generate(batch.ids, attention_mask=batch.mask, **SCORES | options)


def go_on(model, cache, batch):
    """The logits of two more tokens, whose positions are left to the model."""
    return model(torch.full_like(batch.ids[:, :2], 7), F.pad(batch.mask, (0, 2), value=1), **{CACHE: cache}).logits


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 3}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize(("family", "changes"), [("Llama", {}), ("Mistral", {"sliding_window": 5})])
def test_generate_computes_each_prefix_once(family, changes, options):
    (stock, patched), batch = pair(causal_lm(family), **changes), questions()
    with projected_rows() as rows:
        actual = generate(patched, batch, **options)
    expected = generate(stock, batch, **options)
    assert max(rows) == 18
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(*(torch.stack(each.scores).softmax(-1) for each in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(n for n, family in served_types().items() if not family.recurrent))
def test_every_family_goes_on_from_a_shared_prompt(name):
    stock, batch = tiny_model(name).eval(), questions()
    patched = patch_flash_attn(copy.deepcopy(stock))
    actual = generate(patched, batch, do_sample=False)
    for row, columns in batch.documents:
        tokens = actual.sequences[row, columns[0] : -1][None]
        expected = stock(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[0, -4:]
        assert_near(torch.stack(actual.scores)[:, row], expected)


@pytest.mark.parametrize("how", ["by default", "asked", "passed"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_scoring_choices_shares_their_context_at_one_sync(how, mode):
    (stock, patched), batch = (model.eval() for model in pair()), alike()
    options = {"by default": {}, "asked": {"use_cache": True}, "passed": {CACHE: transformers.DynamicCache()}}[how]
    with mode(), host_syncs() as syncs:
        output = patched(batch.ids, **options)
    assert (len(syncs), counts(patched)) == (1, (52, 16))
    assert output[CACHE] is options.get(CACHE, output[CACHE])
    assert how == "by default" or type(output[CACHE]) is transformers.DynamicCache
    with torch.no_grad():
        expected = stock(batch.ids)
        assert_near(output.logits, expected.logits)
        assert_near(go_on(patched, output[CACHE], batch), go_on(stock, expected[CACHE], batch))


@torch.no_grad()
@pytest.mark.parametrize("has_positions", [False, True])
def test_rows_with_different_left_padding_keep_the_positions_that_a_later_call_assumes(has_positions):
    (stock, patched), batch = (model.eval() for model in pair()), questions()
    positions = batch.positions if has_positions else None
    cache = patched(batch.ids, batch.mask, positions)[CACHE]
    assert counts(patched) == (42, 18 if has_positions else 42)
    assert has_positions or "position_ids" in patch_info(patched).why_not_shared
    expected = go_on(stock, stock(batch.ids, batch.mask, positions)[CACHE], batch)
    assert_near(go_on(stock, copy.deepcopy(cache), batch), expected)
    with pytest.raises(MaskError, match="cache holds padding"):
        patched(batch.ids[:, :1], **{CACHE: cache})


def test_gradients_pass_through_a_cache_that_is_first_read_without_them():
    batch, found = alike(), []
    for model in pair():
        cache = model.eval()(batch.ids)[CACHE]
        with torch.inference_mode():
            assert cache.get_seq_length() == 13
        found.append(gradients(model, go_on(model, cache, batch).square().mean())["model.embed_tokens.weight"])
    assert_near(*found)


@torch.no_grad()
def test_a_call_that_fails_leaves_the_cache_empty():
    patched, cache, batch = pair()[1].eval(), transformers.DynamicCache(), grouped()
    with mock.patch.object(F, "silu", side_effect=MemoryError), pytest.raises(MemoryError):
        patched(batch.ids, batch.mask, **{CACHE: cache})
    assert (patch_info(patched).path, cache.get_seq_length()) == ("whole_stack", 0)


@torch.no_grad()
def test_a_cache_or_hook_of_the_users_sees_the_padded_batch():
    shapes, patched, batch = [], pair()[1].eval(), questions()

    class Watched(transformers.DynamicCache):
        def update(self, keys, *args, **kwargs):
            shapes.append(keys.shape[::2])
            return super().update(keys, *args, **kwargs)

    patched(batch.ids, batch.mask, **{CACHE: Watched()})
    patched.model.layers[0].mlp.register_forward_hook(lambda module, args, out: shapes.append(out.shape[:2]))
    generate(patched, batch, max_new_tokens=1)
    assert shapes == [batch.ids.shape] * 3


@since(4, 53)
@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 2}, {"cache_implementation": "static", **UNCOMPILED}], ids=["chunks", "static"]
)
def test_other_ways_to_fill_a_cache_give_stocks_scores(options):
    assert_near(*(torch.stack(generate(model, questions(), **options).scores) for model in pair()))


def test_a_model_that_is_checkpointed_in_training_generates_in_eval_mode():
    (stock, patched), batch = pair(), questions()
    patched.gradient_checkpointing_enable()
    assert_near(*(torch.stack(generate(model, batch).scores) for model in (patched, stock)))


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"use_cache": True}], ids=str)
def test_checkpointed_layers_without_gradients_leave_the_cache_that_stocks_do(options):
    lengths = []
    for model in pair():
        model.gradient_checkpointing_enable()
        cache = model(alike().ids, **options).get(CACHE)
        lengths.append(None if cache is None else cache.get_seq_length())
    assert lengths[0] == lengths[1]


@torch.no_grad()
def test_a_prompt_with_nothing_to_skip_fills_its_cache_as_it_goes():
    patched = pair()[1].eval()
    patched(Batch([[1] * 6] * 2).ids)
    assert patch_info(patched).path == "per_layer"
    assert "there is no padding, and no sequences begin alike" in patch_info(patched).reason


@pytest.mark.simulated
@pytest.mark.real_dtypes
@pytest.mark.parametrize(("grid", "gathers"), [([[1] * 6], 0), ([[1] * 6] * 2, 0), (LEFT, 2)], ids=str)
def test_a_prompt_costs_no_more_syncs_or_launches_than_on_padded_layers(grid, gathers, monkeypatch):
    """But for taking padding out before the first layer and putting it back after the last."""
    patched, found = pair(attn_implementation=None)[1].bfloat16(), []
    for pads_caches in (True, True, False, False):  # The first run of each may pay for what is done once.
        monkeypatch.setattr(ERA, "pads_caches", pads_caches)
        with simcuda.counting() as counted:
            generate(patched, Batch(grid), max_new_tokens=1)
        found.append(counted)
    assert found[1].syncs <= found[3].syncs
    assert found[1].launches <= found[3].launches + gathers


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_layers_still_leave_a_cache_outside_training(whole):
    (stock, patched), batch = (model.eval() for model in pair()), alike()
    torch.compiler.reset()
    for module in [patched] if whole else patched.model.layers:
        module.compile(backend="aot_eager", fullgraph=not whole)
    output = patched(batch.ids)
    assert counts(patched) == (52, 16)
    assert_near(output.logits, alone(stock, batch)[0])
    assert_near(go_on(stock, output[CACHE], batch), go_on(stock, stock(batch.ids)[CACHE], batch))
    torch.compiler.reset()


@since(4, 53)
@pytest.mark.parametrize("name", ["SmolVLM", "Idefics3"])
def test_a_model_that_hands_its_text_layers_a_new_cache_is_unpadded(name):
    text = {"model_type": "llama", "vocab_size": 61, "hidden_size": 32, "intermediate_size": 48, "pad_token_id": 0}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    cls = getattr(transformers, f"{name}ForConditionalGeneration")
    config = cls.config_class(text_config=text, vision_config=vision, image_token_id=60, pad_token_id=0, scale_factor=2)
    stock = cls(config).to(DEVICE).train()
    patched, pixels = patch_flash_attn(copy.deepcopy(stock)), randn(2, 1, 3, 16, 16)

    batch = Batch([[1] * 12, [1] * 7 + [0] * 5])
    batch.ids[:, 1:5], batch.labels[:, 1:5] = 60, -100
    actual, expected = (model(**batch.inputs(), pixel_values=pixels) for model in (patched, stock))
    assert counts(patched) == (19, 19)
    assert_near(actual.logits[batch.real], expected.logits[batch.real])
    ours, theirs = gradients(patched, actual.loss), gradients(stock, expected.loss)
    for key in theirs:
        assert_near(ours[key], theirs[key], name=key, scale=1e-2)

    batch = Batch([[1] * 12, [0] * 5 + [1] * 7])
    batch.ids[:, 6:10] = 60
    assert_near(*(torch.stack(generate(model, batch, pixel_values=pixels).scores) for model in (patched, stock)))
