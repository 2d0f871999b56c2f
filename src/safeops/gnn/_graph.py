"""The checked graph."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, UnsupportedError
from safeops.gnn import _placement, _sources
from safeops.gnn._placement import SelfLoops
from safeops.gnn._sources import NodeCount, as_pair
from safeops_kernels.graph_attention.problem import Topology

_GRAPHS: "weakref.WeakValueDictionary[str, Graph]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_REMARKS = "_edge_values", "_has_rule"
"""What a graph knows of how it was made. Older pickles lack them."""


def require_self_loops(self_loops: str) -> SelfLoops:
    if self_loops not in ("ensure", "keep", "replace"):
        raise GraphError(f'self_loops is {self_loops!r}. Pass "ensure", "keep" or "replace".')
    return self_loops  # type: ignore[return-value]


def unpack(source: object) -> tuple[Tensor, NodeCount | None]:
    """The user's [2, E] edges, unchecked, and the node count if the source has one."""
    return (source._given_edges(), source._count) if isinstance(source, Graph) else _sources.unpack(source)


def edge_values(source: object) -> tuple[str, ...]:
    return source._edge_values if isinstance(source, Graph) else _sources.edge_values(source)


def require_used(source: object, given: object, fix: str = "edge_attr, to a layer with edge_dim") -> None:
    """Refuse a source that has values on its edges, unless the call has been `given` some."""
    if given is None and (names := edge_values(source)):
        raise GraphError(
            f"The graph has values on its edges ({', '.join(names)}), which this call would not use.\n"
            f"Pass them as {fix}. To leave them out, pass Graph(source, edges_only=True)."
        )


class Graph:
    """A directed graph, checked once and immutable. Messages go from source to target.

    Args:
        source: [2, E] edges, a DGL graph or block, PyG Data, a SciPy sparse matrix (row to column) or a NetworkX
            graph. It is copied and never modified. Duplicate edges each count.
        num_nodes: By default the source's own count, or one more than its highest id. A pair counts the sources
            and the targets of a bipartite graph.
        self_loops: "ensure" leaves exactly one a node: its first, or a new one. "keep" changes nothing.
            "replace" drops the given loops, with their features, for new ones, as PyG does. By default "ensure",
            unless the layer has another rule, as DGL's have "keep".
        edges_only: Leave out what the source has on its edges, such as weights. Otherwise a call that is not given
            edge features refuses a graph whose source has some.

    Examples:
        >>> Graph([[0, 1], [1, 1]], 3).edge_index
        tensor([[0, 1, 0, 2],
                [1, 1, 0, 2]])
    """

    _edge_values: tuple[str, ...] = ()
    _has_rule = True

    def __init__(
        self,
        source: object,
        num_nodes: int | tuple[int, int] | None = None,
        *,
        self_loops: SelfLoops | None = None,
        edges_only: bool = False,
    ) -> None:
        rule = "ensure" if self_loops is None else require_self_loops(self_loops)
        edges, count = unpack(source)
        if num_nodes is not None:
            wanted = _sources.require_counts("num_nodes", num_nodes)
            # A Graph may have guessed its count from its ids.
            if count is not None and as_pair(count) != as_pair(wanted) and not isinstance(source, Graph):
                raise GraphError(f"num_nodes is {num_nodes} but the graph has {count} nodes. Leave num_nodes out.")
            count = wanted
        self._build(edges, _sources.check_ids(edges, None) if count is None else count, rule)
        self._edge_values, self._has_rule = () if edges_only else edge_values(source), self_loops is not None

    @staticmethod
    def _for_call(edges: Tensor, count: NodeCount, self_loops: SelfLoops) -> "Graph":
        """Without the work that only a graph that is used again repays."""
        graph = Graph.__new__(Graph)
        graph._build(edges, count, self_loops, is_kept=False)
        return graph

    def _build(self, edges: Tensor, count: NodeCount, self_loops: SelfLoops, is_kept: bool = True) -> None:
        if isinstance(count, tuple) and self_loops == "ensure":
            raise GraphError(
                f"The graph is bipartite, with {count[0]} sources and {count[1]} targets, so a node may have no loop "
                'to ensure.\nPass self_loops="keep". If target i is source i, as in a sampled block, "replace" '
                "joins the two."
            )
        self._count, self._self_loops, self._num_given, self._is_kept = count, self_loops, edges.shape[1], is_kept
        self._placed: dict[str, Topology] = {}
        self._listed: dict[str, Tensor] = {}
        self._variants: dict[SelfLoops, Graph] = {}
        self._place(edges)
        self._key = str(next(_NUMBERS))
        _GRAPHS[self._key] = self

    def _place(self, edges: Tensor) -> None:
        with torch.inference_mode(False):  # Autograd saves these tensors.
            placed, self._has_unreached_nodes = _placement.place(edges, self._count, self._self_loops != "keep")
            if self._is_kept:
                self._listed[str(edges.device)] = _placement.listed(placed, self._num_given, self._self_loops)
        self._placed[str(edges.device)] = placed

    def __getstate__(self) -> dict[str, Any]:
        # Arrays only: they open on a machine that lacks the device.
        names = "_count", "_self_loops", *_REMARKS
        return {"_given_edges": self._given_edges().numpy(force=True)} | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(torch.from_numpy(state["_given_edges"].copy()), state["_count"], state["_self_loops"])
        vars(self).update({name: state[name] for name in _REMARKS if name in state})

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        """For a bipartite graph, the sources and the targets."""
        return self._count

    @property
    def num_edges(self) -> int:
        """After self loops were settled."""
        return len(self._listed_on(self._given_edges().device))

    @property
    def edge_index(self) -> Tensor:
        """A new [2, E] tensor on the CPU: the given edges that remain, in their order, and then the added loops."""
        device = self._given_edges().device
        return self._on(device).ends.index_select(1, self._listed_on(device)).long().cpu()

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, self_loops={self._self_loops!r})"

    def _given_edges(self) -> Tensor:
        return next(iter(self._placed.values())).ends[:, : self._num_given]

    def _on(self, device: torch.device) -> Topology:
        _place(self._key, device)
        return self._placed[str(device)]

    def _listed_on(self, device: torch.device) -> Tensor:
        """The places of `edge_index` in the topology's edges."""
        placed = self._on(device)
        if self._is_kept:
            return self._listed[str(device)]
        return _placement.listed(placed, self._num_given, self._self_loops)

    def _under(self, self_loops: SelfLoops) -> "Graph":
        """For a layer with this rule. "replace" always holds, and "keep" unless the graph was given a rule."""
        if self_loops in ("ensure", self._self_loops) or (self_loops == "keep" and self._has_rule):
            return self
        _vary(self._key, self_loops)
        return self._variants[self_loops]


@never_compiled
def build_graph(source: object, rows: NodeCount, self_loops: SelfLoops, device: torch.device) -> Graph:
    """A graph for one call, built where it is used. A bare edge list has as many nodes as there are rows."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise UnsupportedError("torch.jit.trace would keep this graph's sizes for every other. Pass a Graph.")
    edges, count = unpack(source)
    # The check waits for the device, and so for this copy too.
    edges = edges.to(device, non_blocking=device.type == "cuda")
    graph = Graph._for_call(edges, rows if count is None else count, self_loops)
    graph._edge_values = () if isinstance(source, Tensor) else edge_values(source)
    return graph


# These fill caches. torch.compile runs them while it traces, so that its graph only reads the result.
# They take a key, since torch 2.11 can pass them only constants.


@backends.while_tracing
def _place(key: str, device: torch.device) -> None:
    graph = _GRAPHS[key]
    if str(device) not in graph._placed:
        graph._place(graph._given_edges().to(device))


@backends.while_tracing
def _vary(key: str, self_loops: SelfLoops) -> None:
    graph = _GRAPHS[key]
    if self_loops not in graph._variants:
        graph._variants[self_loops] = Graph(graph, self_loops=self_loops)
