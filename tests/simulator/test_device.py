"""The simulated device refuses what a GPU refuses, and its counters count what they claim."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn

from tools import simcuda

pytestmark = pytest.mark.simulated


def ones(*shape, device="cuda", **options):
    return torch.ones(shape, device=device, **options)


def test_it_never_passes_for_a_real_gpu():
    assert [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())] == ["simulated GPU"] * 2


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "operation",
    [
        torch.add,
        torch.mm,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: torch.mul(x, 2, out=y),
        lambda x, y: nn.functional.embedding(y.long(), x),
        lambda x, y: torch.mm(x.half(), y.half(), out_dtype=torch.float32),
    ],
)
def test_mixed_devices_are_refused(operation, other):
    with pytest.raises(RuntimeError, match="same device"):
        operation(ones(2, 2), ones(2, 2, device=other))


def test_a_host_scalar_and_a_host_index_may_join():
    x = torch.arange(4, device="cuda:1")
    assert (x * torch.tensor(2))[torch.tensor([3, 1])].tolist() == [6, 2]


def test_what_only_the_host_can_do_is_refused():
    with pytest.raises(TypeError, match="cpu"):
        ones(2).numpy()
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        ones(2, 2).long() @ ones(2, 2).long()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones(2, device="cuda:2")


def test_new_memory_is_not_clean():
    assert torch.empty(100, device="cuda").isnan().all()
    assert (torch.empty(100, dtype=torch.long, device="cuda") == -1).all()


def test_memory_runs_out_on_one_device_and_comes_back():
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with simcuda.memory_limit(before + 1000, device=0):
        held = ones(200)
        assert torch.cuda.mem_get_info() == (200, before + 1000)
        with pytest.raises(torch.cuda.OutOfMemoryError):
            held + 1
        assert ones(1000, device="cuda:1").sum() == 1000
        del held
        ones(250)
        with simcuda.memory_held_elsewhere(1), pytest.raises(torch.cuda.OutOfMemoryError):
            ones(250)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 1000)


def test_a_faulty_link_spoils_only_copies_between_gpus():
    x = ones(4)
    with simcuda.faulty_link():
        assert x.clone().tolist() == [1] * 4 != x.to("cuda:1").tolist()
    assert x.to("cuda:1").tolist() == [1] * 4


@pytest.mark.parametrize(
    ("work", "launches", "syncs", "uploads"),
    [
        (lambda x: x.view(-1)[1:].unsqueeze(0).expand(2, -1).T, 0, 0, 0),
        (lambda x: x.new_empty(9), 0, 0, 0),
        (lambda x: x[:0] + 1, 0, 0, 0),
        (lambda x: torch.ones(3).sum().item(), 0, 0, 0),
        (lambda x: x + 1, 1, 0, 0),
        (lambda x: (x @ x).half(), 2, 0, 0),
        (lambda x: x.T.contiguous(), 1, 0, 0),
        (lambda x: torch.arange(3, device="cuda"), 1, 0, 0),
        (lambda x: x[0, 0].item(), 0, 1, 0),
        (lambda x: x.tolist(), 0, 1, 0),
        (lambda x: torch.cuda.synchronize(), 0, 1, 0),
        (lambda x: x.nonzero(), 1, 1, 0),
        (lambda x: x[x > 0], 2, 1, 0),
        (lambda x: torch.nonzero_static(x, size=4), 1, 0, 0),
        (lambda x: torch.ones(3).cuda(), 0, 1, 1),
        (lambda x: torch.ones(3).pin_memory().cuda(non_blocking=True), 0, 0, 1),
        (lambda x: x[torch.tensor([1, 0])], 1, 1, 1),
    ],
)
def test_counts(work, launches, syncs, uploads):
    x = ones(2, 2)
    with simcuda.counting() as counts:
        work(x)
    assert (counts.launches, counts.syncs, counts.uploads) == (launches, syncs, uploads)


def test_counts_nest_and_include_autograds_thread():
    x = ones(3, requires_grad=True)
    with simcuda.counting() as outer:
        y = x.sin()
        with simcuda.counting() as inner:
            torch.autograd.grad(y, x, x)
    assert inner.events == {"op cos": 1, "op mul": 1}
    assert outer.events == {"op sin": 1, **inner.events}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["mm", "addmm", "bmm", "baddbmm"])
def test_a_product_in_float32_is_one_launch(name, dtype):
    function, batch = getattr(torch, name), (2,) * name.startswith("b")
    factors = [torch.randn(*batch, *shape).to("cuda", dtype) for shape in ((3, 50), (50, 4))]
    total = torch.randn(*batch, 3, 4).cuda()
    added, options = ([total], {"beta": 0.5, "alpha": 2}) if "add" in name else ([], {})
    expected = function(*added, *(x.float() for x in factors), **options)
    with simcuda.counting() as counts:
        fresh = function(*added, *factors, out_dtype=torch.float32, **options)
        assert function(*added, *factors, out_dtype=torch.float32, out=total, **options) is total
    assert counts.events == {f"op {name}": 2}
    torch.testing.assert_close([fresh, total], [expected, expected])


def test_products_that_cuda_refuses():
    x = ones(2, 2)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(x, x, out_dtype=torch.float16)
    with simcuda.capability(7, 5), pytest.raises(RuntimeError, match="compute capability"):
        torch.mm(x.bfloat16(), x.bfloat16(), out_dtype=torch.float32)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_widens_float16_in_the_same_launch(function):
    x, grad = torch.randn(3, 5).half().cuda().requires_grad_(), torch.randn(3, 5).cuda()
    with simcuda.counting() as counts:
        out = function(x, -1, dtype=torch.float32)
        actual = out, torch.autograd.grad(out, x, grad)
    out = function(x.float(), -1)
    torch.testing.assert_close(actual, (out, torch.autograd.grad(out, x, grad)))
    assert counts.launches == 2


def test_data_parallel_gives_one_devices_gradients():
    layer, x, devices = nn.Linear(3, 2).cuda(), torch.randn(5, 3), set()
    expected = torch.autograd.grad(layer(x.cuda()).square().sum(), list(layer.parameters()))
    layer.register_forward_pre_hook(lambda _, args: devices.add(args[0].device.index))
    actual = torch.autograd.grad(nn.DataParallel(layer)(x).square().sum(), list(layer.parameters()))
    torch.testing.assert_close(actual, expected)
    assert devices == {0, 1}


def test_lstm_agrees_with_the_cpus():
    lstm, x, results = nn.LSTM(3, 4, 2), torch.randn(5, 2, 3), []
    for device in ("cpu", "cuda"):
        out = lstm.to(device)(x.to(device))[0]
        results.append([out, *torch.autograd.grad(out.square().sum(), list(lstm.parameters()))])
    torch.testing.assert_close(*results, check_device=False)


def test_copies_and_files_keep_the_device():
    x, file = torch.randn(3, device="cuda:1"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    torch.testing.assert_close([copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(file)], [x] * 3)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile_keeps_fused_attention(backend):
    def attend(q, k, v):
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.scaled_dot_product_attention(q, k.sin(), v, is_causal=True).float().square().sum()

    qkv = [torch.randn(2, 2, 5, 8, device="cuda", requires_grad=True) for _ in range(3)]
    with simcuda.counting() as counts:
        actual = torch.autograd.grad(torch.compile(attend, backend=backend, fullgraph=True)(*qkv), qkv)
    torch.testing.assert_close(actual, torch.autograd.grad(attend(*qkv), qkv))
    assert (counts.events["sdpa cudnn"], counts.events["op sdpa backward"], counts.syncs) == (1, 1, 0)


def test_a_forward_derivative_may_meet_a_tensor_that_has_no_tangent():
    matrix = ones(2, 2)
    assert torch.func.jvp(lambda x: x @ matrix, (ones(1, 2),), (ones(1, 2),))[1].tolist() == [[2, 2]]
