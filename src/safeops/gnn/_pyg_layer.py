"""What the three PyG layers share: choosing between the kernel and PyG's own code, and the call of the kernel."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch_geometric import nn as pyg_nn  # type: ignore[import-untyped]
from torch_geometric import utils as pyg_utils

from safeops._core import backends
from safeops._core.backends import Backend
from safeops.errors import GraphError, UnsupportedError
from safeops.gnn import _edges, _operation, _placement, _pyg_input
from safeops_kernels.graph_attention.problem import Problem, Projected, Score, Topology

_HOOKS = tuple(
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("hooks", "pre_hooks")
)
_METHODS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_GENERATED = ("propagate", "edge_updater")


@backends.while_tracing  # torch 2.11's compiler cannot read a function's module.
def _is_pygs(function: Any, name: str) -> bool:
    """PyG names a generated module after the method."""
    return bool(function.__module__.endswith((f"_{name}", "conv.message_passing")))


def _is_lazy(layer: torch.nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), torch.nn.UninitializedParameter)


def lasting_obstacle(conv: Any, original: type) -> str | None:
    """Why only PyG's own code gives what `conv` computes, whatever the call."""
    for name in _METHODS:
        if name in conv.__dict__ or getattr(type(conv), name) is not getattr(original, name):
            return f"{name} is overridden"
    for name in _GENERATED:
        if not _is_pygs(conv.__dict__.get(name) or getattr(type(conv), name), name):
            return f"{name} is overridden"
    if not _operation.is_plain(conv.aggr_module, pyg_nn.SumAggregation) or conv.decomposed_layers != 1:
        return "the kernel only sums whole messages"
    edge = conv.lin_edge
    if edge is not None and not ((_is_lazy(edge) or _operation.is_plain(edge, pyg_nn.Linear)) and edge.bias is None):
        return "lin_edge is wrapped, or has a hook or a bias"
    return None


class Edges(NamedTuple):
    """A call's checked edges."""

    index: Any
    """`edge_index`, or a sparse `adj_t`."""
    attr: Tensor | None
    targets: int
    graph: Topology | None
    """None if PyG's own code must run."""


class Fused:
    """Comes before one of PyG's layers, `_original`, among a class's bases."""

    _original: Any
    _needs_edge_attr = False
    backend: Backend = "auto"

    def __init_subclass__(cls) -> None:
        """PyG generates two methods for each class. Inherited generated ones would ignore an explainer's mask."""
        super().__init_subclass__()
        for name in _GENERATED:
            if _is_pygs(getattr(cls, name), name):
                setattr(cls, name, getattr(pyg_nn.MessagePassing, name))

    def __init__(self, *args: Any, backend: Backend = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = backends.require_backend(backend)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("TorchScript cannot hold this layer's checks or its kernel. Use torch.export.")

    def _obstacle(self: Any, edge_index: Any, sources: int, targets: int) -> str | None:
        if self.explain:
            return "an explainer is at work"
        if any(getattr(self, name) for name in _HOOKS):
            return "the layer has a hook on its messages"
        if getattr(edge_index, "layout", None) not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
            return "it takes a sparse adj_t only as torch's COO or CSR"
        if self.flow != "source_to_target" and (edge_index.layout != torch.strided or sources != targets):
            return "it reverses only an edge list between equal numbers of nodes"
        if torch.onnx.is_in_onnx_export():
            return "ONNX has no such operator"
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return "torch.jit.trace cannot record it"
        return lasting_obstacle(self, self._original)

    def _check_edges(self: Any, edge_index: Any, attr: Tensor | None, src: Tensor, dst: Any, size: Any = None) -> Edges:
        sources, targets = counts = _pyg_input.count_nodes(self, edge_index, src, dst, size)
        edge_index, adds_loops = _pyg_input.check_graph(self, edge_index, attr, src, counts), self._adds_loops()
        is_sparse = _pyg_input.is_sparse(edge_index)
        if not _operation.uses_kernel(self.backend, src, self.out_channels, self._obstacle(edge_index, *counts)):
            edge_index = edge_index if is_sparse else _pyg_input.with_checked_ids(self, edge_index, *counts)
            # PyG reduces the edges' features into a row for each loop, and indexes those rows with every target.
            fills = adds_loops and attr is not None and isinstance(self.fill_value, str)
            if fills and sources != targets and bool((edge_index[1] >= min(counts)).any()):
                raise GraphError(
                    f"With {sources} sources and {targets} targets, PyG's own code cannot make features for the self "
                    "loops.\nPass add_self_loops=False, as suits a bipartite graph."
                )
            return Edges(edge_index, attr, targets, None)
        if not is_sparse:
            edges = _pyg_input.plain(edge_index)
            edges = edges if self.flow == "source_to_target" else edges.flip(0)
            return Edges(edge_index, attr, targets, _pyg_input.arranged(edges, *counts, adds_loops))
        if adds_loops:
            edge_index, _ = pyg_utils.remove_self_loops(edge_index)
            edge_index, _ = pyg_utils.add_self_loops(edge_index, fill_value=self.fill_value)
        edges, values = pyg_utils.to_edge_index(edge_index)
        attr = values if attr is None and values.ndim > 1 else attr
        return Edges(edge_index, attr, targets, _pyg_input.arranged(edges.flip(0), *counts, False))

    def _project(self: Any, layer: Any, x: Tensor) -> Tensor:
        return _operation.project(layer, x, self.heads * self.out_channels)

    def _adds_loops(self) -> bool:
        return bool(getattr(self, "add_self_loops", False))

    def _edge_weight(self: Any, attr: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The [E, F] features and the [F, C] weight."""
        attr = attr.unsqueeze(1) if attr.ndim == 1 else attr.flatten(1)
        if _is_lazy(self.lin_edge):
            self.lin_edge(attr[:0].to(self.lin_edge.weight.dtype))
        weight = self.lin_edge.weight.T.to(dtype)
        return attr.to(dtype), _edges.require_projection(weight, attr, self.heads * self.out_channels)

    def _with_loops(self: Any, edges: Edges, graph: Topology, attr: Tensor, weight: Tensor | None) -> Tensor:
        """The features of all the graph's edges, times `weight`."""
        given, fill = attr.shape[0], getattr(self, "fill_value", "mean")
        loops = graph.ends.shape[1] - given
        if not loops or (isinstance(fill, str) and fill == "mean" and self.flow == "source_to_target"):
            return _edges.edge_features(graph, attr, weight, edges.targets, by_kernel=True)
        ends = graph.ends[:, :given].long()
        is_other, spare = ends[0] != ends[1], max(loops, edges.targets)
        attr = attr.masked_fill(~is_other[:, None], 0)
        if isinstance(fill, str):  # PyG reduces by the list's second row, whatever the flow.
            rows = torch.where(is_other, ends[int(self.flow == "source_to_target")], spare)
            filled = pyg_utils.scatter(attr, rows, 0, spare + 1, fill)[:loops]
        else:
            filled = pyg_utils.loop.compute_loop_attr(ends, attr, loops, False, fill)
        attr = torch.cat((attr, filled))
        return attr if weight is None else attr @ weight

    def _attend(
        self: Any, edges: Edges, features: Projected, score: Score, slope: float, att: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, Tensor, Problem]:
        """The [N, C or D] messages, and what `_reported` takes."""
        graph, heads, dtype = edges.graph, self.heads, features.src.dtype
        assert graph is not None
        attr = weight = bias = None
        if edges.attr is not None and score == "gat":  # An edge adds one number to each head's score.
            given, whole = self._edge_weight(edges.attr, self.att_edge.dtype)
            by_head = (whole.unflatten(1, (heads, self.out_channels)) * self.att_edge).sum(-1)
            bias = self._with_loops(edges, graph, given, by_head)[None]
        elif edges.attr is not None:
            given, whole = self._edge_weight(edges.attr, dtype)
            early, weight = _edges.narrowing(whole)
            attr = self._with_loops(edges, graph, given, early)[None]
        factor = _operation.dropout(self.dropout if self.training else 0.0, features.src, 1, graph.ends.shape[1], heads)
        problem = Problem(
            graph, score, heads, float(slope), not self.concat, with_weights, att, weight, attr, bias, factor
        )
        if features.dst.dtype != dtype:
            features = features._replace(dst=features.dst.to(dtype))
        return *_operation.attend(features, problem, by_kernel=True), problem

    def _reported(self: Any, edges: Edges, alpha: Tensor, problem: Problem, dtype: torch.dtype) -> tuple[Any, Tensor]:
        """The edges with their self loops, and their weights after dropout."""
        index, graph, listed = edges.index, problem.graph, None
        if index.layout == torch.strided and self._adds_loops():
            listed = _placement.listed(graph, index.shape[1], "replace")
            index, _ = pyg_utils.add_self_loops(index, num_nodes=graph.ends.shape[1] - index.shape[1])
            index = index.index_select(1, listed)
        weights = _operation.reported_weights(alpha, problem, listed).squeeze(0).to(dtype)
        return index if index.layout == torch.strided else pyg_utils.sparse.set_sparse_value(index, weights), weights
