import pickle

import numpy as np
import pytest
import torch

from safeops import GraphError
from safeops.gnn import GATConv, GATv2, GATv2Conv, Graph, TemporalGATEncoder
from tests.gnn.graphs import import_dgl

PAIRS = [[0, 1, 1, 2], [1, 1, 2, 0]]


def pyg():
    return pytest.importorskip("torch_geometric.data").Data(edge_index=torch.tensor(PAIRS), num_nodes=4)


def networkx():
    graph = pytest.importorskip("networkx").empty_graph(4, pytest.importorskip("networkx").MultiDiGraph)
    graph.add_edges_from(zip(*PAIRS, strict=True))
    return graph


SOURCES = {
    "dgl": lambda: import_dgl().graph(tuple(PAIRS), num_nodes=4),
    "pyg": pyg,
    "scipy": lambda: pytest.importorskip("scipy.sparse").csr_matrix(([1] * 4, PAIRS), shape=(4, 4)),
    "networkx": networkx,
    "graph": lambda: Graph(PAIRS, 4, self_loops="replace"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_other_libraries_graphs(source):
    given = SOURCES[source]()
    assert Graph(given).edge_index.tolist() == [[0, 1, 1, 2, 0, 2, 3], [1, 1, 2, 0, 0, 2, 3]]
    assert Graph(given, self_loops="keep").edge_index.tolist() == PAIRS  # So the first call changed nothing.
    if source != "graph":
        with pytest.raises(GraphError, match="has 4 nodes"):
            Graph(given, 5)


@pytest.mark.parametrize(
    "make", [torch.tensor, np.array, lambda p: np.array(p, float), lambda p: tuple(map(torch.tensor, p))]
)
def test_edge_lists_are_copied(make):
    given = make(PAIRS)
    graph = Graph(given, self_loops="keep")
    given[0][0] = 2
    graph.edge_index.zero_()
    assert graph.edge_index.tolist() == pickle.loads(pickle.dumps(graph)).edge_index.tolist() == PAIRS
    assert (graph.num_nodes, graph.num_edges) == (3, 4)


def weighted(library, name):
    source, values = SOURCES[library](), torch.tensor([1.0, 2, 3, 4])
    if library == "scipy":
        return 2 * source
    if library == "networkx":
        source.edges[0, 1, 0][name] = 0.5
    else:
        (source.edata if library == "dgl" else source)[name] = values
    return source


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("dgl", "w"),
        ("pyg", "edge_attr"),
        ("pyg", "edge_weight"),
        ("pyg", "edge_type"),
        ("scipy", "other than 1"),
        ("networkx", "weight"),
        ("networkx", "length"),
    ],
)
def test_values_on_the_edges_are_used_or_refused(library, name):
    source, x, series, attr = weighted(library, name), torch.randn(4, 2), torch.randn(4, 2, 2), torch.randn(4)
    layer, encoder = GATv2(2, 3, 1, self_loops="replace"), TemporalGATEncoder(2, 3, 1, None)
    calls = [
        lambda graph: layer(x, graph),
        lambda graph: encoder(series, graph=graph),
        lambda graph: encoder(series, graph=[graph, graph]),
        lambda graph: encoder(series[:2], graph=graph, node_ids=[0, 2]),
        lambda graph: TemporalGATEncoder(2, 3, 1, graph, self_loops="keep")(series),
    ]
    for call in calls:
        for graph in (source, Graph(source), pickle.loads(pickle.dumps(Graph(Graph(source))))):
            with pytest.raises(GraphError, match=f"{name}.*would not use"):
                call(graph)
        call(Graph(source, edges_only=True))
    assert torch.equal(layer(x, Graph(source, edges_only=True)), layer(x, PAIRS))
    with_attr = GATv2(2, 3, 1, edge_dim=1)
    assert torch.equal(with_attr(x, source, edge_attr=attr), with_attr(x, PAIRS, edge_attr=attr))
    for conv in (kind(2, 3, 1, allow_zero_in_degree=True) for kind in (GATv2Conv, GATConv)):
        if library == "dgl":  # As for DGL's own layers, edata is only storage.
            assert torch.equal(conv(source, x), conv(PAIRS, x))
        else:
            with pytest.raises(GraphError, match="would not use"):
                conv(source, x)


@pytest.mark.cpu_only
def test_ids_labels_and_weights_of_one_are_not_values():
    data, graph, layer, x = pyg(), networkx(), GATv2(2, 3, 1), torch.randn(4, 2)
    data.edge_label, data.edge_label_index, data.x = torch.ones(4), data.edge_index, x
    graph.edges[0, 1, 0]["weight"] = 1
    for source in (data, graph, SOURCES["scipy"](), SOURCES["dgl"]().subgraph([0, 1, 2, 3])):
        torch.testing.assert_close(layer(x, source), layer(x, PAIRS))


def test_an_edge_index_brings_its_sizes():
    kind = pytest.importorskip("torch_geometric").EdgeIndex
    sizes = [(None, None), (7, 7), (7, None), (4, 9)]
    assert [Graph(kind(PAIRS, sparse_size=own), self_loops="keep").num_nodes for own in sizes] == [3, 7, 7, (4, 9)]


def test_self_loops():
    given = [[1, 0, 1, 0], [1, 1, 1, 1]]
    assert Graph(given).edge_index.tolist() == [[1, 0, 0, 0], [1, 1, 1, 0]]
    assert Graph(given, self_loops="replace").edge_index.tolist() == [[0, 0, 0, 1], [1, 1, 0, 1]]


def test_an_undirected_graph_has_both_directions():
    assert Graph(pytest.importorskip("networkx").path_graph(2), self_loops="keep").edge_index.tolist() == [
        [0, 1],
        [1, 0],
    ]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([[0, 3], [1, 0]], {"num_nodes": 3}, "Edge 1 has source 3"),
        ([[0], [-1]], {}, "target -1"),
        ([[0.5], [1]], {}, "0.5"),
        ([[np.nan], [1]], {}, "nan"),
        ([[0], [1_646_500_000]], {}, "unless num_nodes"),
        ([[0], [1]], {"num_nodes": 2**31}, "together"),
        ([[0, 1], [1, 2], [2, 0]], {}, "transpose"),
        ([[0, 1], [1]], {}, "ragged"),
        (torch.ones(2, 2, dtype=torch.bool), {}, "integer edges"),
        (torch.ones(2, 2).half(), {}, "rounds"),
        (torch.eye(2).to_sparse(), {}, "sparse"),
        (None, {}, "NoneType"),
        (PAIRS, {"self_loops": True}, "self_loops"),
    ],
)
def test_refused(source, options, message):
    with pytest.raises(GraphError, match=message):
        Graph(source, **options)


def test_named_nodes_are_refused():
    with pytest.raises(GraphError, match="relabel_nodes"):
        Graph(pytest.importorskip("networkx").path_graph(["spring", "mouth"]))
