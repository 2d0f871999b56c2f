"""The stand-ins for fused attention choose, refuse and compute as the real kernels do."""

import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.support import assert_near, randn, tensor
from tools import simcuda

attention = pytest.importorskip("torch.nn.attention")
varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
pytestmark = pytest.mark.simulated

BACKENDS = {
    "cudnn": attention.SDPBackend.CUDNN_ATTENTION,
    "flash": attention.SDPBackend.FLASH_ATTENTION,
    "efficient": attention.SDPBackend.EFFICIENT_ATTENTION,
    "math": attention.SDPBackend.MATH,
}


def only(*names, **options):
    return attention.sdpa_kernel([BACKENDS[name] for name in names], **options)


@pytest.mark.parametrize(
    ("capability", "dtype", "kv_heads", "masked", "allowed", "expected"),
    [
        (9, torch.bfloat16, 2, True, BACKENDS, "cudnn"),
        (9, torch.bfloat16, 2, False, ["flash", "efficient", "math"], "flash"),
        (9, torch.bfloat16, 4, True, ["flash", "efficient", "math"], "efficient"),
        (9, torch.bfloat16, 2, True, ["flash", "efficient", "math"], "math"),
        (9, torch.float32, 4, False, BACKENDS, "efficient"),
        (9, torch.float64, 4, False, BACKENDS, "math"),
        (8, torch.float16, 4, False, BACKENDS, "flash"),
        (7, torch.float16, 4, False, BACKENDS, "efficient"),
        (7, torch.bfloat16, 4, False, BACKENDS, "math"),
    ],
)
def test_every_way_of_asking_names_the_back_end_that_runs(capability, dtype, kv_heads, masked, allowed, expected):
    q, k = randn(2, 4, 5, 16, dtype=dtype), randn(2, kv_heads, 5, 16, dtype=dtype)
    mask = randn(2, 1, 5, 5) > 0 if masked else None
    with simcuda.capability(capability, 0), only(*allowed), simcuda.counting() as counts:
        sdpa(q, k, k, mask, enable_gqa=True)
        assert torch._fused_sdp_choice(q, k, k, mask, enable_gqa=True) == BACKENDS[expected].value
        params = torch.backends.cuda.SDPAParams(q, k, k, mask, 0.0, False, True)
        usable = [
            name for name in list(BACKENDS)[:3] if getattr(torch.backends.cuda, f"can_use_{name}_attention")(params)
        ]
    assert {name: n for name, n in counts.events.items() if name.startswith("sdpa")} == {f"sdpa {expected}": 1}
    assert expected in (usable or ["math"])
    assert set(usable) <= set(allowed)


def test_a_priority_is_honoured_and_no_kernel_is_an_error():
    q = randn(1, 1, 3, 8, dtype=torch.float16)
    with only("efficient", "cudnn", set_priority=True), simcuda.counting() as counts:
        sdpa(q, q, q)
    assert counts.events == {"sdpa efficient": 1, "op sdpa": 1}
    with only("flash"), pytest.raises(RuntimeError, match="No available kernel"):
        sdpa(q.float(), q.float(), q.float())


def test_distinct_problems_are_kept():
    with simcuda.counting() as counts:
        for length in (3, 4, 3):
            sdpa(*[randn(1, 1, length, 8, dtype=torch.float16)] * 3)
    assert {name: len(problems) for name, problems in counts.sdpa_problems.items()} == {"cudnn": 2}


def with_gradients(function, inputs):
    out = function(*inputs)
    return [out, *torch.autograd.grad(out.square().sum(), inputs)]


def assert_as_the_cpu(function, reference, inputs, tolerance):
    expected = with_gradients(reference, [x.detach().cpu().double().requires_grad_() for x in inputs])
    for actual, wanted in zip(with_gradients(function, inputs), expected, strict=True):
        assert_near(actual.cpu(), wanted, tolerance)


@pytest.mark.parametrize("backend", ["cudnn", "flash"])
def test_grouped_causal_attention(backend):
    def attend(*qkv):
        with only(backend if qkv[0].is_cuda else "math"):
            return sdpa(*qkv, is_causal=True, scale=0.3, enable_gqa=True)

    inputs = [randn(2, heads, 5, 16, dtype=torch.float16, grad=True) for heads in (4, 2, 2)]
    assert_as_the_cpu(attend, attend, inputs, 2e-3)


def test_a_learned_bias():
    inputs = [randn(*shape, grad=True) for shape in ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), (1, 3, 5, 7))]
    with simcuda.counting() as counts:
        assert_as_the_cpu(sdpa, sdpa, inputs, 1e-5)
    assert counts.events["sdpa efficient"] == 1


@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])
def test_backward_draws_the_forwards_dropout(backend):
    q, v = randn(1, 1, 8, 8, dtype=torch.float16), torch.eye(8).to("cuda", torch.float16)[None, None].requires_grad_()
    with only(backend):
        weights = sdpa(q, q, v, dropout_p=0.5)
    assert 16 < (weights == 0).sum() < 48
    assert torch.equal(torch.autograd.grad(weights, v, v)[0], weights.mT)


def bounds(lengths):
    return tensor([0, *itertools.accumulate(lengths)], torch.int32)


def flash(q, k, v, queries, keys, **options):
    return varlen_attn(q, k, v, bounds(queries), bounds(keys), max(queries), max(keys), enable_gqa=True, **options)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (1, 1)])
def test_flash_gives_each_sequence_as_if_alone(window):
    queries, keys = [3, 0, 1, 3, 5], [3, 2, 6, 3, 7]
    before, after = (99 if size < 0 else size for size in window)

    def alone(q, k, v):
        outputs = []
        for own in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
            past = len(own[1]) - len(own[0])
            mask = torch.ones(len(own[0]), len(own[1]), dtype=torch.bool).tril(past + after).triu(past - before)
            outputs.append(sdpa(*(x.transpose(0, 1) for x in own), mask, enable_gqa=True).transpose(0, 1))
        return torch.cat(outputs)

    inputs = [randn(sum(lengths), heads, 8, grad=True) for lengths, heads in ((queries, 4), (keys, 2), (keys, 2))]
    with simcuda.flash_in_float32():
        assert_as_the_cpu(lambda *qkv: flash(*qkv, queries, keys, window_size=window), alone, inputs, 1e-5)


def test_what_flash_refuses():
    def call(lengths, heads=2, size=8, dtype=torch.float16):
        q, k = (randn(sum(lengths), count, size, dtype=dtype) for count in (heads, 2))
        return flash(q, k, k, lengths, lengths)

    assert call([1, 0, 1]).isfinite().all()
    assert call([1] * 65535, heads=4).isfinite().all()
    for arguments, message in (
        ({"lengths": [2], "dtype": torch.float32}, "fp16 and bf16"),
        ({"lengths": [2], "size": 12}, "multiple of 8"),
        ({"lengths": [1, 0, 1], "heads": 4}, "shape .* is invalid"),
        ({"lengths": [1] * 65536}, "invalid configuration"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call(**arguments)
    with simcuda.capability(7, 5), pytest.raises(RuntimeError, match="Ampere"):
        call([2])
    q = randn(4, 2, 8, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        flash(q, q, q, [5], [4])
