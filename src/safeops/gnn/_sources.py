"""Edge lists from the graph types that people have. None of their libraries is imported."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core import torch_private
from safeops._core.checks import require_count
from safeops.errors import GraphError

MAX_SIZE = 2**31 - 1
"""The kernels count nodes and edges in int32."""

NodeCount = int | tuple[int, int]
"""A pair counts the sources and the targets of a bipartite graph."""

_FROM_ADJ_T = (
    "For PyG's adj_t, whose rows are targets, pass torch_geometric.utils.to_edge_index(adj_t)[0].flip(0), "
    "or use safeops.gnn.pyg.GATv2Conv."
)


def as_pair(count: NodeCount) -> tuple[int, int]:
    return count if isinstance(count, tuple) else (count, count)


def require_counts(name: str, value: object, minimum: int = 0) -> NodeCount:
    if isinstance(value, tuple | list) and len(value) == 2:
        return require_count(name, value[0], minimum), require_count(name, value[1], minimum)
    return require_count(name, value, minimum)


def _from_dgl(graph: Any) -> tuple[Tensor, NodeCount]:
    if len(graph.canonical_etypes) != 1:
        whole = "" if graph.is_block else ", or all of them as dgl.to_homogeneous(graph)"
        raise GraphError(f"The DGL graph has several edge types. Pass one of them as graph[edge_type]{whole}.")
    ((source_type, _, target_type),) = graph.canonical_etypes
    counts = graph.num_src_nodes(source_type), graph.num_dst_nodes(target_type)
    if any("coo" in formats for formats in graph.formats().values()):
        edges = torch.stack(graph.edges(order="eid"))
    else:  # A graph that is held to CSR or CSC gives only that format's order.
        *ends, ids = graph.edges(form="all", order="srcdst")
        edges = torch.stack(ends)[:, ids.argsort()]
    return edges, counts if graph.is_block or source_type != target_type else counts[0]


def _libraries(source: object) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(source).__mro__}


def edge_values(source: Any) -> tuple[str, ...]:
    """The names of what `source` holds for its edges besides their ends, ids, labels and weights of 1."""
    library = _libraries(source)
    if "dgl" in library:
        return tuple(f"edata[{key!r}]" for key in source.edata if not key.startswith("_"))
    if "torch_geometric" in library and not isinstance(source, Tensor):
        keys = (key for key in source.keys() if key.startswith("edge_"))  # noqa: SIM118  Its iterator gives pairs.
        return tuple(sorted(key for key in keys if key != "edge_index" and not key.startswith("edge_label")))
    if "scipy" in library:
        return ("entries other than 1",) * bool((source.tocoo().data != 1).any())
    if "networkx" in library:
        items = (item for *_, attributes in source.edges(data=True) for item in attributes.items())
        return tuple(sorted({repr(key) for key, value in items if key != "weight" or np.any(value != 1)}))
    return ()


def _from_library(source: Any) -> tuple[Any, NodeCount | None]:
    """The [2, E] edges, and the node count if the source has one."""
    library = _libraries(source)
    if "torch_sparse" in library or (isinstance(source, Tensor) and source.layout != torch.strided):
        raise GraphError(
            f"The graph is a sparse tensor, which does not say which way its edges point.\n{_FROM_ADJ_T} "
            "If its rows are sources, pass matrix.to_sparse_coo().coalesce().indices()."
        )
    if isinstance(source, Tensor) and "torch_geometric" in library:  # An EdgeIndex, which may know its sizes.
        index: Any = source
        sizes = [size for size in index.sparse_size() if size is not None]
        return index.as_tensor(), None if not sizes else sizes[0] if sizes[0] == sizes[-1] else (sizes[0], sizes[1])
    if isinstance(source, Tensor):
        return source, None
    if "dgl" in library:
        return _from_dgl(source)
    if "torch_geometric" in library:
        if getattr(source, "edge_index", None) is None:
            raise GraphError(f"The PyG data has no edge_index.\nFor HeteroData, pass data[edge_type]. {_FROM_ADJ_T}")
        is_relation = isinstance(getattr(source, "_key", None), tuple)
        count = source.num_nodes if not is_relation else source.size() if source.is_bipartite() else source.size(0)
        return _from_library(source.edge_index)[0], count
    if "scipy" in library:
        if len(source.shape) != 2 or source.shape[0] != source.shape[1]:
            raise GraphError(
                f"The sparse matrix has shape {source.shape}.\nPass a square adjacency matrix, or for a bipartite "
                "graph whose rows are sources, Graph(matrix.nonzero(), matrix.shape, self_loops='keep')."
            )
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


def _as_tensor(edges: Any, kind: str) -> Tensor:
    """int64 or float64 ids, on their own device. They may share the user's memory."""
    if isinstance(edges, tuple | list) and any(isinstance(side, Tensor) for side in edges):
        sides = [_as_tensor(side, kind) for side in edges]
        if len({side.shape for side in sides}) > 1:
            raise GraphError("The edges are ragged. Pass as many sources as targets, in shape (2, E).")
        return torch.stack([side.to(sides[0].device) for side in sides])
    if not isinstance(edges, Tensor):
        try:
            edges = np.asarray(edges)
        except ValueError as error:
            raise GraphError("The edges are ragged. Pass as many sources as targets, in shape (2, E).") from error
        if edges.dtype.kind in "iuf":
            return torch.from_numpy(edges.astype(np.float64 if edges.dtype.kind == "f" else np.int64))
    elif edges.dtype in (torch.float16, torch.bfloat16):
        raise GraphError(f"The edge ids are {edges.dtype}, which rounds them. Build them with dtype=torch.long.")
    elif edges.dtype != torch.bool and not edges.is_complex():
        return edges.detach().double() if edges.is_floating_point() else edges.long()
    raise GraphError(
        f"The graph is a {kind} of {edges.dtype}.\nPass integer edges of shape (2, E), a DGL graph, PyG Data, "
        "a SciPy sparse matrix or a NetworkX graph."
    )


def unpack(source: object) -> tuple[Tensor, NodeCount | None]:
    """[2, E] edges whose ids are still to be checked, and the node count if the source has one."""
    edges, count = _from_library(source)
    edges = _as_tensor(edges, type(source).__name__)
    if edges.ndim != 2 or edges.shape[0] != 2:
        raise GraphError(
            f"The edges have shape {tuple(edges.shape)}.\nPass shape (2, E), sources first: transpose a list of pairs, "
            "and turn an adjacency matrix whose rows are sources into adjacency.nonzero().T."
        )
    return edges, count


def read_numbers(numbers: Tensor) -> list[Any]:
    """In one transfer, except under `torch.func`, where older releases of torch have no `tolist`."""
    return [number.item() for number in numbers] if torch_private.is_transformed() else numbers.tolist()


def require_size(edges: Tensor, count: NodeCount | None) -> None:
    most = MAX_SIZE if edges.is_cpu else MAX_SIZE // 2  # A GPU sorts both ends of every edge at once.
    if max(as_pair(count or 0)) + edges.shape[1] > most:
        raise GraphError(f"The graph has {count} nodes and {edges.shape[1]} edges; together they may be {most}.")


def check_ids(edges: Tensor, count: NodeCount | None, name: Callable[[int], str] = "Edge {}".format) -> NodeCount:
    """Refuse an id that is no node, and return the node count. Only three numbers leave the device."""
    require_size(edges, count)
    if edges.shape[1] == 0:
        return count or 0
    # Without a count, a station number in place of an index would allocate that many nodes.
    limits = as_pair(min(max(2**20, 16 * edges.numel()), MAX_SIZE - edges.shape[1]) if count is None else count)
    ids = torch.where(edges == edges.floor(), edges, -1) if edges.is_floating_point() else edges
    lowest, *highest = read_numbers(torch.cat((ids.amin()[None], ids.amax(1))))
    if lowest >= 0 and highest[0] < limits[0] and highest[1] < limits[1]:
        return int(max(highest)) + 1 if count is None else count
    is_bad = (ids < 0) | (ids >= torch.tensor(limits, device=ids.device)[:, None])
    side, edge = read_numbers(is_bad.nonzero()[0])
    end = ("source", "target")[side]
    counted = end if isinstance(count, tuple) else "node"
    known = f"{limits[0]} unless num_nodes is given" if count is None else f"the {counted} count, {limits[side]}"
    raise GraphError(
        f"{name(edge)} has {end} {edges[side, edge].item()}, but ids are whole numbers from 0, below {known}.\n"
        f"Number the {counted}s 0 to N - 1, in the order of the rows of your features."
    )
