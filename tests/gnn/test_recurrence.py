"""The CPU LSTM kernel, against `nn.LSTM` in float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from safeops._core import backends
from safeops.gnn import Graph, TemporalGATEncoder, _recurrence
from tests.gnn.graphs import EDGES, NODES, assert_all_near, with_gradients
from tests.support import assert_near

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not backends.HAS_CUSTOM_OPS, reason="needs torch 2.4")]


@pytest.fixture(autouse=True)
def _outputs_start_as_nan(monkeypatch):
    from safeops_kernels import _launch

    monkeypatch.setattr(
        _launch, "allocate", lambda like, *shape, dtype=None: like.new_full(shape, torch.nan, dtype=dtype)
    )


@pytest.mark.parametrize(
    ("steps", "rows", "width", "size", "layers", "shown"),
    [
        (1, 1, 16, 16, 1, 1),
        (5, 8, 32, 16, 2, 5),
        (7, 23, 16, 48, 1, 2),
        (3, 300, 16, 16, 3, 1),
        (4, 13, 272, 272, 1, 4),
    ],
)
@pytest.mark.parametrize("has_state", [False, True])
def test_outputs_and_gradients(steps, rows, width, size, layers, shown, has_state):
    lstm, x = nn.LSTM(width, size, layers), torch.randn(rows, steps, width).transpose(0, 1)
    state, found = [torch.randn(layers, rows, size) for _ in range(2 * has_state)], []
    for run, dtype in ((_recurrence.by_kernel, torch.float32), (_recurrence.by_module, torch.float64)):
        own, inputs = copy.deepcopy(lstm).to(dtype), [part.detach().to(dtype).requires_grad_() for part in (x, *state)]
        outputs = run(own, inputs[0], tuple(inputs[1:]) or None, shown)
        total = sum((out * torch.linspace(-1, 2, out.numel()).view_as(out)).sum() for out in outputs)
        found.append((*outputs, *torch.autograd.grad(total, (*inputs, *own.parameters()))))
        with torch.no_grad():
            assert_all_near(run(own, inputs[0], tuple(inputs[1:]) or None, shown), outputs, 1e-12)
    assert_all_near(*found, 1e-5)


@pytest.mark.parametrize("used", [0, 2])
def test_a_loss_on_the_outputs_or_the_cell_alone(used):
    lstm, x = nn.LSTM(16, 16), torch.randn(4, 3, 16, requires_grad=True)
    runs = (_recurrence.by_kernel, _recurrence.by_module)
    assert_near(*(torch.autograd.grad(run(lstm, x, None, 4)[used].sum(), x)[0] for run in runs), 1e-5)


def test_the_activations_over_the_whole_range():
    from safeops_kernels.lstm import _cpu

    sizes = np.geomspace(1e-30, 1e30, 2000, dtype=np.float32)
    for x in (*sizes, *-sizes, 0, np.inf, -np.inf):
        assert _cpu._tanh(np.float32(x)) == pytest.approx(np.tanh(float(x)), rel=4e-7, abs=0)
    assert np.isnan(_cpu._tanh(np.float32("nan")))


def test_nan_stays_in_its_row():
    x = torch.randn(3, 7, 16)
    x[1, 2, 5] = torch.nan
    outputs = _recurrence.by_kernel(nn.LSTM(16, 16), x, None, 3)[0]
    assert outputs.isnan().any(2).nonzero().tolist() == [[1, 2], [2, 2]]


def test_the_matmul_refuses_operands_that_do_not_fit():
    from safeops_kernels.lstm import _matmul

    with pytest.raises(ValueError, match="do not fit"):
        _matmul.add_product(np.zeros((2, 16), np.float32), np.zeros((2, 4), np.float32), _matmul.new_panels(3, 16))


@pytest.mark.parametrize("shown", [1, 3])
def test_the_operator(shown):
    from safeops_kernels.lstm.op import lstm

    shapes = (3, 2, 16), (64, 16), (64, 16), (64,), (2, 16), (2, 16)
    arguments = *(torch.randn(shape, requires_grad=True) for shape in shapes), shown, True
    assert set(torch.library.opcheck(lstm, arguments).values()) == {"SUCCESS"}


def encoders():
    models = [
        TemporalGATEncoder(3, 16, 2, Graph(EDGES.cpu(), NODES), None, 2, 0.0, backend=b)
        for b in ("kernel", "reference")
    ]
    models[1].load_state_dict(models[0].state_dict())
    return models


def test_the_encoder_takes_the_kernel_with_masks_and_state():
    x, mask, state = torch.randn(2, NODES, 5, 3), torch.rand(2, NODES, 5) > 0.2, torch.randn(2, 2, 2 * NODES, 16)
    ours, theirs = encoders()
    assert [_recurrence.uses_kernel(m.lstm, x, m.gnn.backend) for m in (ours, theirs)] == [True, False]
    found = (with_gradients(m(x, tuple(state), mask=mask, last_steps=2), list(m.parameters())) for m in (ours, theirs))
    assert_all_near(*found, 1e-4)


@pytest.mark.slow
def test_the_encoder_compiles_with_the_kernel():
    model, x = encoders()[0], torch.randn(NODES, 5, 3)
    compiled = torch.compile(model, backend="aot_eager")
    assert_all_near(*(with_gradients(m(x), list(model.parameters())) for m in (compiled, model)))


@pytest.mark.parametrize("change", ["hook", "weight norm", "dropout", "no bias", "double"])
def test_an_lstm_that_the_user_changed_is_called(change):
    x, results = torch.randn(NODES, 5, 3), []
    for model in encoders():
        torch.manual_seed(1)
        if change == "hook":
            model.lstm.register_forward_hook(lambda _, args, out: (2 * out[0], out[1]))
        elif change == "weight norm":
            nn.utils.parametrizations.weight_norm(model.lstm, "weight_hh_l0")
        elif change == "double":
            model, x = model.double(), x.double()
        else:
            model.lstm = nn.LSTM(16, 16, 2, **({"dropout": 0.5} if change == "dropout" else {"bias": False}))
        assert not _recurrence.uses_kernel(model.lstm, x, "kernel")
        results.append(model(x))
    assert_all_near(*results, 1e-4)


@pytest.mark.parametrize("fault", ["input width", "short bias", "float64"])
def test_weights_that_do_not_fit_never_reach_the_kernel(fault):
    model = encoders()[0]
    if fault == "input width":
        model.lstm = nn.LSTM(32, 16)
    elif fault == "float64":
        model.lstm.double()
    else:
        model.lstm.bias_hh_l0 = model.lstm.bias_ih_l0 = nn.Parameter(torch.zeros(16))
        assert not _recurrence.uses_kernel(model.lstm, torch.zeros(1), "kernel")
        return
    with pytest.raises((RuntimeError, ValueError), match="input"):
        model(torch.randn(NODES, 5, 3))


def test_a_graph_traced_without_gradients_still_gives_them():
    from safeops_kernels.lstm.op import lstm

    inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((3, 2, 16), (64, 16), (64, 16), (64,), (2, 16), (2, 16))
    ]
    assert_all_near(*(with_gradients(lstm(*inputs, 2, kept)[:2], inputs) for kept in (False, True)), 0)


def test_the_state_can_be_detached_in_place():
    _, hidden, cell = encoders()[0](torch.randn(NODES, 5, 3))
    assert not any(part.detach_().requires_grad for part in (hidden, cell))


def test_forward_mode_takes_the_reference():
    layer, x = encoders()[0].gnn, torch.randn(NODES, 16)
    layer.backend, graph = "auto", Graph(EDGES.cpu(), NODES)
    tangent = torch.func.jvp(lambda x: layer(x, graph), (x,), (x,))[1]
    assert_near(tangent, (layer(1.001 * x, graph) - layer(0.999 * x, graph)) / 0.002, 1e-2)


@pytest.mark.parametrize("output", [0, 2])
def test_a_second_derivative_names_the_reference(output):
    model, x = encoders()[0], torch.randn(NODES, 5, 3, requires_grad=True)
    model.mix_state = False
    (grad,) = torch.autograd.grad(model(x)[output].square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match='backend="reference"'):
        grad.sum().backward()


def test_a_kernel_compiles_where_nothing_can_be_cached():
    from safeops_kernels._numba import njit

    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # It has no file beside which to keep a cache.
    assert njit()(namespace["double"])(4) == 8
