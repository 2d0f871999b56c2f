"""What is particular to transformers 4.31 to 4.37."""

import copy
import inspect

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM
from transformers.models.llama import modeling_llama

from safeops import PositionError, UnsupportedError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import (
    LEFT,
    PACKED,
    PATHS,
    RIGHT,
    Batch,
    OwnLoopForCausalLM,
    alone,
    assert_as_alone,
    build,
    freely,
    pair,
)
from tests.support import allocations, assert_near, randn, tensor
from tests.versions import IS_LEGACY, VERSION

pytestmark = pytest.mark.skipif(not IS_LEGACY, reason="needs transformers 4.31 to 4.37")


@pytest.mark.cpu_only
@pytest.mark.parametrize("path", [*PATHS, "own_loop"])
def test_offsets_that_overrun_stocks_table_give_the_right_result(path):
    stock, patched = pair(OwnLoopForCausalLM if path == "own_loop" else LlamaForCausalLM)
    batch, ids = Batch(RIGHT), tensor([range(40, 46)])
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        stock(batch.ids, batch.mask, ids)
    assert_as_alone(stock, patched, batch, patched(**batch.inputs(), position_ids=ids, **PATHS.get(path, {})))


@pytest.mark.cpu_only
def test_a_trimmed_cache_goes_on_at_its_true_position():
    (stock, patched), batch = pair(num_hidden_layers=1), Batch([[1] * 6])
    trimmed = tuple(
        tuple(part[:, :, -2:] for part in layer) for layer in stock.eval()(batch.ids[:, :5]).past_key_values
    )
    step = {"input_ids": batch.ids[:, 5:], "position_ids": tensor([[5]]), "past_key_values": trimmed}
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        stock(**step)
    assert_near(patched.eval()(**step).logits, stock(batch.ids[:, 3:]).logits[:, -1:])


def test_ids_that_a_custom_loop_makes_are_checked():
    patched, batch = pair(OwnLoopForCausalLM)[1], Batch([[1] * 3])
    patched.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": tensor([[0, 1, -1]])}), with_kwargs=True
    )
    with pytest.raises(PositionError, match="-1 at row 0, column 2"):
        patched(batch.ids)


def test_no_mask_is_built_over_the_unpadded_tokens():
    patched, batch = pair()[1], Batch([[1] * 64] * 16)
    with allocations() as sizes:
        patched(**batch.inputs())
    assert max(sizes) < 1024**2


class Condensed(modeling_llama.LlamaRotaryEmbedding):
    def forward(self, x, seq_len):
        return tuple(table[..., ::2, :] for table in super().forward(x, 2 * seq_len))


@pytest.mark.parametrize("how", ["class", "values", "late rows"])
def test_a_rotary_table_of_the_users_own_is_kept(how):
    (stock, patched), batch = pair(), Batch(PACKED)
    for layer in (*stock.model.layers, *patched.model.layers):
        rotary = layer.self_attn.rotary_emb
        if how == "class":
            rotary.__class__ = Condensed
        elif how == "late rows":
            for table in (rotary.cos_cached, rotary.sin_cached):
                table[..., 2:, :] = table[..., 1:-1, :].clone()
        else:
            rotary.inv_freq /= 3
            rotary._set_cos_sin_cache(64, batch.ids.device, torch.float32)
    assert_as_alone(
        stock,
        patched,
        batch,
        patched(batch.ids, batch.segments, batch.positions + (0 if how == "late rows" else 70), labels=batch.labels),
    )


def test_a_cast_does_not_round_the_angles():
    (stock, patched), batch, ids = pair(), Batch([[1] * 4]), tensor([[0, 1, 2000, 5000]])
    for layer in patched.model.layers:
        layer.self_attn.rotary_emb.bfloat16()
    assert_near(patched(batch.ids, batch.mask, ids).logits, freely(stock, batch.ids, batch.mask, ids).logits)


def test_a_cache_of_stacked_tensors_as_prefix_tuning_makes():
    batch, prefix = Batch(RIGHT), randn(4, 2, 2, 3, 8).split(2)
    mask = torch.nn.functional.pad(batch.mask, (3, 0), value=1)
    assert_near(*(model(batch.ids, mask, past_key_values=prefix, labels=batch.labels).loss for model in pair()))


def test_pretraining_tp():
    (stock, patched), batch = pair(pretraining_tp=2, vocab_size=62), Batch(PACKED)
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


def test_a_tuple_output_starts_with_the_rules_loss():
    (stock, patched), batch = pair(), Batch(LEFT)
    loss, logits = patched(batch.ids, batch.mask, None, None, None, batch.labels, return_dict=False)
    assert_near(logits, alone(stock, batch)[0])
    assert_near(loss, alone(stock, batch)[1])


def test_a_forward_that_was_bound_before_safeops_was_imported():
    stock, batch = build(), Batch(PACKED)
    model = copy.deepcopy(stock)
    for module in (model, *(layer.self_attn for layer in model.model.layers)):
        module.forward = inspect.unwrap(type(module).forward).__get__(module)
    assert_as_alone(stock, model, batch, patch_flash_attn(model)(batch.ids, batch.segments, labels=batch.labels))


@pytest.mark.skipif(VERSION >= (4, 35), reason="the method is gone")
def test_a_subclass_with_its_own_mask_builder_keeps_it():
    class Bidirectional(transformers.LlamaModel):
        def _prepare_decoder_attention_mask(self, mask, shape, embeds, past):
            return embeds.new_zeros(shape[0], 1, shape[1], shape[1])

    (stock, patched), ids = pair(Bidirectional), Batch([[1] * 5]).ids
    assert_near(patched(ids)[0], stock(ids)[0])
    assert patch_info(patched).path == "per_layer"


@pytest.mark.skipif(VERSION < (4, 36), reason="needs cache objects and the SDPA class")
def test_cache_objects_under_the_sdpa_class():
    (stock, patched), batch = pair(attn_implementation="sdpa"), Batch(LEFT)
    cache = transformers.DynamicCache()
    patched(batch.ids[:, :4], batch.mask[:, :4], past_key_values=cache)
    assert_near(patched(batch.ids[:, 4:], batch.mask, past_key_values=cache).logits, alone(stock, batch)[0][:, 4:])
    with pytest.raises(UnsupportedError, match="SinkCache"):
        patched(batch.ids, past_key_values=transformers.SinkCache(8, 2))


@pytest.mark.skipif(VERSION < (4, 34), reason="no Mistral yet")
def test_other_families_name_the_version_that_they_need():
    with pytest.raises(UnsupportedError, match=r"4\.48"):
        patch_flash_attn(build(transformers.MistralModel))
