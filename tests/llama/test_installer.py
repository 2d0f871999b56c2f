"""What the patch changes in the process, and what a stored model needs."""

import copy
import functools
import io
import pickle
import pickletools

import pytest
import torch
import transformers
from transformers import LlamaModel

from safeops import MaskError
from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, Batch, alone, as_patched, build, gradients, pair
from tests.support import ROOT, assert_near, host_syncs, run_python

LIFE_CYCLE = """
import copy, pickle, sys, transformers
from transformers.models.llama import modeling_llama as llama

def snapshot():
    owners = [llama, transformers.PreTrainedModel, *(x for x in vars(llama).values() if hasattr(x, "forward"))]
    found = {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if name[:2] != "__"}
    calls = {(id(owner), "call"): vars(owner).get("__call__") for owner in owners}
    return {key: value for key, value in (found | calls).items() if callable(value) or type(value) is property}

def build():
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return llama.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))

first, second = build(), build()
stock, finders = snapshot(), list(sys.meta_path)
from safeops.llama import patch_flash_attn, patch_info, unpatch
assert snapshot() == stock, "an import installs nothing"
patch_flash_attn(first), patch_flash_attn(second)
installed = snapshot()
first(**first.dummy_inputs)
assert snapshot() == installed != stock, "nor does a forward"
stored, twin = pickle.dumps(first), copy.deepcopy(first)
unpatch(first), unpatch(second)
assert snapshot() == installed, "the copy still needs it"
unpatch(twin)
assert (snapshot(), sys.meta_path) == (stock, finders), "the last one restores"
loaded = pickle.loads(stored)
loaded.forward(**loaded.dummy_inputs, use_cache=False)
assert patch_info(loaded).path == "whole_stack", "unpickling installs"
patch_flash_attn()
unpatch(loaded)
late = build()
unpatch()
unpatch(late)
assert snapshot() == stock
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_patching_copying_and_unpickling_install_and_the_last_unpatch_restores():
    run_python("-c", LIFE_CYCLE)


def test_a_direct_forward_of_the_base_model_is_checked_and_unpadded():
    (stock, patched), batch = pair(LlamaModel), Batch(LEFT)
    with host_syncs() as syncs:
        hidden = patched.forward(input_ids=batch.ids, attention_mask=batch.mask, use_cache=False)[0]
    assert (patch_info(patched).path, len(syncs)) == ("whole_stack", 1)
    assert_near(hidden, as_patched(stock(batch.ids, batch.mask)[0], batch))
    with pytest.raises(MaskError):
        patched.forward(batch.ids, batch.mask[:, 1:])


@pytest.mark.parametrize("part", ["head", "base"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_a_forward_that_torch_wraps_on_the_instance_costs_nothing(part, patch_first):
    """As Accelerate does for mixed precision."""
    model, batch = build(), Batch(PACKED)
    patch = functools.partial(patch_flash_attn, model, fused_loss=True)
    module = model if part == "head" else model.model
    if patch_first:
        patch()
    forward = module.forward if patch_first else type(module).forward.__dict__.get("__wrapped__", type(module).forward)
    module.forward = torch.enable_grad()(forward if patch_first else forward.__get__(module))
    patch()
    with host_syncs() as syncs:
        loss = model(batch.ids, batch.segments, labels=batch.labels).loss
    assert (patch_info(model).path, patch_info(model).fused_loss, len(syncs)) == ("whole_stack", True, 1)
    assert_near(loss, alone(build(), batch)[1])


@pytest.mark.parametrize("fused_loss", [False, True])
def test_replicas_made_after_a_resize_leave_the_original_sound(fused_loss):
    patched, batch = patch_flash_attn(build(), fused_loss=fused_loss), Batch(LEFT)
    patched.resize_token_embeddings(70)
    expected = gradients(twin := copy.deepcopy(patched), twin(**batch.inputs()).loss)
    for _ in range(3):
        replica = patched._replicate_for_data_parallel()
        replica.lm_head = patched.lm_head._replicate_for_data_parallel()
        replica.lm_head.weight, replica.lm_head.bias = patched.lm_head.weight * 1, None
        replica(**batch.inputs())
    assert len(patched.lm_head._forward_hooks) == fused_loss
    torch.testing.assert_close(gradients(patched, patched(**batch.inputs()).loss), expected)


def test_a_pickle_holds_few_of_our_names():
    stream = io.BytesIO(pickle.dumps(pair()[1], protocol=2))
    names = {name for code, name, _ in pickletools.genops(stream) if code.name == "GLOBAL" and "safeops.llama" in name}
    allowed = {"_state Mark", "_state Patch", "call.attention AttentionConfig", "call.rotary PatchedRotary"}
    allowed.add("call.check check_lookup")
    assert {name.removeprefix("safeops.llama.") for name in names} <= allowed


STORED = """
import sys, torch
stored = torch.load(sys.argv[1], weights_only=False)
model, inputs = stored["model"], stored["inputs"]
loss = model.forward(**inputs).loss
from safeops.llama import patch_info, unpatch
assert (patch_info(model).path, patch_info(model).fused_loss) == ("whole_stack", True)
torch.testing.assert_close(loss.detach(), stored["loss"])
loss.backward()
unpatch(model)
assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
assert model(**inputs).loss > 0
"""


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_whole_pickle_of_release_0_2_0_opens():
    if not transformers.__version__.startswith("5.27."):
        pytest.skip("the file also pickles the classes of transformers 5.27")
    run_python("-c", STORED, ROOT / "tests/llama/patched_by_0_2_0.pt")
