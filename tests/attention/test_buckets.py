"""Padded buckets, which a GPU gets. Here they are forced on any device."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops.attention import _buckets, _sdpa, varlen_attention
from safeops.padding import SequenceLayout
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.attention.test_attention import options
from tests.support import DEVICE


def padded(calls, block):
    def arrange(queries, keys, request):
        with mock.patch.object(_buckets, "_WORTH_A_CALL", 1):
            return _buckets.arrange(queries, keys, calls)

    return mock.patch.multiple(_sdpa, _buckets=arrange, BLOCK=block)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.sampled_from([0, 0, 1, 6])), min_size=1, max_size=7),
    options,
    st.integers(1, 3),
    st.sampled_from([3, 512]),
)
def test_each_sequence_as_if_alone(pairs, options, calls, block):
    q_lengths, k_lengths = [new for new, _ in pairs], [new + old for new, old in pairs]
    qkv = inputs(sum(q_lengths), sum(k_lengths))
    with padded(calls, block):
        out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), **options)
        assert_matches(out, oracle(*qkv, q_lengths, k_lengths, **options), qkv)


@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=1, max_size=6),
    st.sampled_from([None, 1.5]),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([3, 512]),
)
def test_cross_attention_takes_more_queries_than_keys(pairs, softcap, calls, block):
    q_lengths, k_lengths = map(list, zip(*pairs, strict=True))
    qkv, options = inputs(sum(q_lengths), sum(k_lengths)), {"causal": False, "softcap": softcap}
    with padded(calls, block):
        out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), **options)
        assert_matches(out, oracle(*qkv, q_lengths, k_lengths, **options), qkv)


@given(st.integers(0, 99), options, st.sampled_from([2, 512]))
def test_a_window_counts_holes(seed, options, block):
    mask = (torch.rand(6, 9, generator=torch.Generator().manual_seed(seed)) < 0.7).to(DEVICE)
    layout = SequenceLayout.from_mask(mask)
    qkv, lengths = inputs(layout.num_tokens, layout.num_tokens), list(layout.lengths)
    with padded(2, block):
        out = varlen_attention(*qkv, layout, **options)
        assert_matches(out, oracle(*qkv, lengths, lengths, columns=mask.nonzero()[:, 1], **options), qkv)


@pytest.mark.parametrize(
    ("lengths", "pasts", "most_buckets"),
    [
        (list(range(10, 810, 20)), 0, 2),
        ([30_000] + [1, 2] * 5000, 0, 2),
        ([2**n for n in range(14) for _ in range(2 ** (13 - n))], 0, 7),
        ([4000, 1] * 20 + [2] * 500, [0, 4000] * 20 + [1] * 500, 3),
    ],
    ids=["ragged", "one giant", "every scale", "long pasts beside long queries"],
)
def test_padding_at_most_doubles_the_tokens(lengths, pasts, most_buckets):
    queries, keys = layout_of(lengths), layout_of(np.add(lengths, pasts).tolist())
    found = _buckets.arrange(queries, keys, calls=2)
    assert sum(slots.size for slots in found.slots) <= 2 * (queries.num_tokens + keys.num_tokens) + 4096
    assert len(found.shapes) <= most_buckets
