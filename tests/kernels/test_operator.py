"""Plain calls pass the dispatcher by, and whatever needs to see an operator still does."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from safeops._core import backends

pytestmark = pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="operators need torch 2.4")


@pytest.fixture(scope="module")
def scaled():
    from safeops_kernels._operator import operator

    @operator("safeops_test::scaled")
    def scaled(x: torch.Tensor, factors: list[torch.Tensor]) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() * factors[0].numpy())  # No tracer could follow this.

    scaled.register_fake(lambda x, factors: torch.empty_like(x))
    scaled.register_autograd(
        lambda ctx, grad: (scaled(grad, list(ctx.saved_tensors)), [None]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),
    )
    return scaled


THREE = [torch.tensor(3.0)]


def test_a_plain_call_and_its_backward_reach_no_dispatcher(scaled, monkeypatch):
    monkeypatch.setattr(scaled, "registered", None)
    x = torch.nn.Parameter(torch.ones(2))
    assert torch.autograd.grad(scaled(x, THREE).sum(), x)[0].tolist() == [3, 3]
    with torch.no_grad():
        assert not scaled(x, THREE).requires_grad


def test_compilers_and_tracers_get_the_operator(scaled):
    def function(x):
        return scaled(x, THREE)

    x = torch.ones(2)
    for traced in (torch.compile(function, fullgraph=True, backend="aot_eager"), make_fx(function)(x)):
        assert traced(2 * x).tolist() == [6, 6]


def test_tensors_without_values_get_the_fake(scaled):
    with FakeTensorMode():
        fake = torch.ones(2), [torch.ones(())]
    assert scaled(*fake).shape == scaled(torch.ones(2, device="meta"), [torch.ones((), device="meta")]).shape == (2,)
