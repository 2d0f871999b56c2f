"""The encoder with a graph for one call, or for each step."""

import copy
import pickle

import pytest
import torch

from safeops import GraphError, InputError
from safeops.gnn import Graph, TemporalGATEncoder, _steps
from tests.gnn.graphs import EDGES, NODES, assert_all_near, randomised, with_gradients
from tests.support import DEVICE, assert_near, host_syncs, randn, tensor

SERIES = [EDGES, EDGES[:, :0], EDGES[:, 2:6].flip(0), EDGES[:, 4:]]
STEPS = len(SERIES)


def encoder(graph=None, **options):
    torch.manual_seed(1)
    return randomised(TemporalGATEncoder(3, 6, 2, graph, dropout=0.0, num_heads=2, **options))


def own_graphs(x, series, options, attrs, masks, **call):
    """Each step from an encoder that has only that step's graph, and the state from the last one."""
    results = []
    for graph, attr, edge_mask in zip(series, attrs, masks, strict=True):
        model = encoder(graph if isinstance(graph, Graph) else Graph(graph, NODES), **options)
        attr, edge_mask = (
            e if e is None or x.ndim == 3 else e.unsqueeze(-1 - (e is attr) - 1) for e in (attr, edge_mask)
        )
        results.append(model(x, edge_attr=attr, edge_mask=edge_mask, **call))
    return torch.stack([own[0][..., step, :] for step, own in enumerate(results)], -2), *results[-1][1:]


@pytest.mark.parametrize("self_loops", ["ensure", "keep", "replace"])
@pytest.mark.parametrize(("batch", "joined"), [((), 2**22), ((2,), 3 * NODES * 12), ((2,), 1)])
def test_each_step_gives_what_its_own_graph_gives(backend, self_loops, batch, joined, monkeypatch):
    monkeypatch.setitem(_steps.JOINED, DEVICE.type, joined)
    options = {"self_loops": self_loops, "edge_dim": 2, "backend": backend}
    x, mask = randn(*batch, NODES, STEPS, 3, grad=True), randn(*batch, NODES, STEPS) > -1
    attrs = [randn(*batch[: step % 2], edges.shape[1], 2, grad=True) for step, edges in enumerate(SERIES)]
    masks = [randn(*batch, edges.shape[1]) > -0.5 for edges in SERIES]
    expected = own_graphs(x, SERIES, options, attrs, masks, mask=mask)
    model, call = encoder(**options), {"graph": SERIES, "mask": mask, "edge_attr": attrs, "edge_mask": masks}
    assert_all_near(*(with_gradients(own, [x, *attrs]) for own in (model(x, **call), expected)), 1e-4)
    assert_all_near(model(x, **call, last_steps=3), (expected[0][..., 1:, :], *expected[1:]), 1e-4)


@pytest.mark.parametrize("node_ids", [None, [3, 0, 2]])
def test_graphs_of_any_kind_keep_their_own_rules(node_ids):
    series = [Graph(SERIES[0], NODES, self_loops="keep"), [[], []], SERIES[2].tolist(), tuple(SERIES[3])]
    x, none = randn(NODES if node_ids is None else 3, STEPS, 3), [None] * STEPS
    assert_all_near(
        encoder()(x, graph=series, node_ids=node_ids), own_graphs(x, series, {}, none, none, node_ids=node_ids)
    )


def test_steps_with_equally_many_edges_may_be_tensors():
    model, x, attr = encoder(edge_dim=1), randn(NODES, STEPS, 3), randn(STEPS, 6)
    series = torch.randint(NODES, (STEPS, 2, 6)).to(DEVICE)
    assert_all_near(model(x, graph=series, edge_attr=attr), model(x, graph=list(series), edge_attr=list(attr)))


@pytest.mark.parametrize("source", [EDGES, EDGES.tolist(), tuple(EDGES), Graph(EDGES, NODES)], ids=type)
def test_one_graph_for_one_call(source):
    model, x, edge_mask = encoder(Graph([[0], [1]])), randn(NODES, 2, 3), randn(2, 8) > 0
    assert_all_near(model(x, graph=source, edge_mask=edge_mask), encoder(Graph(EDGES, NODES))(x, edge_mask=edge_mask))
    assert model(x[:2])[0].shape == (2, 2, 2)


@pytest.mark.parametrize("shape", [(0, NODES, STEPS), (NODES, 0)])
def test_empty_input(shape):
    assert encoder()(randn(*shape, 3), graph=SERIES[: shape[-1]])[0].shape == (*shape, 2)


def test_a_union_with_a_mask_gives_the_same():
    model, x = encoder(Graph(torch.cat(SERIES, 1), NODES), edge_dim=1), randn(NODES, STEPS, 3)
    step_of = torch.cat([torch.full_like(edges[0], step) for step, edges in enumerate(SERIES)])
    edge_mask, attr = step_of == torch.arange(STEPS, device=DEVICE)[:, None], randn(len(step_of))
    expected = model(x, graph=SERIES, edge_attr=[attr[own] for own in edge_mask])
    assert_all_near(model(x, edge_mask=edge_mask, edge_attr=attr), expected)


def test_the_cost_follows_the_edges_that_are_present():
    model, edges, x = encoder(mix_state=False, self_loops="keep"), [], randn(50, 40, 3)
    series = list(torch.randint(50, (40, 2, 20)).to(DEVICE))
    model.gnn.register_forward_pre_hook(lambda _, args: edges.append(args[0].shape[:2].numel() * args[1].num_edges))
    with host_syncs() as syncs:
        model(x, graph=series)
    model(x, graph=series, last_steps=2)
    assert edges == [40 * 20, 2 * 20]
    assert len(syncs) <= 3


def test_an_encoder_that_release_0_2_pickled_keeps_its_rule():
    model, x = encoder(EDGES, self_loops="keep"), randn(4, STEPS, 3)
    old = copy.deepcopy(model)
    del old.self_loops
    assert_near(pickle.loads(pickle.dumps(old))(x, graph=SERIES)[0], model(x, graph=SERIES)[0])


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("call", [{}, {"graph": SERIES}, {"graph": [[0], [4]]}, {"node_ids": range(NODES)}])
def test_time_before_nodes_is_named(batch, call):
    layout = r"\(B, T, N, F\)" if batch else r"\(T, N, F\)"
    with pytest.raises(GraphError, match=f"laid out as {layout}") as caught:
        encoder(Graph(EDGES, NODES))(randn(*batch, STEPS, NODES, 3), **call)
    assert "shuffled" not in str(caught.value)


@pytest.mark.parametrize(("windows", "nested"), [(3, False), (NODES, False), (3, True), (STEPS, True)])
@pytest.mark.parametrize("join", [list, torch.stack])
def test_a_graph_for_each_window_is_named_and_the_advice_works(windows, nested, join):
    model, x = encoder(), randn(windows, NODES, STEPS, 3)
    graphs = list(torch.randint(NODES, (windows, *[STEPS] * nested, 2, 6)).to(DEVICE))
    with pytest.raises(GraphError, match=r"windows of a batch share their graphs(?s:.*)x\.flatten\(0, 1\)"):
        model(x, graph=join(graphs))
    joined = torch.cat([edges + window * NODES for window, edges in enumerate(graphs)], -1)
    alone = [model(own, graph=graph)[0] for own, graph in zip(x, graphs, strict=True)]
    assert_near(model(x.flatten(0, 1), graph=joined)[0], torch.cat(alone))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"graph": None}, GraphError, "no graph of its own"),
        ({"graph": SERIES[:3]}, GraphError, "3 graphs but x has 4 steps"),
        ({"graph": [*SERIES[:2], tensor([[0, 1], [1, 5]]), EDGES], "last_steps": 1}, GraphError, "Edge 1 of step 2"),
        ({"graph": tensor([[0, 1], [1, 5]])}, GraphError, "Edge 1 has target 5"),
        ({"graph": [Graph(EDGES, NODES), Graph(EDGES), EDGES, EDGES]}, GraphError, "step 1 has 4 nodes"),
        ({"graph": Graph(EDGES, (NODES, NODES), self_loops="keep")}, GraphError, "bipartite"),
        ({"node_ids": range(NODES)}, GraphError, "how many nodes"),
        ({"edge_mask": randn(8) > 0}, InputError, "a list of 4 tensors"),
        ({"edge_mask": [randn(8) > 0] * STEPS}, InputError, r"Pass shape \(0,\)"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        encoder()(randn(NODES, STEPS, 3), **{"graph": SERIES} | options)
