"""Each rule, at both ends of its range, beside torch's own kernel."""

import contextlib
import itertools
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from safeops import InputError
from safeops._core.torch_private import functions_without_kernels
from safeops.guard import guard_indices
from safeops.guard._rules import FUNCTION_RULES, RULES
from tests.support import DEVICE, ROOT, randn, tensor
from tools import simcuda

NAN, INF = math.nan, math.inf
pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


@dataclass(frozen=True)
class Case:
    call: Callable
    """Takes a leaf of shape (3, 4) with values between 0 and 1, and the value to try."""
    valid: tuple
    invalid: tuple
    says: str
    """With {} for the value."""


def ids(value):
    return tensor([0, 1, value])


def column(value):
    return ids(value)[:, None]


def with_value(x, value):
    x = x.clone()
    x[1, 2] = value
    return x


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def unpool(dimensions):
    function, ones = getattr(F, f"max_unpool{dimensions}d"), (1,) * (dimensions + 1)
    size = (1,) * (dimensions - 1) + (4,)
    return lambda x, n: function(x[0, :1].view(*ones, 1), tensor(n).view(*ones, 1), size)


def grouped(x, end):
    return torch._grouped_mm(x.detach(), randn(2, 4, 4), tensor([1, end], torch.int32))[:end]


def segments(x, **bounds):
    return torch.segment_reduce(x, "sum", **bounds)


def csr(ends, columns):
    """In two batches, of which the first is valid. The simulator has no sparse tensors, so only the check is run."""
    ends, columns = tensor([[0, 2, 3], ends]), tensor([[0, 1, 0], columns])
    torch._validate_compressed_sparse_indices(True, ends, columns, 2, 4, 3)
    return columns


def ctc(x, targets, lengths):
    """Three steps of four classes, in two rows."""
    steps = torch.tensor([3, 3]) if torch.is_tensor(lengths) else (3, 3)
    return F.ctc_loss(x.detach().log_softmax(1)[:, None].repeat(1, 2, 1), targets, steps, lengths)


def pool(dimensions):
    def call(x, sample):
        samples = tensor([[[0.5] * (dimensions - 1) + [sample]]])
        cube = x.detach().flatten().repeat(6)[: 4**dimensions].view(1, 1, *[4] * dimensions)
        return getattr(F, f"fractional_max_pool{dimensions}d")(cube, 2, output_size=2, _random_samples=samples)

    return call


def jagged(x, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(x, offsets, lengths).values()


def pack(x, lengths, **options):
    return torch.nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, **options).data


FROM_0 = (0, 3), (-1, 4)
WRAPS = (-4, 3), (-5, 4)
UNIT = (0.0, 1.0), (-0.001, 1.001, NAN)
SIZE = "has {} at index 2, but dimension 1 of a tensor of shape (3, 4) has size 4"
PLACED = "has {} at row 2, column 0, but dimension 1 of a tensor of shape (3, 4) has size 4"
CLASSES = "has {} at index 2, but there are 4 classes"
CSR = "_validate_compressed_sparse_indices"
NO_CPU_KERNEL = {"_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
TARGETS = "targets has {} at row 1, column 1, but there are 4 classes"
CASES = {
    "index": Case(lambda x, n: x[:, ids(n)], *WRAPS, SIZE),
    "index: list": Case(lambda x, n: x[..., [0, 1, n]], *WRAPS, SIZE),
    "index: int32": Case(lambda x, n: x[:, ids(n).int()], *WRAPS, SIZE),
    "index: on the host": Case(lambda x, n: x[:, ids(n).cpu()], *WRAPS, SIZE),
    "index: two": Case(lambda x, n: x[ids(2), ids(n)], *WRAPS, SIZE),
    "index: after a mask": Case(lambda x, n: x[None][tensor([[True] * 3]), ids(n)], *WRAPS, "has {} at index 2"),
    "_index_put_impl_": Case(lambda x, n: assign(x, (slice(None), ids(n)), 7), *WRAPS, SIZE),
    "_index_put_impl_: sum": Case(lambda x, n: x.index_put((ids(2), ids(n)), x[0, :3], True), *WRAPS, SIZE),
    "index_select": Case(lambda x, n: x.index_select(1, ids(n)), *FROM_0, SIZE),
    "index_select: out": Case(
        lambda x, n: torch.index_select(x.detach(), 1, ids(n), out=x.new_empty(0)), *FROM_0, SIZE
    ),
    "index_add": Case(lambda x, n: x.index_add(1, ids(n), x[:, :3], alpha=2), *FROM_0, SIZE),
    "index_add_": Case(lambda x, n: x.clone().index_add_(1, ids(n), x[:, :3]), *FROM_0, SIZE),
    "index_copy": Case(lambda x, n: x.index_copy(1, ids(n), x[:, :3]), *FROM_0, SIZE),
    "index_copy_": Case(lambda x, n: x.clone().index_copy_(1, ids(n), x[:, :3]), *FROM_0, SIZE),
    "index_reduce": Case(lambda x, n: x.index_reduce(1, ids(n), x[:, :3], "amax"), *FROM_0, SIZE),
    "index_reduce_": Case(lambda x, n: x.detach().clone().index_reduce_(1, ids(n), x[:, :3], "prod"), *FROM_0, SIZE),
    "index_fill_": Case(lambda x, n: x.index_fill(1, ids(n), 2), *WRAPS, SIZE),
    "index_fill_: tensor": Case(lambda x, n: x.index_fill(1, ids(n), x[0, 0].detach()), *WRAPS, SIZE),
    "gather": Case(lambda x, n: x.gather(1, column(n)), *FROM_0, PLACED),
    "gather: expanded": Case(lambda x, n: x.gather(1, column(n).expand(3, 5)), *FROM_0, PLACED),
    "scatter": Case(lambda x, n: x.scatter(1, column(n), 2), *FROM_0, PLACED),
    "scatter_": Case(lambda x, n: x.clone().scatter_(1, column(n), x[:, :1]), *FROM_0, PLACED),
    "scatter_add": Case(lambda x, n: x.scatter_add(1, column(n), x[:, :1]), *FROM_0, PLACED),
    "scatter_add_": Case(lambda x, n: x.clone().scatter_add_(1, column(n), x[:, :1]), *FROM_0, PLACED),
    "scatter_reduce": Case(lambda x, n: x.scatter_reduce(1, column(n), x[:, :1], "sum"), *FROM_0, PLACED),
    "scatter_reduce_": Case(lambda x, n: x.clone().scatter_reduce_(1, column(n), x[:, :1], "sum"), *FROM_0, PLACED),
    "take": Case(lambda x, n: x.take(ids(n)), (-12, 11), (-13, 12), "has {} at index 2, but the tensor has 12"),
    "take_along_dim": Case(lambda x, n: x.take_along_dim(column(n), 1), (0, 3), (-5, 4, 9), PLACED),
    "take_along_dim: flat": Case(lambda x, n: x.take_along_dim(ids(n)), (0, 11), (-13, 12), "has {} at index 2"),
    "take_along_dim: out": Case(
        lambda x, n: torch.take_along_dim(x.detach(), column(n), -1, out=x.new_empty(0)), (3,), (4,), "has {} at row 2"
    ),
    "unravel_index": Case(lambda x, n: torch.unravel_index(ids(n), (3, 4))[0], (0, 11), (-1, 12), "has {} at index 2"),
    "put_": Case(lambda x, n: x.put(ids(n), x[0, :3]), (-12, 11), (-13, 12), "has {} at index 2"),
    "masked_scatter_": Case(
        lambda x, n: x.masked_scatter(torch.arange(12, device=DEVICE).view(3, 4) < n, x[0]),
        *((0, 4), (5,), "selects is {}, but source, of shape (4,), has only 4"),
    ),
    "masked_scatter_: broadcast": Case(
        lambda x, n: x.masked_scatter(column(2) < n // 4, x[:2]), (8,), (12,), "selects is {}"
    ),
    "repeat_interleave": Case(
        lambda x, n: x.repeat_interleave(ids(n), 0, output_size=4), (3,), (2, 4), "but output_size is 4"
    ),
    "repeat_interleave: negative": Case(
        lambda x, n: x.repeat_interleave(tensor([2 - n, 2, n]), 0, output_size=4), (0,), (-1,), "has {} at index 2"
    ),
    "max_unpool2d": Case(unpool(2), *FROM_0, "indices has {} at"),
    "max_unpool3d": Case(unpool(3), *FROM_0, "indices has {} at"),
    "fractional_max_pool2d": Case(pool(2), (0.0, 0.999), UNIT[1], "_random_samples has {} at"),
    "fractional_max_pool3d": Case(pool(3), (0.0, 0.999), UNIT[1], "_random_samples has {} at"),
    "_pack_padded_sequence": Case(lambda x, n: pack(x, [n, 1, 1, 1]), (1, 3), (4,), "but there are 3 time steps"),
    "_pack_padded_sequence: rows": Case(
        lambda x, n: pack(x, [1, 2, n], batch_first=True, enforce_sorted=False), (4,), (5,), "has {} at index 0"
    ),
    "jagged": Case(lambda x, n: jagged(x, ids(n)), (1, 3), (-1, 4), "offsets has {} at index 2, but there are 3"),
    "jagged: order": Case(lambda x, n: jagged(x, ids(n)), (2,), (0,), "offsets must not decrease"),
    "jagged: holes": Case(lambda x, n: jagged(x, ids(3), tensor([1, n - 1])), (1, 3), (4,), "+ lengths has {} at"),
    "_grouped_mm": Case(grouped, (1, 3), (4,), "offs has {} at index 1"),
    "_grouped_mm: order": Case(grouped, (2,), (0,), "offs must not decrease"),
    "segment_reduce": Case(lambda x, n: segments(x, offsets=ids(n)), (1, 3), (0,), "offsets must not decrease"),
    "segment_reduce: unsafe": Case(
        lambda x, n: segments(x, lengths=ids(n), unsafe=True), (0, 2), (-1,), "lengths has {} at index 2"
    ),
    "segment_reduce: ends": Case(
        lambda x, n: segments(x, offsets=tensor([min(n, 0), 2, max(n, 2)])), (0, 3), (-3, 4), "offsets has {} at"
    ),
    "segment_reduce: sum": Case(
        lambda x, n: segments(x, lengths=tensor([[1, n - 1]] * 3), axis=1, unsafe=True), (4,), (5,), "lengths has {} at"
    ),
    CSR: Case(lambda x, n: csr([0, 2, 3], [1, 3, n]), *FROM_0, "col_indices has {} at row 1, column 2"),
    f"{CSR}: order": Case(lambda x, n: csr([0, 2, 3], [1, n, 0]), (2,), (0, 1), "must increase within a row"),
    f"{CSR}: first": Case(lambda x, n: csr([n, 2, 3], [0, 1, 2]), (0,), (-1, 1), "first of crow_indices has {}"),
    f"{CSR}: last": Case(lambda x, n: csr([0, 2, n], [0, 1, 2]), (3,), (2, 4), "last of crow_indices has {}"),
    f"{CSR}: steps": Case(lambda x, n: csr([0, n, 3], [0, 1, 2]), (0, 3), (-1, 4), "must not decrease"),
    "embedding": Case(lambda x, n: F.embedding(ids(n), x.T), *FROM_0, "has {} at index 2, but the table has 4 rows"),
    "embedding_renorm_": Case(
        lambda x, n: F.embedding(ids(n), x.T.clone(), max_norm=0.5), (0, 3), (-5, -1, 4), "has {} at index 2"
    ),
    "_embedding_bag": Case(lambda x, n: F.embedding_bag(ids(n), x.T, tensor([0, 1])), *FROM_0, "has {} at index 2"),
    "_embedding_bag: offsets": Case(
        lambda x, n: F.embedding_bag(ids(2), x, ids(n)), (1, 3), (-1, 4), "offsets has {} at index 2"
    ),
    "_embedding_bag: order": Case(lambda x, n: F.embedding_bag(ids(2), x, ids(n)), (2,), (0,), "must not decrease"),
    "_embedding_bag_forward_only": Case(
        lambda x, n: F.embedding_bag(ids(n), x.detach().T, tensor([0, 3]), include_last_offset=True),
        *(*FROM_0, "has {} at index 2"),
    ),
    "one_hot": Case(lambda x, n: F.one_hot(ids(n), 4), *FROM_0, CLASSES),
    "one_hot: inferred": Case(lambda x, n: F.one_hot(ids(n)), (0, 9), (-1,), "has {} at index 2"),
    "nll_loss_forward": Case(lambda x, n: F.cross_entropy(x, ids(n)), (0, 3, -100), (-1, 4, 255), CLASSES),
    "nll_loss_forward: ignored": Case(
        lambda x, n: F.nll_loss(x, ids(n), ignore_index=255, reduction="none"), (255,), (-100,), CLASSES
    ),
    "nll_loss_forward: bytes": Case(lambda x, n: F.nll_loss(x, ids(n).byte()), (3,), (156,), CLASSES),
    "nll_loss_forward: one row": Case(lambda x, n: F.cross_entropy(x[0], tensor(n)), *FROM_0, "target is {}"),
    "nll_loss2d_forward": Case(
        lambda x, n: F.cross_entropy(x.T[None, :, None], ids(n)[None, None]),
        *((0, 3, -100), (-1, 4), "has {} at index (0, 0, 2), but there are 4 classes"),
    ),
    "multi_margin_loss": Case(lambda x, n: F.multi_margin_loss(x, ids(n)), (0, 3), (-100, 4), CLASSES),
    "multilabel_margin_loss_forward": Case(
        lambda x, n: F.multilabel_margin_loss(x[0], tensor([0, 1, n, -1])), (-1, 3), (4,), CLASSES
    ),
    "_ctc_loss": Case(lambda x, n: ctc(x, tensor([[1, -100], [2, n]]), (1, 2)), (1, 3), (-1, 4), TARGETS),
    "_ctc_loss: tensor": Case(lambda x, n: ctc(x, tensor([[1, 9], [2, n]]), torch.tensor([1, 2])), (3,), (4,), TARGETS),
    "_ctc_loss: one row": Case(
        lambda x, n: F.ctc_loss(x.detach(), tensor([[1, n, 9]]), tensor(3), tensor(2)), (3,), (4,), "targets has {} at"
    ),
    "_cudnn_ctc_loss": Case(
        lambda x, n: ctc(x, torch.tensor([2, 1, n], dtype=torch.int32), (1, 2)), (3,), (-1, 4), CLASSES
    ),
    "binary_cross_entropy": Case(
        lambda x, p: F.binary_cross_entropy(with_value(x, p), x.detach()), *UNIT, "input has {} at row 1, column 2"
    ),
    "binary_cross_entropy: target": Case(
        lambda x, p: F.binary_cross_entropy(x, with_value(x.detach(), p)), *UNIT, "target has {} at row 1, column 2"
    ),
    "multinomial": Case(
        lambda x, p: with_value(x, p).multinomial(1), (0.0, 1e30), (-0.001, INF, NAN), "has {} at row 1, column 2"
    ),
    "multinomial: empty row": Case(
        lambda x, p: assign(x, 1, p).multinomial(2, True), (1e-30,), (0.0,), "has 0 at index 1, but each row needs"
    ),
    "bernoulli": Case(lambda x, p: torch.bernoulli(with_value(x.detach(), p), out=randn(3, 4)), *UNIT, "has {} at row"),
    "bernoulli_": Case(lambda x, p: with_value(x, p).bernoulli(), *UNIT, "has {} at row 1, column 2"),
    "binomial": Case(lambda x, p: torch.binomial(x.detach() * 9, with_value(x.detach(), p)), *UNIT, "prob has {} at"),
    "binomial: count": Case(
        lambda x, n: torch.binomial(with_value(x.detach(), n), x.detach()), (0.0, 9.0), (-1.0, NAN), "count has {} at"
    ),
    "poisson": Case(lambda x, p: torch.poisson(with_value(x, p)), (0.0, 9.0), (-0.001, NAN), "has {} at row 1"),
    "_assert_async": Case(lambda x, n: torch._assert_async(tensor([n])) or x, (-1, 2), (0,), "condition is {}"),
}
TWO_OPERATORS = ("embedding_renorm_", "repeat_interleave", "repeat_interleave: negative", "index_fill_: tensor")
TWO_OPERATORS += ("_pack_padded_sequence: rows",)  # It sorts them with index_select.


def outcome(case, value):
    torch.manual_seed(0)
    x = torch.rand(3, 4).to(DEVICE).requires_grad_()
    out = case.call(x, value)
    gradient = torch.autograd.grad(out.sum(), x) if out.requires_grad else ()
    return out, gradient, torch.rand(2, device=DEVICE)


def find_case(name):
    operator = name.partition(":")[0]
    if not (hasattr(torch.ops.aten, operator) or operator in functions_without_kernels()):
        pytest.skip("this torch lacks the operator")
    return CASES[name]


@pytest.fixture(params=CASES)
def case(request):
    return find_case(request.param)


def test_every_rule_has_a_case():
    assert RULES["miopen_ctc_loss"] is RULES["_cudnn_ctc_loss"]  # The same case reaches it on an AMD GPU.
    tried = {name.partition(":")[0] for name in CASES} | NO_CPU_KERNEL | {"miopen_ctc_loss"}
    assert tried == {*RULES, *FUNCTION_RULES}


CHECKED = (
    (ROOT / "docs/reference/guard.md")
    .read_text(encoding="utf-8")
    .partition("## What is checked")[2]
    .partition("\n## ")[0]
)
DOCUMENTED = [name for cell in re.findall(r"^\| (.*?) \|", CHECKED, re.M) for name in re.findall("`(.*?)`", cell)]
CASE_OF = {
    "x[index]": "index",
    "x[index] = value": "_index_put_impl_",
    "index_put": "_index_put_impl_: sum",
    "index_fill": "index_fill_",
    "put": "put_",
    "embedding_bag": "_embedding_bag",
    "max_norm": "embedding_renorm_",
    "multilabel_margin_loss": "multilabel_margin_loss_forward",
    "cross_entropy": "nll_loss_forward",
    "nll_loss": "nll_loss_forward: ignored",
    "ctc_loss": "_ctc_loss",
    "masked_scatter": "masked_scatter_",
    "grouped_mm": "_grouped_mm",
    "pack_padded_sequence": "_pack_padded_sequence",
    "nested_tensor_from_jagged": "jagged",
    "check_invariants": CSR,
    "torch._assert_async": "_assert_async",
}
"""Where the manual's name for an operation is not its case's."""


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if f"_{name}" not in NO_CPU_KERNEL])
def test_every_documented_operation_refuses_a_bad_input(name):
    """`test_scaled_groups` has those without a CPU kernel."""
    case = find_case(CASE_OF.get(name, name))
    with guard_indices(), pytest.raises(InputError):
        outcome(case, case.invalid[0])


def test_every_rule_is_documented():
    rules = {**RULES, **FUNCTION_RULES}
    operators = (CASE_OF.get(name, name).partition(":")[0] for name in DOCUMENTED)
    documented = {(rules.get(name) or rules[f"_{name}"]).title for name in operators}
    assert documented == {rule.title.rstrip("_") for rule in rules.values()}


def test_take_along_dim_counts_from_the_end_where_torch_does():
    def call(device):
        return torch.ones(2, 3, device=device).take_along_dim(torch.tensor([[-3]], device=device), 1)

    try:
        expected = call("cpu")
    except RuntimeError:
        expected = None
    same_or_refused(call, expected is None)


def test_valid_values_give_the_same_bits_gradients_and_random_stream(case):
    expected = [outcome(case, value) for value in case.valid]
    with guard_indices():
        torch.testing.assert_close([outcome(case, value) for value in case.valid], expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_other_values_are_named(case, mode):
    with guard_indices(), mode():
        for value in case.invalid:
            with pytest.raises(InputError, match=re.escape(case.says.format(value))):
                outcome(case, value)


@pytest.mark.simulated
def test_one_sync_at_most(case):
    with simcuda.counting() as stock:
        outcome(case, case.valid[0])
    with guard_indices(), simcuda.counting() as guarded:
        outcome(case, case.valid[0])
    assert guarded.syncs - stock.syncs <= (2 if any(case is CASES[name] for name in TWO_OPERATORS) else 1)


@pytest.mark.simulated
def test_a_mask_alone_costs_nothing():
    x = randn(3, 4)
    with simcuda.counting() as stock:
        x[x > 0]
    with guard_indices(), simcuda.counting() as guarded:
        x[x > 0]
    assert guarded.events == stock.events


def matrix(shape, dtype=torch.bfloat16):
    """Row-major, or column-major if the shape ends in T."""
    x = torch.ones((2, 32, 32)[3 - int(shape[0]) :], device=DEVICE).to(dtype)
    return x.mT if shape.endswith("T") else x


@pytest.mark.simulated
@pytest.mark.parametrize("right", ["2", "2T", "3", "3T"])
@pytest.mark.parametrize("left", ["2", "2T", "3", "3T"])
def test_groups_must_be_aligned_only_for_the_fused_kernel(left, right):
    def product(first, dtype=torch.bfloat16):
        offs = None if left[0] == right[0] == "3" else tensor([first, 31], torch.int32)
        return torch._grouped_mm(matrix(left, dtype), matrix(right, dtype), offs)

    any_size = (left, right) in (("2", "3"), ("2", "3T"), ("2T", "2")) or left[0] == right[0] == "3"
    with guard_indices(), simcuda.capability(9, 0):
        product(8), product(3, torch.float32)
        with simcuda.capability(8, 0):
            product(3)
        with contextlib.nullcontext() if any_size else pytest.raises(InputError, match="modulo 8 has 3 at index 0"):
            product(3)


@pytest.mark.simulated
def test_a_gradient_whose_layout_needs_aligned_groups():
    with guard_indices(), simcuda.capability(9, 0):
        out = torch._grouped_mm(matrix("2").requires_grad_(), matrix("3"), tensor([3, 32], torch.int32))
        out.backward(matrix("2"), retain_graph=True)
        with pytest.raises(InputError, match="multiple of 8"):
            out.backward(matrix("2T"))


@pytest.mark.simulated
@pytest.mark.parametrize("name", sorted(NO_CPU_KERNEL))
def test_scaled_groups(name):
    def product(*ends):
        left, right, scale = matrix("2", torch.float8_e4m3fn), matrix("2T", torch.float8_e4m3fn), randn(64)
        scales = ([scale], [1], [0]) * 2 if name.endswith("v2") else (scale, scale)
        getattr(torch.ops.aten, name)(left, right, *scales, tensor(ends, torch.int32))

    with guard_indices(), simcuda.capability(9, 0):
        for ends, says in {(16, 48): "has 48 at index 1", (16, 0): "not decrease", (8, 32): "multiple of 16"}.items():
            with pytest.raises(InputError, match=says):
                product(*ends)
        with pytest.raises(NotImplementedError):  # It has passed the guard.
            product(16, 32)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors():
    x = torch.eye(3).to_sparse(1)
    with guard_indices():
        assert x.index_select(0, torch.tensor([-3])).to_dense().tolist() == [[1, 0, 0]]
        for dim, index, low in ((0, 3, -3), (0, -4, -3), (-1, -1, 0)):
            with pytest.raises(InputError, match=f"has {index} at index 0.* from {low} to 2"):
                x.index_select(dim, torch.tensor([index]))
        assert torch.sparse_csc_tensor([0, 0], torch.arange(0), [], (3, 1), check_invariants=True).shape == (3, 1)
        with pytest.raises(InputError, match="row_indices has 3 at index 0, but there are 3 rows"):
            torch.sparse_csc_tensor([0, 1], [3], [1.0], (3, 1), check_invariants=True)


HOST_ERRORS = {
    "negative lengths that the host reads": lambda x: segments(x, lengths=ids(-1)),
    "a length of 0": lambda x: pack(x, [1, 1, 1, 0]),
    "a transcript longer than its row": lambda x: ctc(x, tensor([[9], [9]]), (1, 2)),
    "a missing dimension to take along": lambda x: x.take_along_dim(column(9), 5),
    "an integer subscript": lambda x: x[9],
    "a 0-D subscript": lambda x: x[tensor(9)],
    "a mask of another shape": lambda x: x[tensor([True])],
    "too many subscripts": lambda x: x[ids(9), ids(9), ids(9)],
    "subscripts that do not broadcast": lambda x: x[ids(9), tensor([0, 1])],
    "a subscript into nothing": lambda x: x[:0][ids(9)],
    "a float subscript": lambda x: x[ids(9).float()],
    "a value of another shape": lambda x: assign(x, ids(9), randn(7)),
    "a missing dimension": lambda x: x.gather(5, column(9)),
    "an index of another rank": lambda x: x.gather(1, ids(9)),
    "a source of another dtype": lambda x: x.index_add_(0, ids(9), x.double()),
    "a batch of another size": lambda x: F.cross_entropy(x[:2], ids(9)),
    "no classes": lambda x: F.multi_margin_loss(x[:, :0], ids(9)),
    "float classes": lambda x: F.nll_loss(x, ids(9).float()),
    "int32 for one_hot": lambda x: F.one_hot(ids(9).int(), 4),
    "too many samples": lambda x: with_value(x, NAN).multinomial(5),
    "negative repeats that the host reads": lambda x: x.repeat_interleave(ids(-1), 0),
}


@pytest.mark.parametrize("name", HOST_ERRORS)
def test_what_torch_refuses_on_the_host_passes_unchanged(name):
    with pytest.raises((IndexError, RuntimeError, ValueError)) as stock:
        HOST_ERRORS[name](randn(3, 4))
    with guard_indices(), pytest.raises(stock.type) as guarded:
        HOST_ERRORS[name](randn(3, 4))
    assert (guarded.type, str(guarded.value)) == (stock.type, str(stock.value))


def test_values_that_no_kernel_reads_are_not_refused():
    x = randn(3, 4)
    with guard_indices():
        assert x[tensor([False] * 3), tensor([9])].shape == (0,)
        assert x[ids(0)[:0], tensor([9])].shape == (0,)
        assert x[:0].bernoulli_(tensor(2.0)).shape == (0, 4)
        assert F.cross_entropy(x, x.softmax(1)).isfinite()  # Soft targets.


def test_a_backward_that_accepts_less_than_its_forward():
    with guard_indices():
        out = randn(3).index_fill(0, tensor([-1]), randn(grad=True))
        with pytest.raises(InputError, match="In index_select, index has -1"):
            out.sum().backward()


def test_a_refusal_changes_nothing():
    x, state = torch.ones(3, 4, device=DEVICE), torch.get_rng_state()
    with guard_indices():
        for call in (lambda: x.index_fill_(1, ids(4), 5), lambda: x.bernoulli_(x * 2), lambda: (-x).multinomial(1)):
            with pytest.raises(InputError):
                call()
    assert (x == 1).all()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("caught", [IndexError, RuntimeError])
def test_a_program_still_catches_the_error_of_a_cpu_tensor(caught):
    with guard_indices(), pytest.raises(caught, match="from -2 to 1"):
        torch.ones(2)[torch.tensor([2])]


# Whether negative indices count from the end in the CUDA kernel, and a call along `dim` with a 1-D index.
ALONG = {
    "subscript": (True, lambda x, dim, i: x[(slice(None),) * dim + (i,)]),
    "assignment": (True, lambda x, dim, i: assign(x, (slice(None),) * dim + (i,), 1)),
    "index_fill": (True, lambda x, dim, i: x.index_fill(dim, i, 1)),
    "index_select": (False, lambda x, dim, i: x.index_select(dim - x.ndim, i)),
    "index_add": (False, lambda x, dim, i: x.index_add(dim, i, slices(x, dim, i))),
    "index_copy": (False, lambda x, dim, i: x.index_copy(dim, i, slices(x, dim, i))),
    "gather": (False, lambda x, dim, i: x.gather(dim, spread(x, dim, i))),
    "scatter": (False, lambda x, dim, i: x.scatter(dim - x.ndim, spread(x, dim, i), 1)),
    "scatter_add": (False, lambda x, dim, i: x.scatter_add(dim, spread(x, dim, i), slices(x, dim, i))),
    "embedding": (False, lambda x, dim, i: F.embedding(i, x.movedim(dim, 0).reshape(x.shape[dim], -1))),
    "one_hot": (False, lambda x, dim, i: F.one_hot(i, x.shape[dim])),
    "cross_entropy": (False, lambda x, dim, i: F.cross_entropy(x.new_ones(len(i), x.shape[dim]), i, reduction="sum")),
}


def slices(x, dim, index):
    return x.new_ones(*x.shape[:dim], len(index), *x.shape[dim + 1 :])


def spread(x, dim, index):
    return index.view(-1, *[1] * (x.ndim - dim - 1)).expand_as(slices(x, dim, index))


def same_or_refused(call, would_assert):
    """The CPU kernels check what the CUDA ones assert, so they confirm the expectation."""
    try:
        expected = call("cpu")
    except (IndexError, RuntimeError):
        expected = None
    assert (expected is None) == would_assert
    with guard_indices(), pytest.raises(InputError) if would_assert else contextlib.nullcontext():
        assert call(DEVICE).shape == expected.shape


@pytest.mark.parametrize("name", ALONG)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 2), st.lists(st.integers(-5, 4), max_size=3))
def test_indices_are_refused_exactly_where_a_device_would_assert(name, shape, dim, index):
    (wraps, call), dim = ALONG[name], dim % len(shape)
    would_assert = any(not (-shape[dim] if wraps else 0) <= n < shape[dim] for n in index)
    same_or_refused(
        lambda device: call(torch.ones(shape, device=device), dim, torch.tensor(index, device=device).long()),
        would_assert,
    )


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.lists(st.integers(-1, 3), min_size=3, max_size=3))
def test_compressed_indices_are_refused_exactly_where_a_device_would_assert(inner, columns):
    ends = [0, *inner, 3]
    rows = [columns[start:stop] for start, stop in itertools.pairwise(ends)]
    is_valid = ends == sorted(ends) and all(row == sorted(set(row) & {0, 1, 2}) for row in rows)

    def call(device):
        indices = torch.tensor(ends, device=device), torch.tensor(columns, device=device)
        return torch._validate_compressed_sparse_indices(True, *indices, len(rows), 3, 3) or indices[0]

    same_or_refused(call, not is_valid)


DRAWS = {
    "bce": (lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), lambda row: all(0 <= p <= 1 for p in row)),
    "bernoulli": (torch.bernoulli, lambda row: all(0 <= p <= 1 for p in row)),
    "multinomial": (lambda p: p.multinomial(1), lambda row: all(0 <= p < INF for p in row) and sum(row) > 0),
}


@pytest.mark.parametrize("name", DRAWS)
@given(st.lists(st.sampled_from([0.0, -0.0, 0.5, 1.0, 1.0, 2.0, -1e-30, INF, NAN]), min_size=1, max_size=3))
def test_probabilities_are_refused_exactly_where_a_device_would_assert(name, row):
    call, accepts = DRAWS[name]
    same_or_refused(lambda device: call(torch.tensor(row, device=device)), not accepts(row))


@pytest.mark.cpu_only
def test_other_kinds_of_tensor_reach_their_own_kernels():
    index = torch.tensor([1])
    with warnings.catch_warnings(), guard_indices():
        warnings.simplefilter("ignore")
        assert torch.empty(3, 4, device="meta")[index + 9].shape == (1, 4)
        assert torch.eye(3).to_sparse().index_select(0, index).to_dense().tolist() == [[0, 1, 0]]
        assert (torch.ones(2) * 1j).conj()[index] == -1j
