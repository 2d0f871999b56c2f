"""Accelerate's device_map, which moves each layer's arguments and loads its weights for one call."""

import pytest
import torch
from transformers import LlamaForCausalLM

from safeops.attention._plan import LayerOptions, Plan
from safeops.llama import patch_flash_attn, patch_info, unpatch
from safeops.padding._masks import Mask
from tests.llama.models import LEFT, PACKED, PATHS, Batch, alone, build
from tests.support import DEVICE, assert_near
from tests.versions import VERSION

pytest.importorskip("accelerate")


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("offloaded", [["model.layers.1"], ["model.embed_tokens", "model.layers.0", "lm_head"]])
def test_offloaded_parts(tmp_path, offloaded, patch_first, request):
    stock, batch = build().eval(), Batch(PACKED)
    stock.save_pretrained(tmp_path / "model")
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    parts += [] if VERSION < (4, 43) else ["model.rotary_emb"]
    device_map = {
        part: "disk" if part in offloaded else DEVICE.index if DEVICE.type == "cuda" else "cpu" for part in parts
    }
    if patch_first:
        request.addfinalizer(unpatch)
        patch_flash_attn()
    model = LlamaForCausalLM.from_pretrained(
        tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "disk"
    )
    if not patch_first:
        patch_flash_attn(model)
    assert any(p.is_meta for p in model.parameters())
    logits, loss = alone(stock, batch)
    for path, options in PATHS.items():
        with torch.set_grad_enabled(path == "per_layer"):  # Without gradients a cache keeps the fast path.
            out = model(batch.ids, batch.segments, labels=batch.labels, **options)
        assert_near(out.logits, logits)
        assert_near(out.loss, loss)
        assert patch_info(model).path == path
    prompt = {"input_ids": Batch(LEFT).ids, "attention_mask": Batch(LEFT).mask, "max_new_tokens": 4}
    assert torch.equal(model.generate(**prompt), stock.generate(**prompt))


@pytest.mark.parametrize(("packed", "length"), [(True, 6), (False, 6), (False, 1)])
@pytest.mark.parametrize("window", [None, 2])
def test_a_plan_follows_the_layers_to_another_device(packed, length, window):
    """The meta device stands in for a second GPU: it, too, refuses tensors from elsewhere."""
    real = Batch(LEFT).real.cpu().numpy()
    plan = Plan(Mask(keys=real), real[:, :length] & False, DEVICE, is_unpadded=packed)
    for device in (DEVICE, torch.device("meta")):
        q, k = (torch.zeros((1, 2, 9, 8) if packed else (2, 2, n, 8), device=device) for n in (length, 6))
        out = plan.attend("auto", q, k, k, LayerOptions(True, None, 0.0, window, None))[0]
        assert (out.device, out.shape) == (device, q.transpose(1, 2).shape)
