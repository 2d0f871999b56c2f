import numpy as np
import pytest
import torch

from safeops.padding import index_first_axis, pad_input, unpad_input
from safeops.padding._rows import RowIndex, gather_qkv
from tests.support import DEVICE, randn, tensor
from tools import simcuda

pytestmark = pytest.mark.usefixtures("launches")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_same_both_ways(function, *inputs):
    """`function(backend)` gives the same bits from kernel and reference, and so do its gradients."""
    results = {}
    for backend in ("kernel", "reference"):
        torch.manual_seed(1)
        outputs = function(backend)
        grads = [randn(*out.shape, dtype=out.dtype) for out in outputs]
        results[backend] = [*outputs, *torch.autograd.grad(outputs, inputs, grads)]
    torch.testing.assert_close(results["kernel"], results["reference"], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tail", [(), (1,), (7,), (64,), (1100,), (3, 5), (0,)])
def test_gather_and_pad_match_the_reference(dtype, tail, launches):
    x = randn(3, 7, *tail, dtype=dtype, grad=True)
    mask = torch.rand(3, 7).to(DEVICE) < 0.6

    def round_trip(backend):
        tokens, indices, *_ = unpad_input(x, mask, backend=backend)
        return tokens, pad_input(tokens, indices, 3, 7, backend=backend)

    assert_same_both_ways(round_trip, x)
    assert launches == ["_gather_rows"] * 4


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_selected(rows):
    x, nothing = randn(rows, 8, grad=True), tensor([], torch.long)
    assert_same_both_ways(lambda backend: [index_first_axis(x, nothing, backend=backend)], x)
    assert torch.equal(pad_input(x[:0], nothing, rows, 2, backend="kernel"), x.new_zeros(rows, 2, 8))


@pytest.mark.parametrize("view", [lambda x: x[:, 3:12], lambda x: x.T, lambda x: x[::2], lambda x: x[:1].expand(9, -1)])
@pytest.mark.parametrize("indices", [[5, 0, 2], [4, 1, 4]])
def test_strided_input_and_repeated_rows(view, indices):
    x = randn(12, 16, grad=True)
    assert_same_both_ways(lambda backend: [index_first_axis(view(x), tensor(indices), backend=backend)], x)


def test_a_corrupted_index_reads_nothing():
    from safeops_kernels.gather_rows import gather_rows

    x, index = randn(4, 8), tensor([3, 4, 2**40, -7])
    assert torch.equal(gather_rows(x, index, index), torch.cat((x[3:], x.new_zeros(3, 8))))


def test_offsets_past_int32():
    x = torch.empty(2**19 + 2, 4096, dtype=torch.int8, device=DEVICE)  # Untouched pages cost nothing.
    x[-1] = 7
    last = tensor([len(x) - 1])
    assert (index_first_axis(x, last, backend="kernel") == 7).all()
    qkv = x.view(2, -1, 32, 128)
    rows = RowIndex(np.array([len(x) - 1]), len(x))
    assert all((out == 7).all() for out in gather_qkv(qkv, qkv, qkv, rows, rows, "kernel"))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 16), (9, 3, 64), (6, 1, 5), (12, 6, 96)])
@pytest.mark.parametrize("share", [0.0, 0.6])
def test_qkv_in_one_launch(dtype, heads, kv_heads, size, share, launches):
    # Queries as a projection leaves them, keys as a cache does, and values from a wider, preallocated one.
    q = randn(2, 5, heads, size, dtype=dtype, grad=True)
    k, v = (randn(2, kv_heads, width, size, dtype=dtype, grad=True) for width in (9, 12))
    real = np.random.default_rng(0).random((2, 9)) < share
    queries, keys = RowIndex(np.flatnonzero(real[:, 4:]), 10), RowIndex(np.flatnonzero(real), 18)
    views = (q, k.transpose(1, 2), v.transpose(1, 2)[:, :9])
    assert_same_both_ways(lambda backend: gather_qkv(*views, queries, keys, backend), q, k, v)
    assert launches == ["_gather_qkv"] * 2


@pytest.mark.parametrize("value_size", [8, 700])
def test_values_of_another_size(value_size):
    q, k, v = (randn(2, 5, 2, size, grad=True) for size in (24, 24, value_size))
    rows = RowIndex(np.array([0, 1, 4, 7, 8]), 10)
    assert_same_both_ways(lambda backend: gather_qkv(q, k, v, rows, rows, backend), q, k, v)


def test_opcheck():
    from safeops_kernels.gather_qkv import gather_qkv
    from safeops_kernels.gather_rows import gather_rows

    rows = RowIndex(np.array([0, 2, 5]), 6)
    indices = (rows.index(DEVICE), rows.inverse(DEVICE))
    qkv = [randn(2, heads, 3, 8).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
    for op, args in (
        (gather_rows, (randn(6, 8, grad=True), *indices)),
        (gather_qkv, (*qkv, *indices, *indices)),
    ):
        assert set(torch.library.opcheck(op.registered, args).values()) == {"SUCCESS"}


@pytest.mark.skipif(DEVICE.type == "cuda" and not simcuda.is_active(), reason="on a GPU, compute-sanitizer does this")
def test_the_harness_catches_a_read_out_of_bounds():
    from safeops_kernels import _launch
    from safeops_kernels.gather_rows import _gather_rows

    x, out = randn(8, 4), randn(1, 4)
    with pytest.raises(Exception, match=r"out of bounds|illegal memory access"):
        _launch.launch(_gather_rows, 1, DEVICE, x[:2], tensor([5]), out, 8, 1, 4, 4, ROWS=2, COLUMNS=4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launch_follows_the_tensor_not_the_current_device():
    x = torch.randn(6, 8, device="cuda:1")
    assert torch.equal(index_first_axis(x, torch.tensor([4, 1], device="cuda:1")), x[[4, 1]])


def test_launch_makes_the_tensors_device_current(monkeypatch):
    import contextlib
    import types

    from safeops_kernels import _launch

    current, seen = [], []

    @contextlib.contextmanager
    def select(device):
        current.append(device)
        yield
        current.pop()

    class Kernel:
        fn = types.SimpleNamespace(__name__="kernel")

        def __getitem__(self, grid):
            return lambda **options: seen.extend(current)

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    _launch.launch(Kernel(), 1, torch.device("cuda", 2))
    assert seen == [torch.device("cuda", 2)]
