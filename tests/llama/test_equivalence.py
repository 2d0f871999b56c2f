"""Valid input gives what stock eager attention gives for each document alone."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaForCausalLM, LlamaModel

from safeops.llama import patch_info
from tests.llama.models import (
    LEFT,
    PACKED,
    PATHS,
    RIGHT,
    Batch,
    OwnLoopForCausalLM,
    additive,
    alone,
    as_patched,
    assert_as_alone,
    causal_lm,
    freely,
    gradients,
    modern,
    pair,
    projected_rows,
)
from tests.support import DEVICE, assert_near, host_syncs, tensor
from tests.versions import IS_LEGACY, VERSION


@st.composite
def grids(draw, documents):
    """Rows of up to `documents` documents, with padding on either side."""
    row = st.tuples(st.integers(0, 3), st.lists(st.integers(1, 5), max_size=documents))
    rows = [
        [0] * left + [number for number, length in enumerate(lengths, 1) for _ in range(length)]
        for left, lengths in draw(st.lists(row, min_size=1, max_size=3))
    ]
    width = max(1, *map(len, rows)) + draw(st.integers(0, 2))
    return [row + [0] * (width - len(row)) for row in rows]


def enable_checkpointing(model, reentrant):
    if VERSION >= (4, 35):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        model.gradient_checkpointing_enable()


@functools.cache
def models(heads, path):
    cls = OwnLoopForCausalLM if path == "own_loop" else LlamaForCausalLM
    return pair(cls, num_attention_heads=heads[0], num_key_value_heads=heads[1])


heads = st.sampled_from([(4, 4), (4, 2), (2, 1)])
SPELLINGS = {
    "int": lambda batch: batch.mask,
    "bool": lambda batch: batch.real,
    "float": lambda batch: batch.mask.float() if batch.real.any() else batch.mask,
    "additive": lambda batch: batch.mask if batch.real.all() else additive(batch.mask),
    "-inf": lambda batch: batch.mask if batch.real.all() else additive(batch.mask, -torch.inf, torch.bfloat16),
    "4-D bool": lambda batch: batch.causal_4d(),
    "4-D additive": lambda batch: additive(batch.causal_4d()),
    "4-D of -1e4": lambda batch: additive(batch.causal_4d(), -1e4, torch.bfloat16),
    "4-D per head": lambda batch: additive(batch.causal_4d() & batch.real[:, None, :, None], -torch.inf),
}
MARKS = {
    "segments": lambda batch: {"attention_mask": batch.segments},
    "position_ids": lambda batch: {"position_ids": batch.positions},
    "cu_seq_lens": lambda batch: batch.cu_seq_lens(),
    "ids that count on": lambda batch: {**batch.cu_seq_lens(), "position_ids": batch.mask.cumsum(1) - 1},
    "all": lambda batch: {
        **batch.cu_seq_lens(),
        "attention_mask": batch.segments,
        "position_ids": batch.positions,
    },
}
if VERSION < (4, 48):  # Its models take no cu_seq_lens.
    MARKS = {name: MARKS[name] for name in ("segments", "position_ids")}
    MARKS["all"] = lambda batch: {"attention_mask": batch.segments, "position_ids": batch.positions}


@pytest.mark.parametrize("path", [*PATHS, "own_loop"])
@given(grids(1), heads, st.sampled_from(list(SPELLINGS)))
def test_padded_rows(path, grid, heads, spelling):
    (stock, patched), batch = models(heads, path), Batch(grid)
    mask = SPELLINGS[spelling](batch)
    if path == "own_loop" and mask.ndim == 4:
        mask = batch.mask
    if spelling == "4-D per head" and mask.ndim == 4:
        mask = mask.expand(-1, heads[0], -1, -1)
    assert_as_alone(stock, patched, batch, patched(batch.ids, mask, labels=batch.labels, **PATHS.get(path, {})))
    assert patch_info(patched).path == ("per_layer" if path == "own_loop" else path)


@pytest.mark.parametrize("path", [*PATHS, "own_loop"])
@given(grids(3), heads, st.sampled_from(list(MARKS)))
def test_packed_documents(path, grid, heads, marks):
    (stock, patched), batch = models(heads, path), Batch(grid)
    if marks == "position_ids" and ((batch.mask.sum(1) > 1) & (batch.positions.sum(1) == 0)).any():
        marks = "all"  # Ids that are all 0 need an explanation.
    inputs = batch.inputs() | MARKS[marks](batch)
    if batch.real.all() and inputs["attention_mask"] is batch.mask:
        del inputs["attention_mask"]
    assert_as_alone(stock, patched, batch, patched(**inputs, **PATHS.get(path, {})))


@modern
def test_cu_seq_lens_over_real_tokens():
    (stock, patched), batch = pair(), Batch(PACKED)
    assert_as_alone(stock, patched, batch, patched(**batch.inputs(), cu_seq_lens_q=tensor([0, 2, 5, 8, 9, 11])))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("cls", [LlamaForCausalLM, OwnLoopForCausalLM])
def test_gradient_checkpointing_with_two_forwards_before_the_backward(reentrant, cls):
    stock, patched = pair(cls)
    if cls is LlamaForCausalLM:
        enable_checkpointing(patched, reentrant)
    else:
        patched.model.reentrant = reentrant
    batches = [Batch(PACKED), Batch(LEFT)]
    actual = gradients(patched, sum(patched(b.ids, b.segments, labels=b.labels).loss for b in batches))
    for name, expected in gradients(stock, sum(alone(stock, b)[1] for b in batches)).items():
        assert_near(actual[name], expected, name=name)


@pytest.mark.parametrize("path", PATHS)
def test_bf16_autocast_is_as_close_to_fp32_as_stock_is(path):
    (stock, patched), batch = pair(), Batch([[1] * 20 + [2] * 12, [0] * 9 + [1] * 23])

    def flat(model, loss):
        return torch.cat([grad.flatten() for grad in gradients(model, loss).values()])

    true_logits, true_loss = alone(stock, batch)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        stock_logits, stock_loss = alone(stock, batch)
        out = patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path])
    assert out.logits.dtype == (torch.float32 if VERSION < (4, 46) else torch.bfloat16)
    assert (out.logits - true_logits).norm() < 1.5 * (stock_logits - true_logits).norm()
    truth = flat(stock, true_loss)
    assert (flat(patched, out.loss) - truth).norm() < 1.5 * (flat(stock, stock_loss) - truth).norm()


@pytest.mark.parametrize("path", PATHS)
def test_the_kernels_give_the_same(path, kernels_by_default):
    (stock, patched), batch = pair(), Batch(PACKED)
    assert_as_alone(stock, patched, batch, patched(batch.ids, batch.segments, labels=batch.labels, **PATHS[path]))
    assert kernels_by_default.count("_rotate") == 4  # Two layers each way, and none for the stock model.
    assert "_gather_rows" in kernels_by_default
    assert ("_gather_qkv" in kernels_by_default) == (path == "per_layer")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("window", [None, 3])
@given(st.lists(st.lists(st.integers(0, 1), min_size=9, max_size=9), min_size=1, max_size=3))
def test_holes_as_stock_eager(path, window, grid):
    stock, patched = windowed(window)
    batch = Batch(grid)
    actual, expected = (model(batch.ids, batch.mask, **PATHS[path]).logits for model in (patched, stock))
    assert_near(actual[batch.real], expected[batch.real])


@functools.cache
def windowed(window):
    return pair(causal_lm("Mistral"), sliding_window=window) if window else pair()


@pytest.mark.parametrize("path", PATHS)
def test_position_ids_with_gaps_and_repeats_are_one_document(path):
    (stock, patched), batch = pair(), Batch([[1] * 6])
    ids = tensor([[3, 4, 4, 9, 200, 201]])
    assert_near(
        patched(batch.ids, position_ids=ids, **PATHS[path]).logits, freely(stock, batch.ids, batch.mask, ids).logits
    )


def custom_masks():
    causal = torch.ones(2, 1, 6, 6, dtype=torch.bool, device=DEVICE).tril()
    prefix, tree = causal.clone(), causal.clone()
    prefix[..., :3] = True
    tree[..., 3:, 1:3] = False
    return {
        "prefix": prefix,
        "tree": tree,
        "tree additive": additive(tree, -torch.inf),
        "bias": additive(causal) + torch.randn(2, 1 if IS_LEGACY else 4, 6, 6).to(DEVICE).clamp(max=0) * causal,
        "all zero": torch.zeros(1, 1, 6, 6, device=DEVICE),
        "keys only": Batch(RIGHT).real[:, None, None],
    }


@pytest.mark.parametrize("kind", list(custom_masks()))
def test_other_4d_masks_are_honoured_and_imply_no_documents(kind):
    (stock, patched), batch, mask = pair(), Batch([[1] * 6] * 2), custom_masks()[kind]
    ids = tensor([[0, 1, 2, 1, 0, 3]])
    expected = freely(stock, batch.ids, additive(mask) if mask.dtype == torch.bool else mask, ids, labels=batch.labels)
    actual = patched(batch.ids, mask, ids, labels=batch.labels)
    assert_near(actual.logits, expected.logits)
    assert_near(actual.loss, expected.loss)
    assert "4-D" in patch_info(patched).reason


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_learned_bias_gets_its_gradient(reentrant):
    (stock, patched), batch = pair(), Batch([[1] * 6])
    enable_checkpointing(patched, reentrant)
    biases = [additive(batch.causal_4d()).requires_grad_() for _ in range(2)]
    patched(batch.ids, biases[0], labels=batch.labels).loss.backward()
    freely(stock, batch.ids, biases[1], labels=batch.labels).loss.backward()
    assert_near(biases[0].grad, biases[1].grad)


def test_padded_queries_that_a_mask_builder_opened_are_still_padding():
    (stock, patched), batch = pair(), Batch(LEFT)
    mask = batch.causal_4d()
    assert_as_alone(stock, patched, batch, patched(batch.ids, mask | ~mask.any(-1, keepdim=True), labels=batch.labels))
    assert patch_info(patched).path == "whole_stack"


def test_queries_that_see_nothing_under_a_custom_mask_stay_finite():
    (stock, patched), batch = pair(), Batch(LEFT)
    mask = batch.real[:, None, None] & batch.real[:, None, :, None]
    out = patched(batch.ids, additive(mask, -torch.inf), labels=batch.labels)
    assert_near(out.logits[batch.real], freely(stock, batch.ids, additive(mask)).logits[batch.real])
    assert all(grad.isfinite().all() for grad in gradients(patched, out.loss).values())


@pytest.mark.parametrize("path", PATHS)
def test_a_batch_of_padding_gives_zero_loss_and_reaches_every_weight(path):
    patched, batch = pair()[1], Batch([[0] * 4] * 2)
    out = patched(**batch.inputs(), **PATHS[path])
    assert out.loss == 0
    assert not out.logits.any()
    assert not any(grad.any() for grad in gradients(patched, out.loss).values())


@pytest.mark.parametrize("path", PATHS)
def test_nan_under_padding_reaches_nothing(path):
    (stock, patched), batch = pair(), Batch(LEFT)
    embeds = patched.model.embed_tokens(batch.ids).masked_fill(~batch.real[..., None], torch.nan)
    out = patched(inputs_embeds=embeds, attention_mask=batch.mask, labels=batch.labels, **PATHS[path])
    assert_as_alone(stock, patched, batch, out)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("return_dict", [False, True])
def test_hidden_states_keep_their_shapes(path, return_dict):
    (stock, patched), batch = pair(LlamaModel), Batch(RIGHT)
    options = {"output_hidden_states": True, "return_dict": return_dict, **PATHS[path]}
    actual, expected = (model(batch.ids, batch.mask, **options) for model in (patched, stock))
    assert (type(actual), len(actual)) == (type(expected), len(expected))
    for ours, theirs in zip((actual[0], *actual[-1]), (expected[0], *expected[-1]), strict=True):
        assert_near(ours, as_patched(theirs, batch))


def test_output_attentions_gives_real_weights():
    (stock, patched), batch = pair(), Batch(PACKED)
    out = patched(batch.ids, batch.segments, labels=batch.labels, output_attentions=True)
    expected = torch.zeros(2, 2, 4, 6, 6, device=DEVICE)
    for row, columns in batch.documents:
        span = slice(columns[0], columns[-1] + 1)
        expected[:, row, :, span, span] = torch.cat(
            stock(batch.ids[row, span][None], output_attentions=True).attentions
        )
    assert_near(torch.stack(out.attentions), expected)
    assert_as_alone(stock, patched, batch, out)


def test_bidirectional_attention_is_not_dropped():
    (stock, patched), batch = pair(), Batch(RIGHT)
    for layer in patched.model.layers:
        layer.self_attn.is_causal = False
    expected = freely(stock, batch.ids, additive(batch.real[:, None, None].expand(-1, 1, 6, -1))).logits
    assert_near(patched(batch.ids, batch.mask).logits[batch.real], expected[batch.real])


@pytest.mark.skipif(VERSION < (4, 36), reason="no attention dropout yet")
def test_attention_dropout_applies_in_training_only():
    (stock, patched), batch = pair(attention_dropout=0.5), Batch(RIGHT)
    assert not torch.allclose(patched(**batch.inputs()).loss, patched(**batch.inputs()).loss)
    assert_near(patched.eval()(**batch.inputs()).logits, alone(stock.eval(), batch)[0])


def test_every_projection_sees_real_tokens_only():
    with projected_rows() as rows:
        pair()[1](**Batch(RIGHT).inputs())
    assert set(rows) == {9}


@pytest.mark.parametrize("layers", [1, 6])
@pytest.mark.parametrize("marks", [*MARKS, "4-D"])
def test_one_host_sync_whatever_the_depth(layers, marks):
    patched, batch = pair(num_hidden_layers=layers)[1], Batch(PACKED)
    inputs = batch.inputs() | (
        MARKS[marks](batch) if marks in MARKS else {"attention_mask": additive(batch.causal_4d())}
    )
    with host_syncs() as syncs:
        patched(**inputs).loss.backward()
    assert len(syncs) == 1
    assert patch_info(patched).path == "whole_stack"


def test_the_layers_of_a_custom_loop_share_one_sync():
    counts = []
    for layers in (1, 6):
        patched, inputs = pair(OwnLoopForCausalLM, num_hidden_layers=layers)[1], Batch(RIGHT).inputs()
        with host_syncs() as syncs:
            patched(**inputs)
        counts.append(len(syncs))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_padded_prefix_mask_means_the_same_whatever_it_is_filled_with(fill):
    patched, batch = pair()[1], Batch([[0, 0, 1, 1, 1, 1]])
    sees = batch.causal_4d()
    sees[..., :4, :4] = True
    sees &= batch.real[:, None, None] & batch.real[:, None, :, None]
    ids = batch.mask.cumsum(1) - 1
    assert_near(*(patched(batch.ids, additive(sees, low), ids).logits for low in (fill, -torch.inf)))
