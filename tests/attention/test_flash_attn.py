"""Calls to flash-attn, bound to the signatures in its source, over a stand-in for its kernel."""

import dataclasses
import sys
import types

import pytest
import torch

from safeops import UnsupportedError
from safeops.attention import _dispatch, _flash_attn, varlen_attention
from tests import flash_attn_source
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.attention.test_gpu_backends import HALF, LENGTHS, OPTIONS, run
from tests.support import assert_near, randn
from tools import simcuda

pytestmark = pytest.mark.simulated


def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size, **given):
    """FlashAttention as documented: query i sees keys i - left to i + right, aligned bottom-right."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert all(x.stride(-1) == 1 and x.dtype == torch.bfloat16 for x in (q, k, v))
    lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max_seqlen_q, max_seqlen_k) == tuple(map(max, lengths))
    left, right = (-1 if side is None else side for side in window_size)
    assert causal or right in (0, left)
    options = {"scale": given["softmax_scale"], "window": None if left < 0 else left + 1, "softcap": given["softcap"]}
    return oracle(q, k, v, *lengths, causal=causal or right == 0, **options).to(q.dtype)


def with_log_sum_exp(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **given):
    """torch's copy of FlashAttention 2, which saves and returns the same tensors."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    options = {"scale": given["softmax_scale"], "window_size": (-1, 0), "return_aux": AuxRequest(lse=True)}
    return varlen_attn(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, enable_gqa=True, **options)


@pytest.fixture
def install(monkeypatch):
    """Makes these releases importable, and returns a list of their calls."""

    def install(*releases, number="2.8.3", beta=43, function=None):
        calls = []
        monkeypatch.setattr(_flash_attn, "_number_of_version_4", lambda: f"4.0.0b{beta}")
        for release in releases:

            def body(release=release, **given):
                calls.append((release, given))
                if given.get("return_attn_probs") or given.get("return_lse"):
                    return with_log_sum_exp(**given)
                return (kernel(**given), None) if "return_lse" in given else kernel(**given)

            own = function or flash_attn_source.varlen_function(release, body)
            module = types.SimpleNamespace(flash_attn_varlen_func=own, __version__=number)
            monkeypatch.setitem(sys.modules, _flash_attn._MODULES[int(str(release)[0])], module)
        _flash_attn._installed.cache_clear()
        return calls

    yield install
    _flash_attn._installed.cache_clear()


@pytest.mark.parametrize("release", [2, 3, 4, "2.6.3", "3 at tag 2.7.4", "4.0.0b24"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_calls_fit_the_signatures(release, options, install):
    calls = install(release)
    out, expected, _ = run("flash_attn", *LENGTHS["ragged"], **options)
    assert_near(out, expected, 2**-8)
    assert len(calls) == 1


@pytest.mark.parametrize("release", [2, 4, "2.6.3", "4.0.0b24"])
def test_sinks_and_narrow_values(release, install):
    calls, (q_lengths, k_lengths) = install(release), LENGTHS["ragged"]
    qkv, sinks = inputs(15, 27, size=16, value_size=8, dtype=torch.bfloat16), randn(4, grad=True)
    out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), sinks=sinks)
    assert_matches(out, oracle(*qkv, q_lengths, k_lengths, sinks=sinks), [*qkv, sinks], 2**-6)
    assert len(calls) == 1


def test_dropout_goes_to_the_version_that_has_it(install):
    calls = install(3, 2, 4)
    varlen_attention(*inputs(4, 4, dtype=torch.bfloat16), layout_of([1, 3]), dropout=0.1)
    assert [(version, given["dropout_p"]) for version, given in calls] == [(2, 0.1)]


@pytest.mark.parametrize(
    ("versions", "change", "chosen"),
    [
        ((2,), {}, "flash_attn"),
        ((), {}, "varlen"),
        ((), {"window": 4}, "varlen"),
        ((), {"dropout": 0.1}, "sdpa"),
        ((), {"softcap": 30.0}, "sdpa"),
        ((3, 4), {"dropout": 0.1}, "sdpa"),
        ((4,), {"head_size": 256}, "flash_attn"),
        ((2,), {"dropout": 0.1, "softcap": 30.0}, "sdpa"),
        ((2,), {"has_sinks": True, "softcap": 30.0}, "flash_attn"),
        ((2,), {"has_sinks": True, "dropout": 0.1}, "sdpa"),
        ((3,), {"has_sinks": True}, "varlen"),
        ((2,), {"dtype": torch.float32}, "sdpa"),
        ((2,), {"head_size": 320}, "sdpa"),
        ((2,), {"window": 4, "window_spans_holes": True}, "sdpa"),
        ((2,), {"query_elements": 2**31}, "sdpa"),
        ((2,), {"is_rectangular": True}, "sdpa"),
        ((3,), {"is_rectangular": True}, "flash_attn"),
        (("3 at tag 2.6.3",), {}, "varlen"),
        (("3 at tag 2.6.3", 2), {}, "flash_attn"),
    ],
)
def test_auto_passes_over_what_cannot_honour_the_request(versions, change, chosen, install):
    install(*versions)
    assert _dispatch.choose("auto", dataclasses.replace(HALF, **change))[0] == chosen


@pytest.mark.parametrize("number", ["2.3.6", "2.5.9.post1", "2.6.0", "2.6.1+cu123"])
def test_an_old_release_is_passed_over_by_name(number, install):
    from safeops.llama import patch_flash_attn, patch_info
    from tests.llama.models import LEFT, Batch, build

    calls = install(2, number=number)
    model = patch_flash_attn(build().bfloat16())
    model(**Batch(LEFT).inputs())
    assert (patch_info(model).backend, calls) == ("varlen", [])
    assert f"flash-attn {number} is too old" in patch_info(model).passed_over["flash_attn"]
    with pytest.raises(UnsupportedError, match=r"2\.6\.3 or later"):
        patch_flash_attn(model, backend="flash_attn")


@pytest.mark.parametrize(("beta", "chosen"), [(4, "varlen"), (23, "varlen"), (24, "flash_attn")])
def test_a_beta_of_version_4_whose_backward_would_assert_is_passed_over(beta, chosen, install):
    install(4, number="0.0.0", beta=beta)
    name, passed_over = _dispatch.choose("auto", HALF)
    assert name == chosen
    assert chosen == "flash_attn" or "4.0.0b24 or later" in passed_over["flash_attn"]


def test_version_4_takes_wide_heads_only_on_hopper(install):
    install(4)
    with simcuda.capability(10, 0):
        assert "up to 128" in _flash_attn.why_not(dataclasses.replace(HALF, head_size=256))


def test_a_required_argument_that_is_unknown_passes_the_release_over(install):
    install(3, function=lambda q, k, v, page_size, softcap=0.0: None)
    assert "requires page_size" in _flash_attn.why_not(HALF)


def test_a_deterministic_run_at_head_size_256_passes_over_flash_attn_3(install, monkeypatch):
    install(3)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in _flash_attn.why_not(dataclasses.replace(HALF, head_size=256))
    assert _flash_attn.why_not(HALF) is None
