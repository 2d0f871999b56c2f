import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safeops.attention import _capped, varlen_attention
from safeops.padding import SequenceLayout
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.support import DEVICE, randn, tensor

HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # The interpreter has no bfloat16 arithmetic.
TOLERANCE = 2 * torch.finfo(HALF).eps


@pytest.fixture(autouse=True)
def _on_any_device(launches, monkeypatch):
    monkeypatch.setattr(_capped, "serves", lambda request: True)


def check(q_lengths, k_lengths, has_sinks=False, sizes=(16, 16), heads=(2, 1), **options):
    qkv = inputs(sum(q_lengths), sum(k_lengths), *heads, size=sizes[0], value_size=sizes[1], dtype=HALF)
    sinks = [randn(heads[0], grad=True)] * has_sinks
    options = {"softcap": 1.5, "sinks": sinks[0] if sinks else None, **options}
    out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), backend="sdpa", **options)
    assert_matches(out, oracle(*qkv, q_lengths, k_lengths, **options), qkv + sinks, TOLERANCE)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0, 0, 1, 35])), min_size=1, max_size=4),
    st.booleans(),
    st.none() | st.integers(1, 40),
    st.booleans(),
)
def test_each_sequence_as_if_alone(pairs, causal, window, has_sinks):
    check([new for new, _ in pairs], list(map(sum, pairs)), has_sinks, causal=causal, window=window)


@pytest.mark.parametrize(
    ("sizes", "heads"), [pytest.param((256, 256), (4, 2), marks=pytest.mark.slow), ((5, 24), (2, 2))]
)
def test_sizes_in_four_launches(sizes, heads, launches):
    check([19, 2], [19, 9], sizes=sizes, heads=heads, softcap=50.0)
    assert launches == ["_capped_forward", "_capped_grad_q", "_capped_grad_kv", "_capped_grad_kv"]


@pytest.mark.parametrize("has_sinks", [False, True])
def test_cross_attention_with_queries_that_have_no_keys(has_sinks):
    check([4, 0, 30, 5], [3, 30, 0, 7], has_sinks, causal=False, scale=0.7)


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_counts_holes(causal):
    mask = torch.rand(2, 30).to(DEVICE) < 0.7
    layout, options = SequenceLayout.from_mask(mask), {"causal": causal, "window": 5, "softcap": 1.5}
    qkv, lengths = inputs(layout.num_tokens, layout.num_tokens, 2, 1, size=16, dtype=HALF), list(layout.lengths)
    expected = oracle(*qkv, lengths, lengths, columns=mask.nonzero()[:, 1], **options)
    assert_matches(varlen_attention(*qkv, layout, backend="sdpa", **options), expected, qkv, TOLERANCE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy meets the NaN.
@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "gradient"])
def test_nan_stays_in_its_own_sequence(spoiled):
    def results(*tensors):
        qkv = [x.detach().requires_grad_() for x in tensors[:3]]
        out = varlen_attention(*qkv, layout_of([3, 2, 4]), softcap=1.5, backend="sdpa")
        return [torch.cat((x[:3], x[5:])) for x in (out, *torch.autograd.grad(out, qkv, tensors[3]))]

    tensors = [x.detach() for x in (*inputs(9, 9, 2, 1, size=16, dtype=HALF), randn(9, 2, 16).to(HALF))]
    expected = results(*tensors)
    tensors[spoiled][3:5] = torch.nan
    torch.testing.assert_close(results(*tensors), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_opcheck():
    from safeops_kernels.capped_attention import capped_attention

    tables = [tensor([0, 3], torch.int32), tensor([[0, 3]] * 3, torch.int32)] * 2
    arguments = (*inputs(3, 3, 2, 1, size=16, dtype=HALF), randn(2, grad=True), tables, 0.25, 2.0)
    assert set(torch.library.opcheck(capped_attention.registered, arguments).values()) == {"SUCCESS"}
