"""The fused back ends on a GPU, real or simulated."""

import dataclasses

import pytest
import torch

from safeops.attention import _dispatch, varlen_attention
from safeops.attention._request import Request
from tests.attention.oracle import assert_matches, inputs, layout_of, oracle
from tests.support import DEVICE, allocations
from tools import simcuda

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, real or simulated")

HALF = Request(device=DEVICE, dtype=torch.bfloat16, head_size=64)
OPTIONS = [{}, {"causal": False}, {"window": 3}, {"window": 3, "causal": False}, {"scale": 0.3}, {"softcap": 2.0}]
LENGTHS = {
    "ragged": ([5, 0, 1, 9, 0], [5, 0, 7, 12, 3]),
    "one query or none": ([1, 0, 1], [4, 2, 1]),
    "one length": ([6, 6], [6, 6]),
}
backends = pytest.mark.parametrize("backend", ["flash_attn", "varlen", "sdpa"])


def skip_unless_it_runs(backend, **options):
    if reason := _dispatch._BACKENDS[backend].why_not(dataclasses.replace(HALF, **options)):
        pytest.skip(reason)


def run(backend, q_lengths, k_lengths, **options):
    qkv = inputs(sum(q_lengths), sum(k_lengths), size=64, dtype=torch.bfloat16)
    out = varlen_attention(*qkv, layout_of(q_lengths), key_layout=layout_of(k_lengths), backend=backend, **options)
    return out, oracle(*qkv, q_lengths, k_lengths, **options), qkv


@backends
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_sequence_as_if_alone(backend, lengths, options):
    skip_unless_it_runs(backend, **options)
    assert_matches(*run(backend, *LENGTHS[lengths], **options), tolerance=2**-6)


@backends
@pytest.mark.parametrize(
    "lengths", [[2] * 70_000, [1, 2] * 35_000, [0] * 66_000 + [2, 1]], ids=["even", "odd", "empty"]
)
def test_more_sequences_than_a_grid_has_room_for(backend, lengths):
    skip_unless_it_runs(backend)
    q, k, v = qkv = inputs(sum(lengths), sum(lengths), 2, 1, dtype=torch.bfloat16)
    layout = layout_of(lengths)
    # A token sees itself and, if it is its sequence's second, the one before.
    is_first = torch.isin(torch.arange(len(q), device=DEVICE), layout.cu_seqlens)
    keys, values = (torch.stack((x.roll(1, 0), x), -2).double() for x in (k, v))
    scores = (q.double()[:, :, None] * keys).sum(-1) * 8**-0.5
    hidden = torch.stack((is_first, torch.zeros_like(is_first)), 1)[:, None]
    expected = (scores.masked_fill(hidden, -torch.inf).softmax(-1)[..., None] * values).sum(-2)
    assert_matches(varlen_attention(*qkv, layout, backend=backend), expected, qkv, 2**-6)


@backends
def test_cross_attention_with_more_queries_than_keys(backend):
    skip_unless_it_runs(backend)
    assert_matches(*run(backend, [4, 0, 3, 5], [3, 2, 0, 7], causal=False), tolerance=2**-6)


def counted(lengths, backend="auto", **options):
    qkv, layout = inputs(sum(lengths), sum(lengths), size=64, dtype=torch.bfloat16), layout_of(lengths)
    with simcuda.counting() as counts:
        varlen_attention(*qkv, layout, backend=backend, **options)
    return counts


@pytest.mark.simulated
@pytest.mark.parametrize(("capability", "kernel"), [((9, 0), "cudnn"), ((8, 0), "flash")])
def test_sequences_of_one_length_get_stocks_kernel_with_no_copy(capability, kernel):
    with simcuda.capability(*capability):
        counts = counted([6, 6, 6])
    assert (counts.events[f"sdpa {kernel}"], counts.launches) == (1, 1)
    assert counted([6, 6, 6], "varlen").events["op flash varlen"] == 1
    assert counted([6, 6, 6], window=3).events["op flash varlen"] == 1


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 3, "scale": 0.3}], ids=str)
def test_varlen_gives_the_bits_of_torchs_public_function(options):
    skip_unless_it_runs("varlen")
    from torch.nn.attention.varlen import varlen_attn

    out, _, qkv = run("varlen", *LENGTHS["ragged"], **options)
    layouts, request = [layout_of(own) for own in LENGTHS["ragged"]], dataclasses.replace(HALF, **options)
    sizes = *(layout.cu_seqlens for layout in layouts), *(layout.max_seqlen for layout in layouts)
    groups = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    expected = varlen_attn(*qkv, *sizes, scale=request.scale, window_size=request.window_size, **groups)
    results = [(x, *torch.autograd.grad(x, qkv, qkv[0])) for x in (out, expected)]
    assert all(map(torch.equal, *results))


@pytest.mark.simulated
def test_varlen_is_one_launch_each_way_with_grouped_heads():
    qkv, layout = inputs(7, 7, size=64, dtype=torch.bfloat16), layout_of([3, 4])
    with simcuda.counting() as counts:
        torch.autograd.grad(varlen_attention(*qkv, layout), qkv, qkv[0])
    assert (counts.launches, counts.syncs) == (2, 0)


@pytest.mark.simulated
def test_buckets_cost_no_cudnn_plans_and_leave_its_switch_as_it_was():
    counts = counted([3, 9, 4, 1, 7, 2], dropout=0.1)
    assert set(counts.sdpa_problems) == {"flash"}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.simulated
def test_grouped_heads_reach_the_memory_efficient_kernel_where_flash_is_off():
    attention = torch.nn.attention
    with attention.sdpa_kernel([attention.SDPBackend.EFFICIENT_ATTENTION, attention.SDPBackend.MATH]):
        assert set(counted([6, 6]).sdpa_problems) == {"efficient"}


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{"window": 16}, {"causal": False}], ids=str)
def test_long_rows_under_a_mask_take_one_call_a_bucket(options):
    with simcuda.capability(7, 5):
        counts = counted([900, 3, 700, 40], **options)
    assert sum(count for name, count in counts.events.items() if name.startswith("sdpa ")) == 2


@pytest.mark.simulated
@pytest.mark.parametrize("longest", [640, 1600, 8000])
def test_a_soft_cap_takes_four_launches_and_linear_memory_at_any_length(longest):
    lengths = list(range(longest, 0, -longest // 40))
    qkv, layout = inputs(sum(lengths), sum(lengths), 2, 1, dtype=torch.bfloat16), layout_of(lengths)
    with simcuda.counting() as counts, simcuda.skip_kernels(), allocations() as sizes:
        torch.autograd.grad(varlen_attention(*qkv, layout, softcap=50.0, backend="sdpa"), qkv, qkv[0])
    assert (counts.launches, counts.syncs) == (4, 0)
    assert sum(sizes) < 6 * qkv[0].nbytes


@pytest.mark.simulated
@pytest.mark.slow
def test_gemma_2_on_long_ragged_rows_takes_at_most_a_quarter_more_launches_than_stock():
    from tests.llama.models import Batch, causal_lm, pair
    from tests.llama.test_gpu import training_step

    longest = 640
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": longest}
    models = pair(causal_lm("Gemma2"), attn_implementation=None, sliding_window=256, **sizes)
    batch = Batch([[1] * n + [0] * (longest - n) for n in range(longest, 0, -longest // 40)])
    theirs, ours = (training_step(model.bfloat16(), batch) for model in models)
    assert ours.events["triton _capped_forward"] == 2
    assert ours.launches <= 1.25 * theirs.launches


@pytest.mark.simulated
def test_a_t4_gets_sdpa():
    with simcuda.capability(7, 5):
        name, passed_over = _dispatch.choose("auto", HALF)
    assert name == "sdpa"
    assert "Ampere" in passed_over["varlen"]
