import pickle

import numpy as np
import pytest
import torch

from safeops import GraphError
from safeops.gnn import Graph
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
