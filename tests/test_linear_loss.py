import contextlib
import functools
import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from safeops import InputError, UnsupportedError
from safeops._core import torch_private
from safeops.loss import _softmax, _strips, _tiles, linear_cross_entropy
from tests.support import DEVICE, GIB, allocations, assert_near, host_syncs, randn, tensor
from tools import simcuda


def plain(x, w, target, *, linear_bias=None, softcap=None, **options):
    logits = F.linear(x, w, linear_bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(logits.reshape(-1, len(w)), target.flatten(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def problem(leading=(9,), classes=300, dtype=torch.float32, ignore=-100, width=16):
    x, w, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((*leading, width), (classes, width), (classes,)))
    target = torch.randint(1, classes, leading).to(DEVICE)
    target.view(-1)[1::3] = ignore
    return x, w, bias, target


def results(function, x, w, bias, target, dtype=None, scale=1.0, **options):
    """The loss, and its gradients under an uneven upstream gradient."""
    x, w, bias = (v if v is None else v.detach().to(dtype or v.dtype).requires_grad_() for v in (x, w, bias))
    if dtype and options.get("weight") is not None:
        options["weight"] = options["weight"].to(dtype)
    loss = function(x, w, target, linear_bias=bias, **options)
    upstream = torch.linspace(2, -1, loss.numel(), device=DEVICE).view_as(loss) * scale
    return loss, *(
        g.double() / scale
        for g in torch.autograd.grad((loss * upstream).sum(), [v for v in (x, w, bias) if v is not None])
    )


def assert_as_plain(x, w, bias, target, backend="auto", **options):
    actual = results(linear_cross_entropy, x, w, bias, target, backend=backend, **options)
    for ours, true in zip(actual, results(plain, x, w, bias, target, torch.float64, **options), strict=True):
        assert_near(ours, true, 1e-5)


@contextlib.contextmanager
def small_tiles(elements, strip_bytes=0):
    """Tiles of so many logits. A sum goes by strips, of any height, only if `strip_bytes` has room for them."""
    with (
        mock.patch.object(_tiles, "tile_elements", return_value=elements),
        mock.patch.object(_softmax, "tile_elements", return_value=elements),
        mock.patch.object(_strips, "WORKING_BYTES", strip_bytes),
        mock.patch.object(_strips, "_SHARE_OF_A_GPU", 0),
        mock.patch.object(_strips, "fewest_rows", return_value=1),
    ):
        yield


def matmuls(call, tokens, weight):
    """The matmul work of `call`, in products of `tokens` rows with the weight."""
    # torch has no formula for the in-place product, nor for oneDNN's.
    mapping = {torch.ops.aten.addmm_: lambda total, a, b, **_: 2 * a[0] * a[1] * b[1]}
    if torch_private.has_onednn_linear():
        mapping[torch.ops.mkldnn._linear_pointwise] = lambda x, weight, *_, **__: 2 * x[0] * x[1] * weight[0]
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        call()
    return counter.get_total_flops() / (2 * tokens * weight.numel())


@pytest.mark.parametrize(
    ("reduction", "smoothing", "weighted", "softcap", "biased"),
    list(itertools.product(["mean", "sum", "none"], [0.0, 0.2], [False, True], [None, 5.0], [False, True])),
)
@pytest.mark.parametrize("strip_bytes", [0, 4000], ids=["tiles", "strips"])
def test_every_combination_of_options(reduction, smoothing, weighted, softcap, biased, strip_bytes):
    x, w, bias, target = problem((2, 5))
    options = {"reduction": reduction, "label_smoothing": smoothing, "softcap": softcap}
    with small_tiles(16, strip_bytes):
        assert_as_plain(
            x, w, bias if biased else None, target, weight=randn(300).abs() if weighted else None, **options
        )


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.sampled_from([2, 127, 128, 129, 700]),
    st.sampled_from([-100, 0]),
    st.sampled_from([4, 2**21]),
    st.sampled_from([0.0, 1.0]),
)
def test_any_leading_axes_and_tile_edges(leading, classes, ignore, tile, smoothing):
    x, w, bias, target = problem(tuple(leading), classes, ignore=ignore)
    with small_tiles(tile):
        assert_as_plain(
            *(x, w / 4, bias, target),  # Logits near 1: with two classes, float32 cannot resolve a sure one.
            ignore_index=ignore,
            reduction="none",
            label_smoothing=smoothing,
        )


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.2, "weight": randn(2500).abs()}, {"softcap": 5.0}, {"softcap": 500.0}]
)
@pytest.mark.parametrize(("tile", "reduction"), [(2**14, "none"), (2**21, "none"), (2**21, "sum")])
def test_the_kernel(options, tile, reduction, launches):
    with small_tiles(tile, strip_bytes=20_000):
        assert_as_plain(*problem((4,), 2500), backend="kernel", reduction=reduction, **options)
    assert set(launches) == {"_softmax_tile"}


def test_opcheck(launches):
    from safeops_kernels.softmax_tile import accumulate, gradient, gradient_

    for op in (accumulate, gradient, gradient_):
        args = (randn(2, 9), tensor([3, 20]), randn(9), randn(2, 4), 2, 5.0)
        assert set(torch.library.opcheck(op.registered, args).values()) == {"SUCCESS"}


def test_kernel_offsets_past_int32(launches):
    from safeops_kernels.softmax_tile import gradient

    store = torch.empty(2**31 + 16, dtype=torch.float16, device=DEVICE)
    logits = store.as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    factors = tensor([[0.0, 1, 0, 0]] * 3)
    assert_near(gradient(logits, tensor([0] * 3), None, factors, 0, 0.0), logits.float().exp(), 2**-10)


@pytest.mark.parametrize("backend", ["reference", "kernel"])
@pytest.mark.parametrize("strip_bytes", [0, 4000], ids=["tiles", "strips"])
def test_huge_logits_and_classes_masked_with_minus_infinity(backend, strip_bytes, request):
    if backend == "kernel":
        request.getfixturevalue("launches")
    x, w, bias, target = problem((3,), dtype=torch.float32)
    x, w, bias = x.round(), w.round(), bias.round() + 1e4  # Whole numbers, so that the logits are exact.
    bias[:128] = -torch.inf
    with small_tiles(16, strip_bytes):
        assert_as_plain(x, w, bias, target.clamp(min=128), backend=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", ["reference", "kernel"])
@pytest.mark.parametrize("strip_bytes", [0, 1_600_000, 2**23], ids=["tiles", "strips", "one strip"])
def test_half_precision_is_as_accurate_as_the_plain_form(dtype, autocast, backend, strip_bytes, request):
    if backend == "kernel":
        request.getfixturevalue("launches")
        if dtype == torch.bfloat16 and DEVICE.type == "cpu":
            pytest.skip("the interpreter truncates bfloat16 stores where a GPU rounds")
    elif dtype == torch.float16 and DEVICE.type == "cpu" and torch.__version__ < "2.3":
        pytest.skip("this torch has no float16 matmul on a CPU")
    x, w, bias, target = problem(
        (12 if backend == "kernel" else 300,), 4000, torch.float32 if autocast else dtype, width=64
    )
    inputs, options = (x, w / 8, bias, target), {"label_smoothing": 0.1, "scale": 1024.0}  # As a GradScaler scales.
    with torch.autocast(DEVICE.type, dtype, enabled=autocast), small_tiles(2**15, strip_bytes):
        ours, theirs = (
            results(linear_cross_entropy, *inputs, backend=backend, **options),
            results(plain, *inputs, **options),
        )
    truth = results(plain, *inputs, torch.float64, **options)
    assert ours[0].dtype == torch.float32
    assert_near(ours[0], truth[0], torch.finfo(dtype).eps / 4)
    for mine, other, true in zip(ours[1:], theirs[1:], truth[1:], strict=True):
        assert (mine - true).norm() < 1.25 * (other - true).norm()


def test_gradcheck_with_a_tied_table():
    w, ids = randn(7, 3, dtype=torch.float64, grad=True), tensor([1, 6, 1, 0])
    assert torch.autograd.gradcheck(lambda w: linear_cross_entropy(w[ids], w, ids.roll(1), softcap=2.0), w)


def test_a_second_derivative_is_refused():
    x, w, _, target = problem()
    with pytest.raises(UnsupportedError, match="second derivative"):
        torch.autograd.grad(linear_cross_entropy(x, w, target), w, create_graph=True)


@pytest.mark.parametrize(
    ("reduction", "strip_bytes", "full"), [("mean", 6000, 3), ("sum", 6000, 3), ("none", 6000, 4), ("mean", 0, 4)]
)
def test_work_follows_what_is_asked_for(reduction, strip_bytes, full):
    x, w, _, target = problem((30,))  # 10 of the 30 tokens are ignored.

    def loss(weight):
        return linear_cross_entropy(x, weight, target, reduction=reduction).sum()

    gc.collect()  # An earlier test's loss may still wait for its backward.
    with small_tiles(2**21, strip_bytes):
        assert matmuls(lambda: loss(w).backward(), 20, w) == full
        assert matmuls(lambda: loss(w.detach()).backward(), 20, w) == full - 1
        assert matmuls(torch.no_grad()(lambda: loss(w)), 20, w) == 1


def test_a_second_backward_gives_the_gradients_again():
    x, w, bias, target = problem()
    loss = 3 * linear_cross_entropy(x, w, target, linear_bias=bias)
    first = torch.autograd.grad(loss, (x, w, bias), retain_graph=True)
    for once, again in zip(first, torch.autograd.grad(loss, (x, w, bias)), strict=True):
        assert_near(once, again, 1e-5)


def test_a_loss_for_each_time_step_holds_one_gradient_of_the_weight():
    (x, w, _, target), losses = problem((8, 2), ignore=1), []

    def step(n):
        losses.append(linear_cross_entropy(x[n], w, target[n], reduction="sum"))

    assert [matmuls(functools.partial(step, n), 2, w) for n in range(8)] == [3] + [1] * 7
    loss = sum(losses)
    assert_near(torch.autograd.grad(loss, w)[0], torch.autograd.grad(plain(x, w, target, reduction="sum"), w)[0])


@pytest.mark.parametrize(("strip_bytes", "largest"), [(0, 4 * 2**14), (2**17, 2**17)], ids=["tiles", "strips"])
def test_no_tensor_holds_tokens_by_vocabulary_and_one_sync_suffices(strip_bytes, largest):
    x, w, _, target = problem((512,), 4096, width=4)
    with small_tiles(2**14, strip_bytes), allocations() as sizes, host_syncs() as syncs:
        linear_cross_entropy(x, w, target, label_smoothing=0.1).backward()
    assert max(sizes) <= largest
    assert len(syncs) == 1


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False), (torch.half, False)]
)
@pytest.mark.parametrize("capability", [(9, 0), (7, 5)])
def test_strips_and_their_copies_of_the_weight_stay_within_the_working_memory(dtype, autocast, capability):
    x, w, _, target = problem((600,), 4096, dtype, width=32)
    with small_tiles(2**16, 2**20), simcuda.capability(*capability), simcuda.skip_kernels():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            linear_cross_entropy(x, w, target).backward()
    assert torch.cuda.max_memory_allocated() - before - w.nbytes < 2**20 + 16 * x.numel()


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_three_matmuls_a_strip_and_no_casts_or_sums(dtype):
    def count(tokens):
        x, w, _, target = problem((tokens,), 1024, dtype, ignore=1)
        with small_tiles(2**16, 4 * w.numel() + 2 * 1024 * 10), simcuda.counting() as counts:
            linear_cross_entropy(x, w, target).backward()
        return counts.events

    count(50)
    a_strip = count(60) - count(50)
    assert a_strip["op mm"] + a_strip["op addmm"] == 3
    assert a_strip["triton _softmax_tile"] == 2
    assert a_strip["op copy_"] == a_strip["op add"] == a_strip["op add_"] == 0


@pytest.mark.simulated
def test_half_precision_where_torch_cannot_take_a_wider_output(request):
    x, w, _, target = problem((30,), dtype=torch.bfloat16)
    assert matmuls(lambda: linear_cross_entropy(x, w, target).backward(), 20, w) == 3
    assert _strips.has_wide_product(x.half())
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    assert not _strips.has_wide_product(x.half())


def strip_rows(tokens, device, dtype=torch.bfloat16, is_frozen=False):
    """For the head of LLaMA 3 8B."""
    x, weight = (torch.empty((), dtype=dtype, device=device).expand(n, 4096) for n in (tokens, 128_256))
    return _strips.height(x, weight, _strips.Needs(True, not is_frozen, False))


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("gib", "tokens", "is_frozen", "rows"),
    [
        (80, 32_768, False, 4096),
        (80, 12_000, False, 12_000),
        (40, 32_768, False, 2185),
        (16, 32_768, True, 4096),
        (16, 32_768, False, None),
    ],
)
def test_strips_follow_the_cards_total_memory_and_not_what_is_free(gib, tokens, is_frozen, rows):
    for held in (0, 15):
        with simcuda.memory_limit(gib * GIB), simcuda.memory_held_elsewhere(held * GIB):
            assert strip_rows(tokens, "cuda", is_frozen=is_frozen) == rows


def test_strips_on_a_cpu_keep_to_96_mib():
    assert strip_rows(32_768, "cpu") is None
    assert strip_rows(32_768, "cpu", torch.float32) * 128_256 * 4 <= 96 * 2**20


@pytest.mark.simulated
def test_a_real_size_takes_three_matmuls_on_a_large_card():
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, w = (torch.empty(n, 4096, dtype=torch.bfloat16, device="cuda").requires_grad_() for n in (32_768, 128_256))

    def step():
        linear_cross_entropy(x, w, torch.arange(len(x)), backend="reference").backward()

    with simcuda.memory_limit(80 * GIB):
        assert matmuls(step, len(x), w) == 3


@pytest.mark.simulated
@pytest.mark.parametrize(("free_mib", "products"), [(40, 3), (12, 6), (5.5, 12), (2.5, 4 * 48)])
def test_strips_shrink_until_they_can_be_allocated(free_mib, products, monkeypatch):
    monkeypatch.setattr(_tiles, "tile_elements", lambda device: 2**17)
    x, w, _, target = problem((1024,), 4096, width=8, ignore=1)
    expected = torch.autograd.grad(plain(x, w, target), (x, w))
    with simcuda.memory_limit(torch.cuda.memory_allocated() + int(free_mib * 2**20)), simcuda.counting() as counts:
        actual = torch.autograd.grad(linear_cross_entropy(x, w, target), (x, w))
    assert sum(counts.events[f"op {name}"] for name in ("mm", "addmm", "addmm_")) == products
    for ours, true in zip(actual, expected, strict=True):
        assert_near(ours, true, 1e-5)


@pytest.mark.parametrize("tokens", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_predict_gives_zeros_and_nan_there_reaches_nothing(tokens, reduction):
    x, w, bias, target = problem((tokens,))
    found = results(
        linear_cross_entropy, x * torch.nan, w, bias, target.fill_(-100), reduction=reduction, label_smoothing=0.1
    )
    assert not any(part.any() for part in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": tensor([[0, 5], [1, 2]])}, "5 at row 0, column 1"),
        ({"target": tensor([[0, 1], [-1, 2]])}, "-1 at row 1, column 0"),
        ({"target": tensor([0, 1, 1, 2])}, r"shape \(2, 2\)"),
        ({"target": randn(2, 2)}, "integers"),
        ({"linear_weight": randn(3, 5)}, r"\(V, C\)"),
        ({"linear_weight": randn(5, 3).double()}, "autocast"),
        ({"linear_weight": torch.empty(5, 3, device="meta")}, "meta"),
        ({"linear_bias": randn(3)}, "each class"),
        ({"weight": randn(5, grad=True)}, "detach"),
        ({"reduction": "avg"}, "reduction"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"softcap": 0}, "softcap"),
    ],
)
def test_bad_input(change, message):
    arguments = {"input": randn(2, 2, 3), "linear_weight": randn(5, 3), "target": tensor([[0, 4], [-100, 2]])}
    with pytest.raises(InputError, match=message):
        linear_cross_entropy(**arguments | change)


def test_ignore_index_none_means_the_default_as_in_torch():
    x, weight, target = randn(3, 4), randn(11, 4), tensor([1, -100, 10])
    assert_near(linear_cross_entropy(x, weight, target, ignore_index=None), F.cross_entropy(x @ weight.T, target))
