"""No state of a recurrent or convolutional layer crosses from one packed document to the next."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from safeops import MaskError, UnsupportedError
from safeops.llama import patch_flash_attn
from safeops.llama.call.recurrent import Documents
from tests.llama.models import CACHE, PACKED, Batch, assert_as_alone
from tests.llama.test_block_masks import blocks
from tests.llama.tiny import tiny_model
from tests.support import DEVICE, assert_near, host_syncs
from tests.versions import since

pytestmark = since(5, 13)

NAMES = ["qwen3_5_text", "qwen3_next", "lfm2"]
MARKS = {
    "segments": lambda batch: {"attention_mask": batch.segments},
    "positions": lambda batch: {"attention_mask": batch.mask, "position_ids": batch.positions},
    "collator": lambda batch: {"attention_mask": batch.mask, "seq_idx": batch.segments.int(), **batch.cu_seq_lens()},
    "blocks": lambda batch: {"attention_mask": blocks(batch)},
}


def models(name, **changes):
    stock = tiny_model(name, **changes).train()
    return stock, patch_flash_attn(copy.deepcopy(stock))


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("name", NAMES)
def test_each_document_is_as_if_alone(name, marks):
    (stock, patched), batch = models(name), Batch(PACKED)
    inputs = MARKS[marks](batch)
    with host_syncs() as syncs:
        output = patched(batch.ids, labels=batch.labels, **inputs)
    assert syncs.count("numpy") == 1
    assert_as_alone(stock, patched, batch, output)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("name", "changes"), [("qwen3_next", {}), ("lfm2", {"conv_bias": True})])
def test_long_and_short_documents_after_padding_under_checkpointing(name, changes, reentrant):
    (stock, patched), batch = models(name, **changes), Batch([[0] * 2 + [1] * 3 + [2] * 70 + [3]])
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


@pytest.mark.parametrize(("is_one_call", "expected"), [(False, [(9, 3), (1, 100), (1, 500)]), (True, [(11, 500)])])
def test_a_long_document_pads_no_short_ones(is_one_call, expected):
    lengths, shapes = [3] * 5 + [500, 100] + [2] * 4, []
    splits = np.isin(np.arange(sum(lengths)), np.cumsum(lengths))[None]
    documents = Documents(np.ones_like(splits), splits, is_one_call=is_one_call)
    out = documents.each_alone(lambda x: shapes.append(x.shape[:2]) or x.cumsum(1), torch.ones(*splits.shape, 1))
    assert shapes == expected
    assert out.flatten().tolist() == [n + 1 for length in lengths for n in range(length)]


def test_an_adapter_in_those_layers_learns_from_each_document_alone():
    peft, batch = pytest.importorskip("peft"), Batch(PACKED)
    config = peft.LoraConfig(target_modules=["in_proj", "out_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(tiny_model("lfm2"), config).to(DEVICE)
    patched = patch_flash_attn(copy.deepcopy(stock))
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


@pytest.mark.parametrize("where", ["inside", "on the layer's arguments"])
def test_a_hook_that_would_see_other_rows_is_refused(where):
    (stock, patched), batch = models("lfm2"), Batch(PACKED)
    layer = next(layer for layer in patched.model.layers if hasattr(layer, "conv"))
    hooked = layer.conv.in_proj if where == "inside" else layer
    with hooked.register_forward_pre_hook(lambda *_: None), pytest.raises(UnsupportedError, match=r"packed.*the hook"):
        patched(batch.ids, batch.segments)
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels))


@pytest.mark.parametrize("marks", ["segments", "blocks"])
def test_the_cache_of_packed_rows_is_not_continued_under_any_mask(marks):
    patched, batch = models("lfm2")[1].eval(), Batch([[1, 1, 2, 2]])
    cache = patched(batch.ids, **MARKS[marks](batch))[CACHE]
    last_block = F.pad(blocks(batch)[:, :, -1:], (0, 1), value=True)
    for mask in (F.pad(batch.mask, (0, 1), value=1), last_block):
        with pytest.raises(MaskError, match="cannot be continued across packed documents"):
            patched(batch.ids[:, :1], mask, **{CACHE: cache})


def test_a_stock_model_of_the_same_class_is_untouched():
    (stock, patched), batch = models("lfm2"), Batch(PACKED)
    before = stock(batch.ids, batch.mask).logits
    patched(batch.ids, batch.segments)
    assert_near(stock(batch.ids, batch.mask).logits, before, 0)
