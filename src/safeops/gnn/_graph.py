"""The checked graph."""

import itertools
import weakref
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.checks import Array, upload
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError
from safeops.gnn._sources import read_edges
from safeops_kernels.gatv2.problem import Topology

SelfLoops = Literal["ensure", "keep", "replace"]

_GRAPHS: "weakref.WeakValueDictionary[str, Graph]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Placed(NamedTuple):
    """A graph's tensors on one device. Edges are sorted by target."""

    topology: Topology
    given: Tensor
    """[E]: each edge's place in the user's list; for an added loop, the length of that list."""
    added: Tensor
    """The places of the added loops."""
    listed: Tensor
    """[E]: where each edge of `edge_index` is."""


def require_self_loops(self_loops: str) -> SelfLoops:
    if self_loops not in ("ensure", "keep", "replace"):
        raise GraphError(f'self_loops is {self_loops!r}. Pass "ensure", "keep" or "replace".')
    return self_loops  # type: ignore[return-value]


class Graph:
    """A directed graph, checked once and immutable. Messages go from source to target.

    Args:
        source: [2, E] edges, a DGL graph, PyG Data, a SciPy sparse matrix (row to column) or a NetworkX
            graph. It is copied and never modified. Duplicate edges each count.
        num_nodes: By default the source's own count, or one more than its highest id.
        self_loops: "ensure" leaves exactly one a node: its first, or a new one. "keep" changes nothing.
            "replace" drops the given loops, with their features, for new ones, as PyG does.

    Examples:
        >>> Graph([[0, 1], [1, 1]], 3).edge_index
        tensor([[0, 1, 0, 2],
                [1, 1, 0, 2]])
    """

    _given_edges: Array
    _sizes: tuple[int, int]
    """Our edges, and those of the user's list."""

    def __init__(self, source: object, num_nodes: int | None = None, *, self_loops: SelfLoops = "ensure") -> None:
        require_self_loops(self_loops)
        if isinstance(source, Graph):
            edges, count = read_edges(source._given_edges, source.num_nodes if num_nodes is None else num_nodes)
        else:
            edges, count = read_edges(source, num_nodes)
        self._given_edges, self._self_loops = edges, self_loops
        given, looped = np.arange(edges.shape[1]), np.arange(count)
        if self_loops != "keep":
            is_loop = edges[0] == edges[1]
            loops = given[is_loop] if self_loops == "ensure" else given[:0]
            looped, firsts = np.unique(edges[0, loops], return_index=True)
            given = np.sort(np.append(given[~is_loop], loops[firsts]))
        missing = np.setdiff1d(np.arange(count), looped, assume_unique=True)
        own = np.concatenate((edges[:, given], np.stack((missing, missing))), axis=1)
        self._build(own, np.append(given, np.full(len(missing), edges.shape[1])), count)

    def _build(self, edges: Array, given: Array, count: int) -> None:
        self._edges, self._given, self._count = edges, given, count
        order = np.argsort(edges[1], kind="stable")
        source, target = edges[:, order]
        degree = np.bincount(target, minlength=count)
        is_scored, outgoing = degree > 1, np.argsort(source, kind="stable")
        topology = (
            np.append(0, degree.cumsum()),
            source,
            target,
            outgoing,
            source[outgoing],
            np.flatnonzero(is_scored),
            np.where(is_scored, is_scored.cumsum() - 1, -1),
        )
        listed = np.empty_like(order)
        listed[order] = np.arange(len(order))
        rest = (given[order], np.flatnonzero(given[order] == self._given_edges.shape[1]), listed)
        cpu = torch.device("cpu")
        placed = Placed(Topology(*(upload(x.astype(np.int32), cpu) for x in topology)), *(upload(x, cpu) for x in rest))
        self._placed = {"cpu": placed}
        self._sizes = edges.shape[1], self._given_edges.shape[1]
        self._has_unreached_nodes = not degree.all()
        self._replaced: Graph | None = None
        self._key = str(next(_NUMBERS))
        _GRAPHS[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        # Arrays only: torch.load(map_location=...) would move tensors away from the device that is their key.
        return {name: self.__dict__[name] for name in ("_given_edges", "_self_loops", "_edges", "_given", "_count")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._build(self._edges, self._given, self._count)

    @property
    def num_nodes(self) -> int:
        return self._count

    @property
    def num_edges(self) -> int:
        """After self loops were settled."""
        return self._sizes[0]

    @property
    def edge_index(self) -> Tensor:
        """A new [2, E] tensor: the given edges that remain, in their order, and then the added loops."""
        return self._edge_index_on(torch.device("cpu"))

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, self_loops={self._self_loops!r})"

    def _edge_index_on(self, device: torch.device) -> Tensor:
        placed = self._on(device)
        return torch.stack((placed.topology.source, placed.topology.target))[:, placed.listed].long()

    def _on(self, device: torch.device) -> Placed:
        _place(self._key, device)
        return self._placed[str(device)]

    def _with_replaced_loops(self) -> "Graph":
        _replace_loops(self._key)
        return self._replaced or self

    @never_compiled
    def _induced(self, nodes: Array) -> "Graph":
        """The graph among distinct `nodes`, numbered in their order. Edges keep their places in the user's list."""
        number = np.full(self._count, -1)
        number[nodes] = np.arange(len(nodes))
        edges = number[self._edges]
        inside = (edges >= 0).all(0)
        part = Graph.__new__(Graph)
        part.__setstate__(
            self.__getstate__() | {"_edges": edges[:, inside], "_given": self._given[inside], "_count": len(nodes)}
        )
        return part


# These fill caches. torch.compile runs them while it traces, so that its graph only reads the result.
# They take a key, since torch 2.11 can pass them only constants.


@backends.while_tracing
def _place(key: str, device: torch.device) -> None:
    graph = _GRAPHS[key]
    if str(device) not in graph._placed:
        topology, *rest = graph._placed["cpu"]
        with torch.inference_mode(False):
            graph._placed[str(device)] = Placed(
                Topology(*(x.to(device) for x in topology)), *(x.to(device) for x in rest)
            )


@backends.while_tracing
def _replace_loops(key: str) -> None:
    graph = _GRAPHS[key]
    if graph._replaced is None and graph._self_loops != "replace":
        graph._replaced = Graph(graph, self_loops="replace")
