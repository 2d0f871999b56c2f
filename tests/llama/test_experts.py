"""The balancing loss of a mixture of experts."""

import copy

import pytest
import torch

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import LEFT, PACKED, PATHS, RIGHT, Batch, additive, gradients
from tests.llama.tiny import served_types, tiny_model
from tests.support import assert_near
from tests.versions import VERSION

BALANCED = sorted(name for name, family in served_types().items() if hasattr(family.module, "load_balancing_loss_func"))
needs_mixtral = pytest.mark.skipif("mixtral" not in BALANCED, reason="Mixtral is not served on this transformers")


def models(name, **options):
    stock = tiny_model(name).eval()
    patched = patch_flash_attn(copy.deepcopy(stock), **options)
    patched.training = True  # For the fused loss, without a router's noise.
    return stock, patched


def in_rows(batch):
    """The same documents, each in a row of its own and padded on the right, where stock is right."""
    rows = [batch.ids[row, columns] for row, columns in batch.documents]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def assert_as_stock(stock, patched, batch, output):
    expected = stock(**in_rows(batch), output_router_logits=True, use_cache=False)
    assert_near(output.aux_loss, expected.aux_loss)
    assert_near(output.loss, expected.loss, 1e-5)
    actual, wanted = (
        gradients(patched, output.loss + output.aux_loss),
        gradients(stock, expected.loss + expected.aux_loss),
    )
    for name in (name for name in wanted if wanted[name] is not None):
        assert_near(actual[name], wanted[name], name=name, scale=1e-2)


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in BALANCED])
@pytest.mark.parametrize("fused_loss", [False, True])
def test_every_family_balances_as_stock_does(name, fused_loss):
    (stock, patched), batch = models(name, fused_loss=fused_loss), Batch(LEFT)
    try:
        stock(**in_rows(Batch([[1, 1]])), output_router_logits=True)
    except (AttributeError, RuntimeError) as error:
        if VERSION >= (5, 27):
            raise
        pytest.skip(f"stock's own balancing loss fails on this transformers: {error}")
    batch.ids, batch.labels = batch.ids.clamp(max=50), batch.labels.clamp(max=50)
    assert_as_stock(stock, patched, batch, patched(**batch.inputs(), output_router_logits=True, use_cache=False))
    info = patch_info(patched)
    assert info.fused_loss == (fused_loss and (VERSION >= (5, 17) or "collects the outputs" not in info.reason))


@needs_mixtral
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("spelling", ["segments", "additive", "4-D", "offsets"])
def test_every_spelling_of_the_mask_weighs_real_tokens_alike(spelling, path):
    (stock, patched), batch = models("mixtral"), Batch(PACKED if spelling in ("segments", "offsets") else LEFT)
    mask = {"segments": batch.segments, "additive": additive(batch.mask), "4-D": batch.causal_4d()}.get(spelling)
    marks = {"attention_mask": batch.mask, **batch.cu_seq_lens()} if mask is None else {"attention_mask": mask}
    output = patched(batch.ids, labels=batch.labels, output_router_logits=True, **marks, **PATHS[path])
    assert patch_info(patched).path == path
    assert_as_stock(stock, patched, batch, output)


@needs_mixtral
def test_router_logits_keep_their_stock_shape_and_place():
    (stock, patched), batch = models("mixtral"), Batch(RIGHT)
    options = {"output_router_logits": True, "use_cache": False, "return_dict": False}
    (*actual, routed), (*expected, wanted) = (model(**batch.inputs(), **options) for model in (patched, stock))
    assert_near(torch.stack(actual[:2]), torch.stack(expected[:2]))
    assert_near(actual[2], expected[2] * batch.real[..., None])
    assert_near(torch.stack(routed), torch.stack(wanted) * batch.real.flatten()[:, None])


@needs_mixtral
def test_a_batch_of_padding_balances_to_zero():
    patched = models("mixtral")[1]
    output = patched(**Batch([[0] * 4]).inputs(), output_router_logits=True, use_cache=False)
    assert (output.loss.item(), output.aux_loss.item()) == (0, 0)
    assert not any(grad.any() for grad in gradients(patched, output.loss).values() if grad is not None)
