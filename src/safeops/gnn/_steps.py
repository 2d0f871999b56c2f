"""Which graph each step of the encoder has: the encoder's own, one for this call, or one for each step."""

import bisect
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import fetch, first, require_integers, upload
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, InputError
from safeops.gnn import _edges
from safeops.gnn._graph import Graph, require_used, unpack
from safeops.gnn._placement import SelfLoops
from safeops.gnn._sources import NodeCount, check_ids

JOINED = {"cpu": 2**22, "cuda": 2**26}
"""Elements in the projections of steps that are joined into one graph."""


class Span(NamedTuple):
    """Consecutive steps that one call of the layer serves. Its edge tensors are [T or 1, B or 1, E, ...]."""

    steps: int
    graph: Graph
    is_joined: bool
    """Whether the graph holds those steps' graphs side by side, or each step is a snapshot of it."""
    edge_mask: Tensor | None
    edge_attr: Tensor | None


class Request(NamedTuple):
    """What a call of the encoder asks of its graphs."""

    x: Tensor
    default: Graph | None
    self_loops: SelfLoops
    node_ids: Any
    edge_mask: Any
    edge_attr: Any
    edge_dim: int | None
    shown: int
    """The final steps that get outputs."""


def _rank(value: object) -> int:
    """Axes, where a graph object counts as the two of its edge list."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim
    if isinstance(value, list | tuple | range):
        return 1 + _rank(value[0]) if len(value) else 1
    return 0 if isinstance(value, numbers.Number) else 2


def is_series(graph: object) -> bool:
    """Whether `graph` holds graphs, and not one graph's sources and targets."""
    return _rank(graph) > 2 or (isinstance(graph, list | tuple) and len(graph) == 0)


def one_graph(request: Request, source: object) -> tuple[list[Span], Span]:
    """The spans of the steps shown, and that of the last step."""
    x = request.x
    is_ready = isinstance(source, Graph) and request.self_loops in ("ensure", source._self_loops)
    if isinstance(source, Graph) and is_ready and request.node_ids is None and x.shape[-3]:
        _require_rows(x, source.num_nodes)
        require_used(source, request.edge_attr)
        graph, kept, given = source, None, source._num_given
    else:
        graph, kept, given = _graph_for_call(request, source)
    edges = _among(kept, *_by_step(request, given, request.edge_mask, request.edge_attr))

    def last(steps: int) -> Span:
        edge_mask, edge_attr = (e if e is None or len(e) == 1 else e[len(e) - steps :] for e in edges)
        return Span(steps, graph, False, edge_mask, edge_attr)

    return [last(request.shown)], last(1)


@never_compiled
def _graph_for_call(request: Request, source: object) -> tuple[Graph, Tensor | None, int]:
    """What `_join` gives, and the number of edges in the source."""
    edges, given_count = unpack(source)
    require_used(source, request.edge_attr)
    count, ids = _check_nodes(request, given_count)
    try:
        if ids is not None and not isinstance(source, Graph):  # Otherwise the graph checks them as it is built.
            check_ids(edges, count)
        return *_join([edges.to(request.x.device)], count, _rule(request, source), ids), edges.shape[1]
    except GraphError:
        steps = request.x.shape[-2]
        _refuse_time_first(request.x, steps > count and bool(edges.max() == steps - 1), f"the edges name {steps} nodes")
        raise


@never_compiled
def graph_for_each_step(request: Request, sources: Any, width: int) -> tuple[list[Span], Span]:
    """As `one_graph`. Steps are joined, so that the cost follows their edges and the layer is seldom called."""
    x, steps = request.x, request.x.shape[-2]
    _refuse_windows(x, sources)
    if len(sources) != steps:
        _refuse_time_first(x, len(sources) == x.shape[-3], f"graph has {len(sources)} steps")
        raise GraphError(
            f"graph has {len(sources)} graphs but x has {steps} steps. Pass one graph, or one for each step."
        )
    if steps == 0:
        return [], Span(0, Graph([[], []]), False, None, None)
    lists, counts = zip(*map(unpack, sources), strict=True)
    for source in sources:
        require_used(source, request.edge_attr)
    known = next((nodes for nodes in counts if nodes is not None), None)
    for step, nodes in enumerate(counts):
        if nodes not in (None, known):
            raise GraphError(
                f"The graph of step {step} has {nodes} nodes, and an earlier one has {known}.\nGive every step all "
                "the nodes, as in Graph(edges, num_nodes), and mark absent ones with mask."
            )
    count, ids = _check_nodes(request, known)
    sizes = [step_edges.shape[1] for step_edges in lists]
    starts = [0, *itertools.accumulate(sizes)]

    def name(edge: int) -> str:
        step = bisect.bisect_right(starts, edge) - 1
        return f"Edge {edge - starts[step]} of step {step}"

    whole = torch.cat([step_edges.to(lists[0].device) for step_edges in lists], 1)
    check_ids(whole, count, name)
    lists = whole.to(x.device, torch.int64).split(sizes, 1)
    masks, attrs = zip(*_edges_of_each_step(request, sizes), strict=True)
    rules = [_rule(request, source) for source in sources]

    def span(chosen: Sequence[int]) -> Span:
        graph, kept = _join([lists[step] for step in chosen], count, rules[chosen[0]], ids)
        edges = (_side_by_side([part[step] for step in chosen]) for part in (masks, attrs))
        return Span(len(chosen), graph, True, *_among(kept, *edges))

    most, spans = max(JOINED["cpu" if x.is_cpu else "cuda"] // max(count * width, 1), 1), []
    for _, alike in itertools.groupby(range(steps - request.shown, steps), rules.__getitem__):
        run = list(alike)
        spans += [span(run[start : start + most]) for start in range(0, len(run), most)]
    return spans, spans[-1] if spans[-1].steps == 1 else span([steps - 1])


def _rule(request: Request, source: object) -> SelfLoops:
    return source._self_loops if isinstance(source, Graph) and request.self_loops == "ensure" else request.self_loops


def _join(lists: list[Tensor], count: int, self_loops: SelfLoops, ids: Tensor | None) -> tuple[Graph, Tensor | None]:
    """Graphs of `count` nodes side by side. Given `ids`, only the edges among those nodes, whose places come second."""
    edges = (
        lists[0]
        if len(lists) == 1
        else torch.cat([step_edges + step * count for step, step_edges in enumerate(lists)], 1)
    )
    if ids is None:
        return Graph._for_call(edges, len(lists) * count, self_loops), None
    nodes = (ids + count * torch.arange(len(lists), device=ids.device)[:, None]).flatten()
    number = nodes.new_full((len(lists) * count,), -1).scatter_(0, nodes, torch.arange(len(nodes), device=ids.device))
    edges = number[edges.long()]
    kept = (edges >= 0).all(0).nonzero().squeeze(1)
    return Graph._for_call(edges.index_select(1, kept), len(nodes), self_loops), kept


def _among(
    kept: Tensor | None, edge_mask: Tensor | None, edge_attr: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    mask, attr = (
        by_edge if by_edge is None or kept is None else by_edge.index_select(2, kept)
        for by_edge in (edge_mask, edge_attr)
    )
    return mask, attr


def _side_by_side(parts: list[Tensor | None]) -> Tensor | None:
    """Steps' [1, B or 1, E, ...] tensors, joined along the edges."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    (batch,) = torch.broadcast_shapes(*(part.shape[1:2] for part in given))
    return torch.cat([part.expand(1, batch, *part.shape[2:]) for part in given], 2)


def _by_step(
    request: Request, edges: int, edge_mask: Any, edge_attr: Any, steps: bool = True
) -> tuple[Tensor | None, Tensor | None]:
    """Checked, as [T or 1, B or 1, E, ...]. Without `steps` they are one step's."""
    x = request.x
    leading = (*x.shape[:-3], x.shape[-2]) if steps else tuple(x.shape[:-3])

    def arranged(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        values = values if x.ndim == 4 else values[None]
        return values.transpose(0, 1) if steps else values[None]

    edge_mask, edge_attr = _edges.check_edge_inputs(x, leading, edges, request.edge_dim, edge_mask, edge_attr)
    return arranged(edge_mask), arranged(edge_attr)


def _edges_of_each_step(request: Request, sizes: list[int]) -> list[tuple[Tensor | None, Tensor | None]]:
    given, steps = {"edge_mask": request.edge_mask, "edge_attr": request.edge_attr}, len(sizes)
    if len(set(sizes)) == 1 and not any(isinstance(by_edge, list | tuple) for by_edge in given.values()):
        whole = _by_step(request, sizes[0], *given.values())
        masks, attrs = (
            [by_edge] * steps if by_edge is None or len(by_edge) == 1 else by_edge.split(1) for by_edge in whole
        )
        return list(zip(masks, attrs, strict=True))
    for name, by_edge in given.items():
        if by_edge is not None and not (
            isinstance(by_edge, list | tuple) and len(by_edge) == steps and all(e is not None for e in by_edge)
        ):
            raise InputError(
                f"graph has a graph for each step. Pass {name} as a list of {steps} tensors, one for each."
            )
    each = zip(sizes, *([None] * steps if by_edge is None else by_edge for by_edge in given.values()), strict=True)
    return [_by_step(request, size, mask, attr, steps=False) for size, mask, attr in each]


def _refuse_windows(x: Tensor, sources: Any) -> None:
    """As many graphs as steps always mean one for each step."""
    is_nested = any(_rank(source) > 2 for source in sources)
    if not is_nested and (x.ndim != 4 or len(sources) != len(x) or len(sources) == x.shape[-2]):
        return
    found = "lists of graphs" if is_nested else f"{len(sources)} graphs, as many as x has windows"
    raise GraphError(
        f"graph holds {found}, but the windows of a batch share their graphs: one, or one for each step.\n"
        "To give each window its own, make the batch one window, x.flatten(0, 1), and join its graphs side by side: "
        "torch.cat([edges + window * N for window, edges in enumerate(graphs)], 1), for each step if they change."
    )


def _refuse_time_first(x: Tensor, fits: bool, evidence: str) -> None:
    if fits:
        found, wanted = ("(B, T, N, F)", "(B, N, T, F)") if x.ndim == 4 else ("(T, N, F)", "(N, T, F)")
        raise GraphError(
            f"x has shape {tuple(x.shape)} and {evidence}, so x seems to be laid out as {found}.\n"
            f"Pass {wanted}: x.transpose(-3, -2)."
        )


def _require_rows(x: Tensor, count: NodeCount) -> int:
    if isinstance(count, tuple):
        raise GraphError("The graph is bipartite. The encoder needs one set of nodes; GATv2 takes a pair.")
    if x.shape[-3] != count:
        _refuse_time_first(x, x.shape[-2] == count, f"the graph has {count} nodes")
        raise GraphError(
            f"x has {x.shape[-3]} rows but the graph has {count} nodes.\nA batch must be the nodes of one "
            "time window, not shuffled samples. Stack several windows as (B, N, T, F); for only some of the "
            "nodes, say which with node_ids. If the last nodes have no edges, pass Graph(edges, num_nodes)."
        )
    return count


def _check_nodes(request: Request, count: NodeCount | None) -> tuple[int, Tensor | None]:
    """The graph's node count, and the node of each row unless the rows are all the nodes in order."""
    x, node_ids, rows = request.x, request.node_ids, request.x.shape[-3]
    if isinstance(count, tuple) or (node_ids is None and (rows or count is None)):
        return _require_rows(x, rows if count is None else count), None
    if count is None:
        if request.default is None:
            raise GraphError(
                "With node_ids, a bare edge list does not say how many nodes there are. Pass Graph(edges, num_nodes)."
            )
        return _check_nodes(request, request.default.num_nodes)
    node_ids = [] if node_ids is None else node_ids
    if isinstance(node_ids, list | tuple | range | np.ndarray):
        node_ids = torch.tensor(np.array(node_ids) if len(node_ids) else np.zeros(0, dtype=np.int64), device="cpu")
    if require_integers("node_ids", node_ids, GraphError).shape != (rows,):
        _refuse_time_first(x, node_ids.shape == x.shape[-2:-1], f"there are {node_ids.numel()} node_ids")
        raise GraphError(f"node_ids has shape {tuple(node_ids.shape)} but x has {rows} rows. Pass one id for each row.")
    ids = fetch({"ids": node_ids})["ids"].astype(np.int64)
    if (bad := (ids < 0) | (ids >= count)).any():
        (row,) = first(bad)
        raise GraphError(
            f"node_ids has {ids[row]} at index {row}, but the graph has {count} nodes.\n"
            "Pass each row's number in the graph, from 0."
        )
    if (counts := np.bincount(ids)).max(initial=0) > 1:
        raise GraphError(
            f"node_ids holds {counts.argmax()} more than once.\nA batch must be the nodes of one time window, each "
            "once. Stack several windows as (B, N, T, F)."
        )
    return count, upload(ids, x.device)
