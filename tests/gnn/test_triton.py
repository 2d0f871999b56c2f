"""The GPU kernels against the reference."""

import pytest
import torch

from safeops.gnn import GATv2, Graph, _operation
from tests.gnn.graphs import (
    EDGES,
    NODES,
    SCORES,
    assert_all_near,
    assert_kernel_is_reference,
    everything,
    operands,
    randomised,
    with_gradients,
)
from tests.support import DEVICE, assert_near, randn, tensor

# Node 1 receives nine edges and node 2 sends nine.
HUBS = tensor([[0, 3, 2, 2, 2, 2, 2, 4, 0, 2, 2, 2, 2], [1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 3, 3, 0]])
DEGREES = [[1], [40], [0, 2, 0, 19, 1, 7, 0], [1, 36, 3], [18, 18], [3] * 9]


def results(*args, **options):
    function, inputs = everything(*args, **options)
    return with_gradients(function(*inputs), inputs)


def on_both_backends(layer, call, inputs):
    for layer.backend in ("kernel", "reference"):
        yield with_gradients(call(), [*inputs, *layer.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 1, "concat": False, "varying": False},
        pytest.param({"size": 300, "snapshots": 5, "concat": False}, marks=pytest.mark.slow),
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_every_option(options, short_runs):
    tolerance = 2**-8 if "dtype" in options else 1e-4
    assert_all_near(results("kernel", **options), results("reference", **options), tolerance)
    assert set(short_runs) == {"_graph_forward", "_graph_targets", "_graph_sources", "_graph_join"}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("hub", "launches_made"), [(4, 6), (64, 3)])
def test_each_score_with_every_operand(score, hub, launches_made, short_runs, monkeypatch):
    from safeops_kernels.graph_attention import sorting

    monkeypatch.setattr(sorting, "HUB", hub)
    assert_kernel_is_reference(*operands(score, HUBS, (NODES, 4), mean=hub == 4, shared=hub == 4))
    assert len(short_runs) == launches_made


@pytest.mark.slow
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("heads", "size"), [(1, 1), (3, 16), (8, 8), (6, 20), (2, 1024)])
def test_heads_of_any_number_and_size(score, heads, size, triton_kernels):
    features, problem = operands(score, HUBS, (NODES, 4), heads, size, snapshots=1, mean=False)
    assert_kernel_is_reference(features._replace(dst=features.dst / size), problem)


@pytest.mark.slow
@pytest.mark.parametrize("varying", [False, True])
def test_hubs_that_cross_windows_of_edges_and_tiles_of_snapshots(varying, short_runs, monkeypatch):
    from safeops_kernels.graph_attention import _gpu, _tiles

    monkeypatch.setattr(_operation, "KEPT", 0)
    monkeypatch.setattr(_tiles, "GPU_TILE", 2 * 18 * 2)
    monkeypatch.setattr(_gpu, "EDGE_TILE", 2 * 4 * 6)
    assert_all_near(*(results(backend, edges=HUBS, varying=varying) for backend in ("kernel", "reference")), 1e-4)
    assert short_runs.count("_graph_forward") == 5 + 3  # Two snapshots in windows of 4 edges, and one in windows of 8.


@pytest.mark.parametrize("edges", [EDGES, EDGES[:, 4:5], EDGES[:, :0]], ids=["edges", "one", "none"])
def test_no_option(edges, short_runs):
    layer, x, graph = randomised(GATv2(4, 8, 2)), randn(NODES, 4, grad=True), Graph(edges, NODES, self_loops="keep")
    actual, expected = on_both_backends(layer, lambda: [layer(x, graph)], [x])
    assert_all_near(actual, expected)
    assert not actual[0][4].any()  # No incoming edge, no message.


@pytest.mark.parametrize("counts", [(NODES, 3), (4, 7)])
def test_sources_and_targets_of_their_own(counts, short_runs):
    layer, graph = randomised(GATv2((4, 5), 3, 2, edge_dim=2)), Graph(EDGES, counts, self_loops="keep")
    x, attr = (randn(2, counts[0], 4, grad=True), randn(2, counts[1], 5, grad=True)), randn(8, 2, grad=True)
    assert_all_near(*on_both_backends(layer, lambda: [layer(x, graph, edge_attr=attr)], [*x, attr]), 1e-4)
    assert "_graph_sources" in short_runs


def test_an_input_without_a_gradient_and_wider_than_the_heads(short_runs):
    layer, x, graph = randomised(GATv2(40, 2, 2)), randn(NODES, 40), Graph(EDGES, NODES)
    assert_all_near(*on_both_backends(layer, lambda: [layer(x, graph)], []), 1e-4)


def test_masked_edges_pass_on_no_nan(short_runs):
    layer, x, graph = randomised(GATv2(4, 3, 2)), randn(NODES, 4), Graph(EDGES, NODES, self_loops="keep")
    edge_mask, found = EDGES[0] != 3, []
    for layer.backend, filler in (("kernel", torch.nan), ("reference", 0.0)):
        own = x.index_fill(0, tensor([3]), filler).requires_grad_()
        out, (_, weights) = layer(own, graph, edge_mask=edge_mask, return_attention=True)
        upstream = torch.ones_like(out), torch.where(edge_mask[:, None], weights.detach(), filler)
        found.append((out, weights, *torch.autograd.grad((out, weights), (own, layer.attn), upstream)))
    assert_all_near(*found, 1e-4)


def test_huge_scores_still_give_weights_that_sum_to_one(short_runs):
    layer, graph = randomised(GATv2(4, 3, 2, backend="kernel")), Graph(HUBS, NODES)
    (_, target), weights = layer(1e8 * randn(NODES, 4), graph, return_attention=True)[1]
    assert_near(weights.new_zeros(NODES, 2).index_add(0, target, weights), weights.new_ones(NODES, 2), 1e-6)


@pytest.mark.parametrize("degrees", DEGREES, ids=str)
def test_a_hubs_runs_take_each_edge_once(degrees, short_runs, monkeypatch):
    from safeops_kernels.graph_attention import sorting

    monkeypatch.setattr(sorting, "HUB", 6)
    target = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees)).to(DEVICE)
    edges = torch.stack((target.flip(0), target))
    assert_kernel_is_reference(*operands("gat", edges, (len(degrees), len(degrees) + 1), heads=1, snapshots=1))


def sums_operands(degrees):
    target = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))[torch.randperm(sum(degrees))]
    target, starts = target.to(DEVICE), tensor([0, *degrees]).cumsum(0)
    return (100 * randn(len(target), 3)).round(), target, target.argsort(), starts  # Whole numbers add exactly.


@pytest.mark.parametrize("degrees", [[0], *DEGREES], ids=str)
def test_sums_by_node_take_each_edge_once(degrees, triton_kernels):
    from safeops_kernels.graph_attention.node_sums import node_sums

    values, target, *rest = sums_operands(degrees)
    assert torch.equal(node_sums(values, target, *rest), values.new_zeros(len(degrees), 3).index_add(0, target, values))


@pytest.mark.slow
def test_the_operator_for_sums_by_node(triton_kernels):
    from safeops_kernels.graph_attention.node_sums import node_sums

    values, *rest = sums_operands([0, 2, 3])
    assert set(torch.library.opcheck(node_sums.registered, (values.requires_grad_(), *rest)).values()) == {"SUCCESS"}
