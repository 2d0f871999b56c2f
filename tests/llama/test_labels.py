"""Labels in the padding, the notices about them, and heads that change the batch before their base model sees it."""

import warnings

import pytest
import torch.nn.functional as F
from transformers import LlamaForCausalLM

from safeops import InputError, MaskError, UnsupportedError
from safeops.llama import patch_flash_attn
from tests.llama.models import LEFT, PACKED, PATHS, RIGHT, Batch, alone, build, pair
from tests.support import assert_near, tensor

paths = pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)


def notices(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(), call()
    return [str(warning.message) for warning in caught if "patched model" in str(warning.message)]


@paths
@pytest.mark.parametrize("fused_loss", [False, True])
def test_labels_that_are_the_ids_count_up_to_the_first_padded_one(options, fused_loss):
    stock, batch = build(), Batch(RIGHT)
    patched = patch_flash_attn(build(), fused_loss=fused_loss)
    expected = stock(batch.ids, batch.mask, labels=batch.ids.masked_fill(~F.pad(batch.real, (1, -1), value=True), -100))
    assert_near(patched(batch.ids, batch.mask, labels=batch.ids, **options).loss, expected.loss)


@pytest.mark.parametrize("padding", [[0, 5, 6], [0, 0, 6]], ids=["text", "one stray"])
def test_a_mask_that_hides_labelled_text_is_refused(padding):
    batch = Batch(RIGHT)
    batch.ids[1, 3:] = tensor(padding)
    with pytest.raises(InputError, match="inside the padding"):
        pair()[1](batch.ids, batch.mask, labels=batch.ids)


@pytest.mark.parametrize(
    ("grid", "labels", "expected"),
    [
        (RIGHT, "labels", []),
        (RIGHT, "ids", ["2 of this batch's 10 labels, which lie inside the padding"]),
        (LEFT, "labels", ["1 of this batch's 8 labels, which would be predicted from padding"]),
        (LEFT, "ids", ["2 of this batch's 10 labels, which lie inside", "1 of this batch's 10 labels, which would be"]),
        (PACKED, "labels", ["3 of this batch's 9 labels, which would be predicted from another document"]),
        ([[1, 0], [1, 0]], "labels", ["0 of this batch's labels count"]),
    ],
)
def test_each_way_of_differing_from_stock_is_said_once(grid, labels, expected):
    patched, batch = pair()[1], Batch(grid)
    found = notices(lambda: patched(batch.ids, batch.segments, labels=getattr(batch, labels)))
    assert len(found) == len(expected)
    assert all(part in message for part, message in zip(expected, found, strict=True))


def loss_of(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def with_end(ids, mask):
    return F.pad(ids, (0, 1), value=3), F.pad(mask, (0, 1), value=1)


class WithSuper(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return loss_of(super().forward(*with_end(input_ids, attention_mask)).logits, F.pad(labels, (0, 1), value=-100))


class ByName(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        logits = LlamaForCausalLM.forward(self, *with_end(input_ids, attention_mask)).logits
        return loss_of(logits, F.pad(labels, (0, 1), value=-100))


class ThroughBase(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        labels = F.pad(labels, (0, 1), value=-100)
        return loss_of(self.lm_head(self.model(*with_end(input_ids, attention_mask))[0]), labels)


class WithStart(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        mask = F.pad(attention_mask, (0, 1), value=1)
        ids = F.pad(input_ids, (1, 0)).masked_fill(mask > F.pad(attention_mask, (1, 0)), 3)
        return loss_of(super().forward(ids, mask).logits, F.pad(labels, (1, 0), value=-100))


@pytest.mark.parametrize("cls", [WithSuper, ByName, ThroughBase])
def test_a_head_that_appends_a_token_gets_the_rule_however_it_is_spelt(cls):
    batch = Batch(LEFT)
    assert_near(patch_flash_attn(build(cls))(**batch.inputs()), alone(build(), batch)[1])


def test_a_head_that_puts_a_token_first_loses_no_label():
    batch = Batch(LEFT)
    with pytest.raises(UnsupportedError, match="correct_labels=False"):
        patch_flash_attn(build(WithStart))(**batch.inputs())
    assert_near(
        patch_flash_attn(build(WithStart), correct_labels=False)(**batch.inputs()), build(WithStart)(**batch.inputs())
    )


@pytest.mark.parametrize(
    ("positions", "grid"),
    [
        ([0, 1, 2, 0, 1, 2], [1, 1, 1, 2, 2, 2]),
        ([2, 3, 4, 2, 3, 4], [1, 1, 1, 2, 2, 2]),
        ([5, 6, 7, 8, 3, 4], [1] * 4 + [2] * 2),
    ],
)
def test_ids_that_fall_to_the_rows_start_begin_a_document(positions, grid):
    (stock, patched), batch = pair(), Batch([grid])
    assert_near(patched(batch.ids, batch.mask, tensor([positions])).logits, alone(stock, batch)[0], 1e-4)


@paths
def test_any_other_fall_under_a_mask_is_ambiguous(options):
    (stock, patched), batch, positions = pair(), Batch([[1] * 5 + [2] * 3]), tensor([[0, 1, 2, 3, 4, 2, 3, 4]])
    with pytest.raises(MaskError, match=r"column 5[\s\S]*cu_seq_lens[\s\S]*4-D mask"):
        patched(batch.ids, batch.mask, positions, **options)
    for mask in (batch.segments, None):
        assert_near(patched(batch.ids, mask, positions, **options).logits, alone(stock, batch)[0], 1e-4)
