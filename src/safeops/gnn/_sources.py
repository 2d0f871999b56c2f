"""Edge lists from the graph types that people have. None of their libraries is imported."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import Array, first, require_count
from safeops.errors import GraphError

MAX_SIZE = 2**31 - 1
"""The kernels count nodes and edges in int32."""


def _library(source: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(source).__mro__}


def _unpack(source: Any) -> tuple[Any, int | None]:
    """The [2, E] edges, and the node count if the source has one."""
    library = _library(source)
    if isinstance(source, Tensor):
        if source.layout != torch.strided:
            raise GraphError("The graph is a sparse tensor. Pass its [2, E] indices, sources first.")
        return source, None
    if "dgl" in library:
        if source.is_block or not source.is_homogeneous:
            raise GraphError("The DGL graph is a block or has several types. Pass dgl.to_homogeneous(graph).")
        return torch.stack(source.edges(order="eid")), source.num_nodes()
    if "torch_geometric" in library:
        if getattr(source, "edge_index", None) is None:
            raise GraphError("The PyG data has no edge_index. Pass homogeneous Data that has one.")
        return source.edge_index, source.num_nodes
    if "scipy" in library:
        if len(source.shape) != 2 or source.shape[0] != source.shape[1]:
            raise GraphError(f"The sparse matrix has shape {source.shape}. Pass a square adjacency matrix.")
        entries = source.tocoo()
        return np.stack((entries.row, entries.col)), source.shape[0]
    if "networkx" in library:
        if set(source.nodes) != set(range(len(source))):
            raise GraphError(
                "The NetworkX nodes are not 0 to N - 1, so nothing says which row is which node.\n"
                "Number them in the order of your rows with networkx.relabel_nodes."
            )
        return np.array(list(source.to_directed(as_view=True).edges()), dtype=np.int64).reshape(-1, 2).T, len(source)
    return source, None


def _as_array(edges: Any) -> Array:
    if isinstance(edges, Tensor):
        if edges.dtype in (torch.float16, torch.bfloat16):
            raise GraphError(f"The edge ids are {edges.dtype}, which rounds them. Build them with dtype=torch.long.")
        return edges.numpy(force=True)
    try:
        if isinstance(edges, tuple | list):
            edges = [_as_array(side) if isinstance(side, Tensor) else side for side in edges]
        return np.asarray(edges)
    except ValueError as error:
        raise GraphError("The edges are ragged. Pass as many sources as targets, in shape (2, E).") from error


def read_edges(source: object, num_nodes: int | None) -> tuple[Array, int]:
    """Checked [2, E] int64 edges of our own, and the node count."""
    edges, own_count = _unpack(source)
    edges = _as_array(edges)
    if edges.dtype.kind not in "iuf":
        raise GraphError(
            f"The graph is a {type(source).__name__} of {edges.dtype}.\nPass integer edges of shape (2, E), a DGL "
            "graph, PyG Data, a SciPy sparse matrix or a NetworkX graph."
        )
    if edges.ndim != 2 or len(edges) != 2:
        raise GraphError(
            f"The edges have shape {edges.shape}.\nPass shape (2, E), sources first: transpose a list of pairs, "
            "and turn an adjacency matrix into adjacency.nonzero().T."
        )
    if num_nodes is not None and own_count not in (None, require_count("num_nodes", num_nodes)):
        raise GraphError(f"num_nodes is {num_nodes} but the graph has {own_count} nodes. Leave num_nodes out.")
    count = own_count if num_nodes is None else int(num_nodes)
    if (count or 0) + edges.shape[1] > MAX_SIZE:
        raise GraphError(f"The graph has {count} nodes and {edges.shape[1]} edges; together they may be {MAX_SIZE}.")
    # Without a count, a station number in place of an index would allocate that many nodes.
    limit = max(2**20, 16 * edges.size) if count is None else count
    if (bad := ~((edges >= 0) & (edges < limit) & (edges == np.floor(edges)))).any():
        side, edge = first(bad)
        known = f"below the node count, {count}" if count is not None else f"below {limit} unless num_nodes is given"
        raise GraphError(
            f"Edge {edge} has {('source', 'target')[side]} {edges[side, edge]}, but ids are whole numbers from 0, "
            f"{known}.\nNumber the nodes 0 to N - 1, in the order of the rows of your features."
        )
    edges = edges.astype(np.int64)
    return edges, int(edges.max(initial=-1)) + 1 if count is None else int(count)
