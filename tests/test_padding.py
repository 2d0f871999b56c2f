import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safeops import InputError, MaskError, PositionError, UnsupportedError
from safeops.padding import SequenceLayout, index_first_axis, pad_input, unpad_input
from tests import flash_attn_source
from tests.support import DEVICE, allocations, host_syncs, randn, tensor

INF = torch.inf
LOW = torch.finfo(torch.float32).min
slots = st.integers(1, 6).flatmap(
    lambda length: st.lists(st.lists(st.integers(0, 2), min_size=length, max_size=length), min_size=1, max_size=4)
)


@given(slots, st.booleans())
def test_same_results_as_flash_attn(kinds, with_unused):
    theirs, kinds = flash_attn_source.bert_padding(), tensor(kinds)
    mask, unused = (kinds == 1).int(), (kinds == 2).int() if with_unused else None
    mask[0, 0] = 1  # flash-attn fails on an empty batch.
    if with_unused:
        unused[0, 0] = 0
    x = randn(*mask.shape, 2, 3, grad=True)
    results = []
    for unpad, pad in ((unpad_input, pad_input), (theirs.unpad_input, theirs.pad_input)):
        out = unpad(x, mask, unused)
        padded = pad(out[0], out[1], *mask.shape)
        results.append((*out, padded, *torch.autograd.grad(padded.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_flash_attn_asks_for_rows_in_the_square_of_the_length():
    additive = torch.full((8, 8), LOW).triu(1).expand(2, 1, 8, 8)
    assert len(additive.flatten().nonzero()) == 2 * 8 * 7 // 2
    with pytest.raises(RuntimeError, match="out of bounds"):
        flash_attn_source.bert_padding().unpad_input(torch.ones(2, 8, 4), additive)


def test_the_253_gib_call_is_refused_before_anything_is_allocated():
    qkv = torch.empty(1, dtype=torch.float16, device=DEVICE).expand(16, 853, 12288)
    mask = torch.empty(1, device=DEVICE).expand(16, 1, 853, 853)
    with allocations() as sizes, pytest.raises(MaskError, match=r"\(16, 1, 853, 853\)[\s\S]*\(16, 853\)"):
        unpad_input(qkv, mask)
    assert sizes == []


@pytest.mark.parametrize("mask", [torch.ones(2, 4), torch.ones(1, 3), torch.ones(3), torch.ones(2, 3, 3), [[1]], None])
def test_a_mask_that_does_not_fit(mask):
    with pytest.raises(MaskError):
        unpad_input(randn(2, 3, 4), mask)


def test_unused_slots_may_not_hold_tokens():
    with pytest.raises(MaskError, match="both mark row 0, column 1"):
        unpad_input(randn(1, 3, 4), tensor([[1, 1, 0]]), tensor([[0, 1, 1]]))


def test_a_segment_mask_gives_a_sequence_for_each_document():
    _, _, offsets, longest, used = unpad_input(randn(1, 6, 4), tensor([[1, 1, 2, 2, 2, 0]]))
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [2, 3])


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 6], "6 at index 1"), ([-1, 0], "-1 at index 0"), ([0.0, 1.0], "integers"), ([[0, 1]], "1-D")],
)
def test_bad_indices(indices, message):
    with pytest.raises(InputError, match=message):
        index_first_axis(randn(6, 4), tensor(indices))
    with pytest.raises(InputError, match=message):
        pad_input(randn(2, 4), tensor(indices), 2, 3)


@pytest.mark.parametrize(
    ("indices", "batch", "message"),
    [([1, 1], 2, "more than once"), ([1], 2, "2 rows"), ([0, 1], -2, "batch")],
)
def test_pad_refuses_what_would_lose_a_token(indices, batch, message):
    with pytest.raises(InputError, match=message):
        pad_input(randn(2, 4), tensor(indices), batch, 3)


def test_gradients_of_a_repeated_row_add_up():
    x = randn(3, 2, grad=True)
    index_first_axis(x, tensor([2, 0, 2], torch.int32)).sum().backward()
    assert x.grad[:, 0].tolist() == [1, 0, 2]


def test_a_forced_back_end_that_cannot_run():
    with pytest.raises(UnsupportedError):
        index_first_axis(torch.empty(2, 2, device="meta"), torch.tensor([0]), backend="kernel")
    with pytest.raises(InputError, match="backend"):
        index_first_axis(randn(2, 2), tensor([0]), backend="triton")


@pytest.mark.parametrize(
    ("mask", "positions", "lengths"),
    [
        ([[True, False, True], [False, False, False]], None, (2, 0)),
        ([[0.0, 1.0, 1.0]], None, (2,)),
        ([[0.0, 0.0, -INF], [LOW, LOW, 0.0], [LOW, -INF, LOW]], None, (2, 1, 0)),
        ([[1, 1, 2, 2, 2, 0], [0, 1, 0, 1, 2, 3]], None, (2, 3, 2, 1, 1)),
        ([[1, 1, 2, 2]], [[0, 1, 2, 3]], (2, 2)),
        ([[1] * 5, [1] * 5], [[0, 1, 0, 0, 1]], (2, 1, 2, 2, 1, 2)),
        ([[1] * 5], [[2, 3, 4, 2, 3]], (3, 2)),
        ([[1] * 5], [[0, 5, 5, 9, 10]], (5,)),
        ([[0, 0, 1, 1, 0]], [[1, 1, 0, 1, 0]], (2,)),
    ],
)
def test_layout_from_mask(mask, positions, lengths):
    layout = SequenceLayout.from_mask(tensor(mask), positions and tensor(positions))
    assert layout.lengths == lengths
    assert layout.cu_seqlens.diff().tolist() == list(lengths)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1.0, torch.nan]], "nan at row 0, column 1"),
        ([[1.0, 0.5]], "0.5"),
        ([[0.0, -1e4]], "-10000"),
        ([[1.0, -INF]], "1.0"),
        ([[1.0, 2.0]], "integer dtype"),
        ([[0.0, 0.0]], "all 0"),
        ([[1, -1]], "-1"),
        ([[2, 2]], "2 at row 0, column 0"),
        ([[1, 3]], "3"),
        ([[1, 2, 1]], "1 at row 0, column 2"),
        ([1, 1], "shape"),
        ([[[[True, True], [True, True]]]], "not causal"),
    ],
)
def test_masks_that_are_refused(mask, message):
    with pytest.raises(MaskError, match=message):
        SequenceLayout.from_mask(tensor(mask))


@pytest.mark.parametrize("positions", [[[0.0, 1.0]], [0, 1], [[0, 1, 2]]])
def test_position_ids_that_do_not_fit(positions):
    with pytest.raises(PositionError):
        SequenceLayout.from_mask(tensor([[1, 1]]), tensor(positions))


@pytest.mark.parametrize("offsets", [[1, 3], [0, 3, 2], [0, 2**31], [[0, 1]], [0.0, 1.0]])
def test_bad_cu_seqlens(offsets):
    with pytest.raises(MaskError):
        SequenceLayout.from_cu_seqlens(tensor(offsets))


def test_a_layout_is_checked_once_and_cannot_be_edited():
    mask, x = tensor([[True, True, False]]), randn(1, 3, 2, grad=True)
    with host_syncs() as syncs:
        layout = SequenceLayout.from_mask(mask, tensor([[0, 0, 0]]))
        layout.pad(layout.unpad(x))
    assert len(syncs) == 1
    with torch.inference_mode():  # What it caches here must still serve autograd.
        layout = SequenceLayout.from_mask(mask, tensor([[0, 0, 0]]))
        layout.pad(layout.unpad(x))
    for exposed in (mask, layout.indices, layout.cu_seqlens):
        exposed.zero_()
    assert layout.cu_seqlens.tolist() == pickle.loads(pickle.dumps(layout)).cu_seqlens.tolist() == [0, 1, 2]
    layout.pad(layout.unpad(x)).sum().backward()
    assert x.grad[0, :, 0].tolist() == [1, 1, 0]
    for method in (layout.pad, layout.unpad):
        with pytest.raises(InputError, match="layout needs"):
            method(randn(3, 3))
