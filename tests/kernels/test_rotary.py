import pytest
import torch

from safeops import UnsupportedError
from safeops.rope import apply_rotary_pos_emb
from tests.support import DEVICE, assert_near, randn

pytestmark = pytest.mark.usefixtures("launches")

LAYOUTS = {
    "heads first": lambda h, d: ((2, h, 7, d), (2, 7), 1),
    "tokens first": lambda h, d: ((2, 7, h, d), (1, 7), 2),
    "packed": lambda h, d: ((11, h, d), (11,), 1),
    "empty": lambda h, d: ((0, h, d), (0,), 1),
}


def check(layout, size, rotary, interleaved, dtype=torch.float32, angles=torch.float32):
    """Against float64. The angles' halves differ, which a transposed rotation must get right."""
    q_shape, tokens, axis = LAYOUTS[layout](6, size)
    q, k = (
        randn(*q_shape, dtype=dtype, grad=True),
        randn(*LAYOUTS[layout](2, size)[0], dtype=dtype, grad=True),
    )
    cos, sin = randn(*tokens, rotary, dtype=angles), randn(*tokens, rotary, dtype=angles)
    options = {"unsqueeze_dim": axis, "interleaved": interleaved}
    got = apply_rotary_pos_emb(q, k, cos, sin, **options, backend="kernel")
    wanted = apply_rotary_pos_emb(*(x.double() for x in (q, k, cos, sin)), **options, backend="reference")
    assert got[0].dtype == torch.promote_types(dtype, angles)
    grads = [randn(*x.shape, dtype=x.dtype) for x in got]
    got += torch.autograd.grad(got, (q, k), grads)
    wanted += torch.autograd.grad(wanted, (q, k), [grad.double() for grad in grads])
    for actual, expected in zip(got, wanted, strict=True):
        assert_near(actual, expected, 2 * torch.finfo(actual.dtype).eps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "rotary"), [(64, 64), (2, 2), (80, 80), (96, 24), (7, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_matches_the_reference_in_one_launch_each_way(layout, size, rotary, interleaved, launches):
    check(layout, size, rotary, interleaved)
    assert launches == ["_rotate"] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(dtype, autocast):
    check("heads first", 48, 32, False, dtype, torch.float32 if autocast else dtype)


def test_offsets_past_int32():
    store = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    q = store.as_strided((3, 1, 1, 8), (2**30, 8, 8, 1)).copy_(randn(3, 1, 1, 8))
    one = q.new_ones(1, 1, 8)
    assert torch.equal(apply_rotary_pos_emb(q, q, one, 0 * one, backend="kernel")[0], q)


def test_learned_angles_take_the_reference(kernels_by_default):
    q, cos = randn(3, 2, 8), randn(3, 8, grad=True)
    apply_rotary_pos_emb(q, q, cos, cos)[0].sum().backward()
    assert cos.grad is not None
    assert kernels_by_default == []
    with pytest.raises(UnsupportedError, match="no gradient for cos"):
        apply_rotary_pos_emb(q, q, cos, cos, backend="kernel")


def test_opcheck():
    from safeops_kernels.rotary import rotate

    q, k = (randn(2, heads, 3, 8).transpose(1, 2).requires_grad_() for heads in (4, 2))
    args = (q, k, randn(1, 3, 8), randn(1, 3, 8), torch.float32, False, False)
    assert set(torch.library.opcheck(rotate.registered, args).values()) == {"SUCCESS"}
