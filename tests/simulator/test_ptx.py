"""Compiled kernels give torch's results, and wrong ones are caught."""

import re

import pytest
import torch

from tests.support import randn, tensor
from tools import simcuda
from tools.simcuda.ptx.kernel import Kernel

kernels = pytest.importorskip("tests.simulator.kernels")
pytestmark = pytest.mark.simulated
HALF = [torch.float16, torch.bfloat16]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("barrier", [True, False])
def test_a_kernel_that_lacks_a_barrier_is_wrong(barrier):
    for _ in range(2):  # Warps run in each order.
        x = torch.arange(128, device="cuda")
        kernels.reverse_in_place[(1,)](x, 128, barrier)
        assert (x.tolist() == list(range(127, -1, -1))) == barrier


def test_a_reduction_with_the_compilers_barriers_removed_is_wrong():
    x, expected = randn(32, 32), empty(6, 32)
    compiled = kernels.reductions[(1,)](x, expected, 32)
    without, removed = re.subn(r"bar(rier)?\.sync\s+0;", "", compiled.asm["ptx"])
    assert removed
    for ptx, is_right in ((compiled.asm["ptx"], True), (without, False)):
        out = empty(6, 32)
        spans = [(own.data_ptr(), own.data_ptr() + own.nbytes) for own in (x, out)]
        Kernel("reductions", ptx).run((1, 1, 1), 4, compiled.metadata.shared, [x.data_ptr(), out.data_ptr()], spans)
        assert torch.equal(out, expected) == is_right


@pytest.mark.parametrize(("source", "out", "offset"), [(128, 128, 2), (128, 128, -2), (130, 127, 2)])
def test_an_access_outside_the_tensors_passed(source, out, offset):
    room = randn(4, 256)  # The neighbouring memory is valid, so a GPU would not notice.
    with pytest.raises(RuntimeError, match=r"illegal memory access.* of copy, at line \d+ .*(ld|st)\.global"):
        kernels.copy[(1,)](room[1, :source], room[3, :out], offset, 128)


def test_a_misaligned_access():
    x, out = randn(600), empty(512)
    kernels.copy_claiming_alignment[(1,)](x, out, 16, 512)
    assert_equal(out, x[16:528])
    with pytest.raises(RuntimeError, match="misaligned address"):
        kernels.copy_claiming_alignment[(1,)](x, out, 3, 512)


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_launch_on_the_wrong_current_device(device):
    with pytest.raises(ValueError, match="the current device is cuda:0"):
        kernels.number_programs[(1,)](torch.empty(1, dtype=torch.int32, device=device))


def test_an_unknown_instruction_says_where_to_add_it():
    with pytest.raises(NotImplementedError, match=r"dp4a\.u32\.u32 .* tools/simcuda/ptx/instructions\.py"):
        kernels.unknown_instruction[(1,)](tensor([1], torch.int32))


def test_grids_and_their_limits():
    for grid in ((2, 3, 4), (70_000,), (1, 65535)):
        out = empty(torch.Size(grid).numel(), dtype=torch.int32)
        kernels.number_programs[grid](out, num_warps=1)
        assert out.tolist() == list(range(len(out)))
    for grid in ((1, 65536), (1, 1, 65536), (2**31,)):
        with pytest.raises(RuntimeError, match="invalid argument"):
            kernels.number_programs[grid](out, num_warps=1)


def test_instructions_count_work_and_the_longest_program_counts_depth():
    with simcuda.counting() as counts:
        for steps in ([800], [1600], [800] * 5, [800, 1600]):
            kernels.loop[(len(steps),)](tensor(steps), empty(len(steps)), num_warps=2)
    short, long, many, mixed = counts.kernels
    assert counts.events["triton loop"] == counts.launches == 4
    assert [launch.programs for launch in counts.kernels] == [1, 1, 5, 2]
    assert short.instructions == 2 * short.longest_program > 1600
    assert long.instructions == pytest.approx(2 * short.instructions, rel=0.05)
    assert (many.instructions, many.longest_program) == (5 * short.instructions, short.longest_program)
    assert (mixed.instructions, mixed.longest_program) == (short.instructions + long.instructions, long.longest_program)


def test_a_skipped_kernel_is_counted_and_not_run():
    out = empty(3, dtype=torch.int32)
    with simcuda.skip_kernels(), simcuda.counting() as counts:
        kernels.number_programs[(3,)](out, num_warps=1)
    assert (counts.launches, counts.kernels[0].programs, out.tolist()) == (1, 3, [-1] * 3)


def test_triton_compiles_for_the_capability():
    for major, minor in ((7, 5), (9, 0)):
        with simcuda.capability(major, minor):
            compiled = kernels.number_programs[(1,)](empty(1, dtype=torch.int32), num_warps=1)
        assert f".target sm_{major}{minor}" in compiled.asm["ptx"]


def converted(x, dtype, rounding=None):
    out = empty(len(x), dtype=dtype)
    for part, own in zip(x.split(1024), out.split(1024), strict=True):
        kernels.convert[(1,)](part, own, 1024, rounding)
    return out


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_every_half_precision_value_and_every_tie(dtype, capability):
    every = torch.arange(2**16, device="cuda").short().view(dtype)
    between = every.float() / 2 + every.roll(1).float() / 2
    near = torch.cat([between, between * (1 + 2**-20), between * (1 - 2**-20), every.float() * 1.003])
    with simcuda.capability(*capability):
        assert_equal(converted(every, torch.float32), every.float())
        assert_equal(converted(near, dtype), near.to(dtype))


@pytest.mark.parametrize("dtype", HALF)
def test_rounding_towards_zero(dtype):
    x = randn(1024) * 50_000
    nearest = x.to(dtype)
    expected = (nearest.view(torch.int16) - (nearest.abs() > x.abs()).short()).view(dtype)
    assert_equal(converted(x, dtype, "rtz"), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.int32),
        (torch.float64, torch.int64),
        (torch.float16, torch.int8),
        (torch.int64, torch.float32),
        (torch.int32, torch.bfloat16),
        (torch.int8, torch.int64),
        (torch.int32, torch.uint8),
        (torch.float64, torch.float32),
    ],
)
def test_conversions(source, target):
    x = (randn(1024, dtype=torch.float64) * 25).clamp(-99, 99).to(source)
    assert_equal(converted(x, target), x.to(target))


@pytest.mark.parametrize("dtype", [*HALF, torch.float32, torch.float64, torch.int16, torch.int32, torch.int64])
def test_arithmetic(dtype):
    x, y, out = (randn(512) * 50).to(dtype), (randn(512) * 50).to(dtype), empty(9, 512, dtype=dtype)
    kernels.arithmetic[(1,)](x, y, out, 512)
    rows = (x + y, x - y, x * y, -x, x.abs(), x.minimum(y), x.maximum(y), x.where(x < y, 1), x != y)
    assert_equal(out, torch.stack(rows))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_functions(dtype):
    # Small and large values side by side part the lanes of a warp: a 64-bit division branches on size.
    x, y = (torch.randint(2**62, (2, 256)).to(dtype) >> torch.randint(8 * dtype.itemsize, (2, 256)).to(dtype)).cuda()
    x[::3], y, out = -x[::3], y | 1, empty(9, 256, dtype=dtype)
    kernels.integer_functions[(1,)](x, y, out, 256)
    quotients = [x.div(y, rounding_mode="trunc"), x.fmod(y), x.div(7, rounding_mode="trunc")]
    assert_equal(out, torch.stack([*quotients, x & y, x | y, ~x ^ y, x << (y & 7), x >> (y & 7), x >> 2 & 15]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_functions(dtype):
    x, out = randn(128, dtype=dtype) * 2, empty(9, 128, dtype=dtype)
    x[:3] = tensor([0, torch.inf, torch.nan])
    kernels.float_functions[(1,)](x, out, 128)
    rows = (x.exp(), x.log(), x.log2(), x.sqrt(), x.rsqrt(), 1 / x, x.floor(), x.ceil(), x.erf())
    torch.testing.assert_close(out, torch.stack(rows), equal_nan=True)


@pytest.mark.parametrize("major", [9, 10])
def test_the_minima_and_maxima_of_newer_gpus(major):
    x, out = randn(512), empty(2, 512)
    with simcuda.capability(major, 0):
        kernels.clamp_and_peak[(1,)](x, out, 512)
    assert_equal(out, torch.stack([x.clamp(-0.5, 0.5), x - x.max()]))


@pytest.mark.parametrize(("dtype", "warps"), [(torch.float32, 1), (torch.int32, 8), (torch.int64, 32)])
def test_reductions_and_scans(dtype, warps):
    x, out = (torch.randperm(1024) - 500).view(32, 32).to("cuda", dtype), empty(6, 32, dtype=dtype)
    kernels.reductions[(1,)](x, out, 32, num_warps=warps)
    rows = (x.sum(0), x.sum(1), x.amax(1), x.argmin(0), x.amax(0).cumsum(0), x.sum() + torch.arange(32).cuda())
    assert_equal(out, torch.stack(rows).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_transpose_through_shared_memory(dtype):
    x, out = randn(64, 64, dtype=dtype), empty(64, 64, dtype=dtype)
    kernels.transpose[(1,)](x, out, 64)
    assert_equal(out, x.T)


@pytest.mark.parametrize("dtype", [*HALF, torch.float32])
def test_tensor_core_products(dtype):
    a, b, out = (randn(32, 96) * 4).round().to(dtype), (randn(96, 32) * 4).round().to(dtype), empty(32, 32)
    kernels.product[(1,)](a, b, out, 96, 32)
    assert_equal(out, a.float() @ b.float())


@pytest.mark.parametrize("dtype", [*HALF, torch.float32])
def test_atomics(dtype):
    x, index = randn(3 * 128).round().to(dtype), torch.randint(9, (3 * 128,)).cuda()
    sums, peaks, tickets = x.new_zeros(9), empty(9).fill_(-torch.inf), empty(3, dtype=torch.int32)
    kernels.scatter[(3,)](x, index, sums, peaks, tensor([0], torch.int32), tickets, 128)
    assert_equal(sums, x.new_zeros(9).index_add(0, index, x))
    assert_equal(peaks, empty(9).scatter_reduce(0, index, x.float(), "amax", include_self=False))
    assert sorted(tickets.tolist()) == [0, 1, 2]


def test_random_bits_are_philox():
    def philox(counter, key):
        words, keys = [counter, 0, 0, 0], [key, 0]
        for _ in range(10):
            first, second = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
            words = [second[0] ^ words[1] ^ keys[0], second[1], first[0] ^ words[3] ^ keys[1], first[1]]
            keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
        return words[0]

    out = empty(128, dtype=torch.int32)
    kernels.random_bits[(1,)](out, 12345, 128)
    assert (out.long() % 2**32).tolist() == [philox(n, 12345) for n in range(128)]
