"""The checked graph."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, UnsupportedError
from safeops.gnn import _sources
from safeops.gnn._placement import Placed, SelfLoops, place
from safeops.gnn._sources import NodeCount, as_pair
from safeops_kernels.gatv2 import sorting

_GRAPHS: "weakref.WeakValueDictionary[str, Graph]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def require_self_loops(self_loops: str) -> SelfLoops:
    if self_loops not in ("ensure", "keep", "replace"):
        raise GraphError(f'self_loops is {self_loops!r}. Pass "ensure", "keep" or "replace".')
    return self_loops  # type: ignore[return-value]


def unpack(source: object) -> tuple[Tensor, NodeCount | None]:
    """The user's [2, E] edges, unchecked, and the node count if the source has one."""
    return (source._given_edges, source._count) if isinstance(source, Graph) else _sources.unpack(source)


class Graph:
    """A directed graph, checked once and immutable. Messages go from source to target.

    Args:
        source: [2, E] edges, a DGL graph or block, PyG Data, a SciPy sparse matrix (row to column) or a NetworkX
            graph. It is copied and never modified. Duplicate edges each count.
        num_nodes: By default the source's own count, or one more than its highest id. A pair counts the sources
            and the targets of a bipartite graph.
        self_loops: "ensure" leaves exactly one a node: its first, or a new one. "keep" changes nothing.
            "replace" drops the given loops, with their features, for new ones, as PyG does.

    Examples:
        >>> Graph([[0, 1], [1, 1]], 3).edge_index
        tensor([[0, 1, 0, 2],
                [1, 1, 0, 2]])
    """

    def __init__(
        self, source: object, num_nodes: int | tuple[int, int] | None = None, *, self_loops: SelfLoops = "ensure"
    ) -> None:
        require_self_loops(self_loops)
        edges, count = unpack(source)
        if num_nodes is not None:
            wanted = _sources.require_counts("num_nodes", num_nodes)
            # A Graph may have guessed its count from its ids.
            if count is not None and as_pair(count) != as_pair(wanted) and not isinstance(source, Graph):
                raise GraphError(f"num_nodes is {num_nodes} but the graph has {count} nodes. Leave num_nodes out.")
            count = wanted
        self._build(edges, _sources.check_ids(edges, count), self_loops)

    @staticmethod
    def _of_checked(edges: Tensor, count: NodeCount, self_loops: SelfLoops, used: Tensor | None = None) -> "Graph":
        graph = Graph.__new__(Graph)
        graph._build(edges, count, self_loops, used)
        return graph

    def _build(self, edges: Tensor, count: NodeCount, self_loops: SelfLoops, used: Tensor | None = None) -> None:
        if isinstance(count, tuple) and self_loops == "ensure":
            raise GraphError(
                f"The graph is bipartite, with {count[0]} sources and {count[1]} targets, so a node may have no loop "
                'to ensure.\nPass self_loops="keep". If target i is source i, as in a sampled block, "replace" '
                "joins the two."
            )
        with torch.inference_mode(False):  # Autograd saves these tensors.
            self._given_edges = edges.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
            placed, self._has_unreached_nodes, self._drops_edges = place(self._given_edges, count, self_loops, used)
            self._placed = {str(edges.device): _for_its_device(placed)}
        self._count, self._self_loops, self._used = count, self_loops, used
        self._num_edges, self._num_given = len(placed.given), edges.shape[1]
        self._replaced: Graph | None = None
        self._key = str(next(_NUMBERS))
        _GRAPHS[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        # Arrays only: they open on a machine that lacks the device.
        state = {"_given_edges": self._given_edges.numpy(force=True), "_self_loops": self._self_loops}
        return state | {"_count": self._count, "_used": None if self._used is None else self._used.numpy(force=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        used = None if state.get("_used") is None else torch.from_numpy(state["_used"].copy())
        self._build(torch.from_numpy(state["_given_edges"].copy()), state["_count"], state["_self_loops"], used)

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        """For a bipartite graph, the sources and the targets."""
        return self._count

    @property
    def num_edges(self) -> int:
        """After self loops were settled."""
        return self._num_edges

    @property
    def edge_index(self) -> Tensor:
        """A new [2, E] tensor on the CPU: the given edges that remain, in their order, and then the added loops."""
        return self._edge_index_on(self._given_edges.device).cpu()

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, self_loops={self._self_loops!r})"

    def _edge_index_on(self, device: torch.device) -> Tensor:
        placed = self._on(device)
        edges = torch.stack((placed.topology.source, placed.topology.target)).long()
        return edges.index_copy(1, placed.listed, edges)

    def _on(self, device: torch.device) -> Placed:
        _place(self._key, device)
        return self._placed[str(device)]

    def _with_replaced_loops(self) -> "Graph":
        _replace_loops(self._key)
        return self._replaced or self


def _for_its_device(placed: Placed) -> Placed:
    is_ready = placed.given.is_cpu or placed.topology.outgoing is not None
    return placed if is_ready else placed._replace(topology=sorting.with_outgoing(placed.topology))


def induced(edges: Tensor, count: int, self_loops: SelfLoops, nodes: Tensor) -> Graph:
    """The graph among distinct `nodes`, numbered in their order. Edges keep their places in the user's list."""
    number = nodes.new_full((count,), -1).scatter_(0, nodes, torch.arange(len(nodes), device=nodes.device))
    edges = number[edges.to(nodes.device)]
    return Graph._of_checked(edges, len(nodes), self_loops, (edges >= 0).all(0))


@never_compiled
def build_graph(source: object, rows: NodeCount, self_loops: SelfLoops, device: torch.device) -> Graph:
    """A graph for one call, built where it is used. A bare edge list has as many nodes as there are rows."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise UnsupportedError("torch.jit.trace would keep this graph's sizes for every other. Pass a Graph.")
    edges, count = unpack(source)
    count = _sources.check_ids(edges, rows if count is None else count)
    return Graph._of_checked(edges.to(device), count, self_loops)


# These fill caches. torch.compile runs them while it traces, so that its graph only reads the result.
# They take a key, since torch 2.11 can pass them only constants.


@backends.while_tracing
def _place(key: str, device: torch.device) -> None:
    graph = _GRAPHS[key]
    if str(device) not in graph._placed:
        with torch.inference_mode(False):
            graph._placed[str(device)] = _for_its_device(next(iter(graph._placed.values())).to(device))


@backends.while_tracing
def _replace_loops(key: str) -> None:
    graph = _GRAPHS[key]
    if graph._replaced is None and graph._self_loops != "replace":
        graph._replaced = Graph._of_checked(graph._given_edges, graph._count, "replace", graph._used)
