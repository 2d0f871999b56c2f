"""The GPU back ends: for real on a GPU, and elsewhere through their real Python over a stand-in kernel."""

import dataclasses

import pytest
import torch

from safeops.attention import _dispatch, _flash_attn, _request, _varlen, varlen_attention
from safeops.attention._request import Request
from tests import flash_attn_source
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.support import DEVICE, assert_near

HALF = Request(device=DEVICE, dtype=torch.bfloat16, head_size=64)
OPTIONS = [
    {},
    {"causal": False},
    {"window": 3},
    {"window": 3, "causal": False},
    {"scale": 0.3},
    {"softcap": 2.0},
]
Q_LENGTHS, K_LENGTHS = [5, 0, 1, 9, 0], [5, 0, 7, 12, 3]
without_gpu = pytest.mark.skipif(DEVICE.type == "cuda", reason="the real kernels run instead")


def run(backend, options):
    qkv = inputs(sum(Q_LENGTHS), sum(K_LENGTHS), size=64, dtype=torch.bfloat16)
    if reason := _dispatch._BACKENDS[backend].why_not(dataclasses.replace(HALF, **options)):
        pytest.skip(reason)
    out = varlen_attention(*qkv, layout_of(Q_LENGTHS), key_layout=layout_of(K_LENGTHS), backend=backend, **options)
    return out, oracle(*qkv, Q_LENGTHS, K_LENGTHS, **options), qkv


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("backend", ["flash_attn", "varlen", "sdpa"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_on_a_gpu(backend, options):
    assert_matches(*run(backend, options), tolerance=2**-6)


def flash_kernel(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, left, right, softcap=0.0):
    """FlashAttention as documented: query i sees keys i - left to i + right, aligned bottom-right."""
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert all(x.stride(-1) == 1 and x.dtype == torch.bfloat16 for x in (q, k, v))
    lengths = cu_q.diff().tolist(), cu_k.diff().tolist()
    assert (max_q, max_k) == tuple(map(max, lengths))
    left, right = (-1 if side is None else side for side in (left, right))
    assert causal or right in (0, left)
    window = None if left < 0 else left + 1
    return oracle(q, k, v, *lengths, causal=causal or right == 0, scale=scale, window=window, softcap=softcap).to(
        q.dtype
    )


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(_request, "gpu_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True, raising=False)


def install_flash_attn(monkeypatch, *versions):
    calls = []

    def function(version):
        def body(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **given):
            calls.append((version, given))
            sizes = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
            rest = (given["causal"], given["softmax_scale"], *given["window_size"], given["softcap"])
            out = flash_kernel(q, k, v, *sizes, *rest)
            return (out, None) if version == 4 else out

        return flash_attn_source.varlen_function(version, body)

    installed = {version: function(version) for version in versions}
    monkeypatch.setattr(_flash_attn, "_installed", lambda: installed)
    return calls


@without_gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("version", [2, 3, 4])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_calls_fit_flash_attns_signatures(version, options, monkeypatch):
    calls = install_flash_attn(monkeypatch, version)
    out, expected, _ = run("flash_attn", options)
    assert_near(out, expected, 2**-8)
    assert len(calls) == 1


@without_gpu
@pytest.mark.usefixtures("hopper")
def test_dropout_goes_to_the_version_that_has_it(monkeypatch):
    calls = install_flash_attn(monkeypatch, 3, 2, 4)
    varlen_attention(*inputs(4, 4, dtype=torch.bfloat16), layout_of([4]), dropout=0.1)
    assert [(version, given["dropout_p"]) for version, given in calls] == [(2, 0.1)]


@without_gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_calls_fit_torchs_varlen_attn(options):
    if _varlen.why_missing():
        pytest.skip(_varlen.why_missing())

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **named):
        window = named.get("window_size_left"), named.get("window_size_right")
        out = flash_kernel(q, k, v, cu_q, cu_k, max_q, max_k, causal, scale, *window)
        return out, *(torch.empty(1) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        out, expected, _ = run("varlen", options)
    assert_near(out, expected, 2**-8)


@without_gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs varlen_attn with windows")
@pytest.mark.parametrize(
    ("versions", "change", "chosen"),
    [
        ((2,), {}, "flash_attn"),
        ((), {}, "varlen"),
        ((), {"window": 4}, "varlen"),
        ((), {"dropout": 0.1}, "sdpa"),
        ((), {"softcap": 30.0}, "sdpa"),
        ((3, 4), {"dropout": 0.1}, "sdpa"),
        ((4,), {"head_size": 256}, "varlen"),
        ((2,), {"dropout": 0.1, "softcap": 30.0}, "sdpa"),
        ((2,), {"dtype": torch.float32}, "sdpa"),
        ((2,), {"head_size": 320}, "sdpa"),
        ((2,), {"window": 4, "window_spans_holes": True}, "sdpa"),
        ((2,), {"query_elements": 2**31}, "sdpa"),
    ],
)
def test_auto_passes_over_what_cannot_honour_the_request(versions, change, chosen, monkeypatch):
    install_flash_attn(monkeypatch, *versions)
    assert _dispatch.choose("auto", dataclasses.replace(HALF, **change))[0] == chosen


def test_a_t4_gets_sdpa(monkeypatch):
    monkeypatch.setattr(_request, "gpu_capability", lambda device: (7, 5))
    name, passed_over = _dispatch.choose("auto", HALF)
    assert name == "sdpa"
    assert "Ampere" in passed_over["varlen"]


@without_gpu
@pytest.mark.usefixtures("hopper")
def test_a_deterministic_run_at_head_size_256_passes_over_flash_attn_3(monkeypatch):
    install_flash_attn(monkeypatch, 3)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in _flash_attn.why_not(dataclasses.replace(HALF, head_size=256))
    assert _flash_attn.why_not(HALF) is None
