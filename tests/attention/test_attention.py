from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from safeops import InputError, UnsupportedError
from safeops.attention import _sdpa, varlen_attention
from safeops.padding import SequenceLayout
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.support import DEVICE, allocations, assert_near, host_syncs, randn, tensor

options = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "scale": st.sampled_from([None, 0.7]),
        "window": st.none() | st.integers(1, 9),
        "softcap": st.sampled_from([None, None, 1.5]),
    }
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.sampled_from([0, 0, 1, 6])), min_size=1, max_size=5),
    st.sampled_from([(4, 4), (4, 2), (3, 1)]),
    options,
    st.sampled_from([3, 512]),
)
def test_each_sequence_as_if_alone(pairs, heads, options, block):
    q_lengths, k_lengths = [new for new, _ in pairs], [new + old for new, old in pairs]
    qkv = inputs(sum(q_lengths), sum(k_lengths), *heads)
    with mock.patch.object(_sdpa, "BLOCK", block):
        out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), **options)
        assert_matches(out, oracle(*qkv, q_lengths, k_lengths, **options), qkv)


@given(st.integers(0, 99), options, st.sampled_from([2, 512]), st.sampled_from([3, 80]))
def test_a_window_counts_holes(seed, options, block, rows):
    mask = (torch.rand(rows, 9, generator=torch.Generator().manual_seed(seed)) < 0.7).to(DEVICE)
    layout = SequenceLayout.from_mask(mask)
    qkv, lengths = inputs(layout.num_tokens, layout.num_tokens), list(layout.lengths)
    with mock.patch.object(_sdpa, "BLOCK", block):
        out = varlen_attention(*qkv, layout, **options)
        assert_matches(out, oracle(*qkv, lengths, lengths, columns=mask.nonzero()[:, 1], **options), qkv)


def test_many_sequences_take_at_most_one_call_a_length_and_linear_memory():
    totals = []
    for count in (200, 2000):
        lengths = [1 + n % 5 for n in range(count)]
        qkv, layout = inputs(sum(lengths), sum(lengths)), layout_of(lengths)
        spy = mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
        with spy as sdpa, allocations() as sizes, host_syncs() as syncs:
            varlen_attention(*qkv, layout, backend="sdpa").sum().backward()
        assert (sdpa.call_count, syncs) == (5 if DEVICE.type == "cpu" else 1, [])
        totals.append(sum(sizes))
    assert totals[1] < 11 * totals[0]


@pytest.mark.parametrize("options", [{"window": 64}, {"softcap": 5.0}, {"dropout": 0.1}])
def test_a_long_sequence_keeps_no_square_for_the_backward(options):
    length, saved = 3000, []
    qkv = inputs(length, length, 1, 1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        varlen_attention(*qkv, layout_of([length]), **options)
    assert sum(saved) < length * length / 20


def test_a_checkpointed_layer_keeps_no_keys_for_its_blocks(monkeypatch):
    monkeypatch.setattr(_sdpa, "BLOCK", 2)
    (x, *_), storages = inputs(40, 40), []

    def layer(x):
        storages.append(StorageWeakRef((k := 2 * x).untyped_storage()))
        return varlen_attention(x, k, k, layout_of([40]), window=3)

    out = checkpoint(layer, x, use_reentrant=False)
    assert storages[0].expired()
    assert_matches(out, oracle(x, 2 * x, 2 * x, [40], [40], window=3), [x])


@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.parametrize("block", [16, 512])
def test_dropout_drops_weights_and_the_backward_agrees(softcap, block, monkeypatch):
    monkeypatch.setattr(_sdpa, "BLOCK", block)
    # With uniform scores and one-hot values, the output is the matrix of weights.
    zeros, v = torch.zeros(64, 1, 64, device=DEVICE), torch.eye(64, device=DEVICE)[:, None].requires_grad_()
    weights = varlen_attention(zeros, zeros, v, layout_of([64]), causal=False, dropout=0.25, softcap=softcap)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert weights.max().item() == pytest.approx(1 / 64 / 0.75)
    weights.sum().backward()
    assert_near(v.grad[:, 0, 0], weights.sum(0)[0])


def test_autocast_unifies_dtypes():
    q, k, v = inputs(9, 9)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = varlen_attention(q, k, v.bfloat16(), layout_of([4, 5]))
    assert out.dtype == torch.bfloat16
    assert_near(out, oracle(q, k, v, [4, 5], [4, 5]), 2**-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": randn(1, 5, 4, 8)}, "tokens, heads"),
        ({"q": randn(6, 4, 8)}, "6 tokens"),
        ({"q": randn(5, 3, 8)}, "divides"),
        ({"v": randn(5, 1, 8)}, "tokens and heads of k"),
        ({"k": randn(5, 2, 4)}, "head size of q"),
        ({"sinks": randn(2)}, "each query head"),
        ({"sinks": tensor([0, 1, 2, 3])}, "floating logit"),
        ({"sinks": 0.5}, "sinks"),
        ({"v": randn(5, 2, 8).half()}, "one floating dtype"),
        ({"layout": tensor([0, 5])}, "from_cu_seqlens"),
        ({"key_layout": layout_of([5])}, "2 sequences"),
        ({"key_layout": layout_of([1, 4])}, "2 queries but only 1"),
        ({"window": 0}, "window"),
        ({"dropout": 1.0}, "dropout"),
        ({"softcap": -1.0}, "softcap"),
        ({"scale": float("nan")}, "scale"),
        ({"backend": "flash"}, "backend"),
    ],
)
def test_bad_input(change, message):
    arguments = {**dict(zip("qkv", inputs(5, 5), strict=True)), "layout": layout_of([2, 3])}
    with pytest.raises(InputError, match=message):
        varlen_attention(**arguments | change)


@pytest.mark.parametrize("backend", ["flash_attn", "varlen"])
def test_a_forced_back_end_that_cannot_run(backend):
    with pytest.raises(UnsupportedError, match=backend):
        varlen_attention(*inputs(5, 5), layout_of([5]), backend=backend)


def test_offsets_that_end_short_of_a_buffer_get_advice_that_works():
    x, offsets = randn(12, 2, 8), [0, 3, 8]
    with pytest.raises(InputError, match="append its end, 12, to cu_seqlens"):
        varlen_attention(x, x, x, SequenceLayout.from_cu_seqlens(tensor(offsets)))
    whole = varlen_attention(x, x, x, SequenceLayout.from_cu_seqlens(tensor([*offsets, 12])))
    assert_near(whole[:8], varlen_attention(x[:8], x[:8], x[:8], SequenceLayout.from_cu_seqlens(tensor(offsets))))
