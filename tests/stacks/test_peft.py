"""PEFT adapters on a patched model."""

import contextlib
import copy

import pytest
import torch

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, RIGHT, Batch, alone, assert_as_alone, build, gradients, projected_rows
from tests.llama.test_shared_prefixes import grouped
from tests.support import DEVICE, assert_near, host_syncs


def with_lora(model, targets=("q_proj", "v_proj", "down_proj"), **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **options)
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
    patched = with_lora(patch_flash_attn(build())) if patch_first else patch_flash_attn(with_lora(build()))
    inputs = Batch(LEFT).inputs()
    with host_syncs() as syncs:
        patched(**inputs)
    assert len(syncs) == 1


HEADS = {
    "untouched": {},
    "saved whole": {"modules_to_save": ["lm_head"]},
    "trainable tokens, tied": {"trainable_token_indices": [3, 7, 20]},
    "trainable tokens": {"trainable_token_indices": {"lm_head": [3, 7, 20]}},
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("adapters", ["on", "off"])
@pytest.mark.parametrize("head", HEADS)
def test_lora_with_the_fused_loss(head, adapters, patch_first):
    if head == "trainable tokens" and pytest.importorskip("peft").__version__.startswith("0.17"):
        pytest.skip("this PEFT trains tokens only in an embedding")
    stock, patched, batch = *(build(tie_word_embeddings="tied" in head) for _ in range(2)), Batch(PACKED)
    patched = patch_flash_attn(patched, fused_loss=True) if patch_first else patched
    stock, patched = (with_lora(model, **HEADS[head]) for model in (stock, patched))
    patched = patched if patch_first else patch_flash_attn(patched, fused_loss=True)
    with torch.no_grad():
        for parameter in (p for p in stock.parameters() if p.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)  # So that an adapter differs from what it stands for.
    patched.load_state_dict(stock.state_dict())
    with contextlib.ExitStack() as contexts:
        for model in (stock, patched) if adapters == "off" else ():
            contexts.enter_context(model.disable_adapter())
        with projected_rows() as rows:
            loss = patched(batch.ids, batch.segments, labels=batch.labels).loss
        assert (patch_info(patched).fused_loss, rows[-1]) == (True, 0)
        assert_near(loss, expected := alone(stock, batch)[1])
    if adapters == "on":
        actual = gradients(patched, loss)
        for name, grad in gradients(stock, expected).items():
            assert_near(actual[name], grad, name=name)


def test_lora_on_the_head_itself_is_unfused_and_says_so():
    stock, batch = with_lora(build(), ["lm_head"]), Batch(PACKED)
    patched = with_lora(patch_flash_attn(build(), fused_loss=True), ["lm_head"])
    with pytest.warns(UserWarning, match="not one plain linear map"):
        output = patched(batch.ids, batch.segments, labels=batch.labels)
    assert_as_alone(stock, patched, batch, output)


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
    actual, expected = (model(**inputs).loss for model in (patched, stock))
    assert_near(actual, expected)
    torch.testing.assert_close(gradients(patched, actual), gradients(stock, expected))
    prompt = {"input_ids": Batch(LEFT).ids, "attention_mask": Batch(LEFT).mask, "max_new_tokens": 4}
    assert torch.equal(patched.eval().generate(**prompt), stock.eval().generate(**prompt))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [("q_proj", "down_proj"), ("v_proj", "lm_head", "embed_tokens")])
def test_a_merged_model_is_still_patched(patch_first, targets):
    stock, batch = with_lora(build(), targets).merge_and_unload().requires_grad_(), Batch(PACKED)
    wrapped = (
        with_lora(patch_flash_attn(build()), targets) if patch_first else patch_flash_attn(with_lora(build(), targets))
    )
    merged = wrapped.merge_and_unload().requires_grad_()
    assert_as_alone(stock, merged, batch, merged(batch.ids, batch.segments, labels=batch.labels))
    assert patch_info(merged).path == "whole_stack"


def test_the_dropout_of_an_adapter_that_will_not_run_is_no_obstacle():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(patch_flash_attn(build()), peft.LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))
    model.add_adapter("steady", peft.LoraConfig(task_type="CAUSAL_LM"))

    def computed():
        model.train()(**grouped().inputs(), use_cache=False)
        return patch_info(model).tokens_computed

    assert computed() == 48
    with model.disable_adapter():
        assert computed() == 22
    model.merge_adapter()
    assert computed() == 22
    model.unmerge_adapter()
    assert computed() == 48
    model.set_adapter("steady")
    assert computed() == 22
