"""PEFT adapters on a patched model."""

import copy
import inspect

import pytest
import torch

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, RIGHT, Batch, alone, assert_as_alone, build, gradients
from tests.support import DEVICE, assert_near, host_syncs


def skip_if_peft_bypasses_hooks():
    if ".forward(" in inspect.getsource(pytest.importorskip("peft.tuners.tuners_utils").BaseTuner.forward):
        pytest.skip("this PEFT calls the head's forward directly, so the labels are seen only by the loss")


def with_lora(model, targets=("q_proj", "v_proj", "down_proj")):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False)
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
    if patch_first:
        skip_if_peft_bypasses_hooks()
    patched = with_lora(patch_flash_attn(build())) if patch_first else patch_flash_attn(with_lora(build()))
    inputs = Batch(LEFT).inputs()
    with host_syncs() as syncs:
        patched(**inputs)
    assert len(syncs) == 1


@pytest.mark.parametrize(("targets", "fused"), [(("q_proj",), True), (("q_proj", "lm_head"), False)])
def test_lora_with_the_fused_loss(targets, fused):
    skip_if_peft_bypasses_hooks()
    stock, batch = with_lora(build(), targets), Batch(PACKED)
    patched = with_lora(patch_flash_attn(build(), fused_loss=True), targets)
    loss, expected = patched(batch.ids, batch.segments, labels=batch.labels).loss, alone(stock, batch)[1]
    torch.testing.assert_close(gradients(patched, loss), gradients(stock, expected))
    assert patch_info(patched).fused_loss == fused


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
