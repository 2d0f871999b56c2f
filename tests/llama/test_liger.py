"""Liger's own kernels, which need a GPU, under the patch."""

from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, PATHS, Batch, alone, build, gradients, modern
from tests.support import DEVICE, assert_near

pytestmark = [modern, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, real or simulated")]


@pytest.fixture
def apply_liger():
    """It also changes transformers' module for good, which is undone here."""
    liger = pytest.importorskip("liger_kernel.transformers")
    with mock.patch.dict(vars(modeling_llama)):
        yield lambda model: liger.apply_liger_kernel_to_llama(model=model) or model


@pytest.fixture
def liger_kernels(monkeypatch):
    """The names of Liger's kernels that were launched."""
    from triton.runtime import JITFunction

    run, names = JITFunction.run, set()

    def noting(kernel, *args, **kwargs):
        names.add(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(JITFunction, "run", noting)
    return names


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("grid", [LEFT, PACKED], ids=["left", "packed"])
@pytest.mark.parametrize("order", ["Liger first", "patch first"])
def test_each_row_is_as_if_alone(order, grid, path, apply_liger, liger_kernels):
    stock, model, batch = build(), build(), Batch(grid)
    loss = alone(stock, batch)[1]
    expected = gradients(stock, loss)
    patched = patch_flash_attn(apply_liger(model)) if order == "Liger first" else apply_liger(patch_flash_attn(model))
    out = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path])
    assert_near(out.loss, loss)
    for name, grad in gradients(patched, out.loss).items():
        assert_near(grad, expected[name], name=name)
    assert (patch_info(patched).path, out.logits) == (path, None)
    assert all(any(part in name for name in liger_kernels) for part in ("rms_norm", "swiglu", "rope", "cross_entropy"))


def test_generate_gives_stocks_tokens(apply_liger):
    batch, model = Batch(LEFT), build().eval()
    expected = model.generate(batch.ids, attention_mask=batch.mask, max_new_tokens=4)
    actual = patch_flash_attn(apply_liger(model)).generate(batch.ids, attention_mask=batch.mask, max_new_tokens=4)
    assert torch.equal(actual, expected)
