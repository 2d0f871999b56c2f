"""A block-diagonal 4-D mask marks packed documents. Any other is still applied as it is given."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from safeops.llama import patch_flash_attn, patch_info
from tests.llama.models import CACHE, PACKED, Batch, additive, assert_as_alone, freely, modern, pair
from tests.llama.tiny import served_types, tiny_model
from tests.support import DEVICE, assert_near, host_syncs

GRIDS = {"right": PACKED, "left": [[0, 0, 1, 1, 2, 2], [1, 2, 2, 2, 2, 3]], "a row of padding": [PACKED[1], [0] * 6]}


def blocks(batch):
    """[B, 1, S, S], in which padding sees nothing."""
    return ((batch.segments[:, :, None] == batch.segments[:, None]) & batch.real[:, None]).tril()[:, None]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    "spell", [lambda x: x, additive, lambda x: x.expand(-1, 4, -1, -1)], ids=["bool", "float", "H"]
)
@pytest.mark.parametrize("has_positions", [False, True])
def test_each_block_is_a_document(grid, spell, has_positions):
    (stock, patched), batch = pair(), Batch(GRIDS[grid])
    mask, positions = spell(blocks(batch)), batch.positions if has_positions else None
    with host_syncs() as syncs:
        output = patched(batch.ids, mask, positions, labels=batch.labels)
    info = patch_info(patched)
    assert (len(syncs), info.path, info.tokens_computed) == (1, "whole_stack", batch.real.sum())
    assert_as_alone(stock, patched, batch, output)


def test_one_mask_may_serve_all_rows_and_a_hook_on_a_layer():
    (stock, patched), batch = pair(), Batch([[1, 1, 2, 2, 2, 3]] * 2)
    assert_as_alone(stock, patched, batch, patched(batch.ids, blocks(batch)[:1], labels=batch.labels))
    patched.model.layers[0].register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    assert_as_alone(stock, patched, batch, patched(batch.ids, additive(blocks(batch)), labels=batch.labels))


def test_padding_that_is_a_block_of_its_own_may_have_any_positions():
    (stock, patched), batch = pair(), Batch([[1, 1, 2, 2, 3, 3, 3]])
    inputs = batch.ids, additive(blocks(batch)), batch.positions * (batch.segments < 3)
    assert_near(patched(*inputs).logits, freely(stock, *inputs).logits)


@pytest.mark.parametrize(("query", "key"), [(4, 0), (4, 3), (2, 3), (3, 3)])
def test_a_mask_that_differs_in_one_entry_is_applied_as_given(query, key):
    (stock, patched), batch = pair(), Batch([[1, 1, 2, 2, 2, 2]])
    mask = blocks(batch)
    mask[..., query, key] ^= True
    assert_near(patched(batch.ids, mask).logits, freely(stock, batch.ids, additive(mask)).logits)
    assert patch_info(patched).path == "per_layer"


@modern
@torch.no_grad()
def test_later_tokens_may_attend_to_all_the_cached_blocks():
    batch, found = Batch([[1, 1, 1, 2, 2, 2]]), []
    for model in pair():
        cache = model.eval()(batch.ids, additive(blocks(batch)))[CACHE]
        found.append(model(batch.ids[:, :2], F.pad(batch.mask, (0, 2), value=1), **{CACHE: cache}).logits)
    assert_near(*found)


@modern
def test_a_classifier_takes_the_mask_as_given():
    (stock, patched), batch = pair(transformers.LlamaForSequenceClassification), Batch([[1, 1, 1, 2, 2, 2]])
    assert_near(*(model(batch.ids, additive(blocks(batch))).logits for model in (patched, stock)))


@pytest.mark.skipif("hunyuan_v1_dense" not in served_types(), reason="not served on this transformers")
@pytest.mark.parametrize("has_positions", [False, True])
def test_the_mask_moves_no_position_where_that_would_matter(has_positions):
    stock, batch = tiny_model("hunyuan_v1_dense").eval(), Batch([[1, 1, 1, 2, 2, 2]])
    inputs = batch.ids, additive(blocks(batch)), torch.arange(6, device=DEVICE)[None] if has_positions else None
    assert_near(*(m(*inputs, use_cache=False).logits for m in (patch_flash_attn(copy.deepcopy(stock)), stock)))
