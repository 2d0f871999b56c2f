"""Checking a call of a PyG layer. The check of the ids is an operator, which a compiled or exported graph keeps."""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex  # type: ignore[import-untyped]
from torch_geometric.nn import Linear  # type: ignore[import-untyped]
from torch_geometric.utils import to_edge_index  # type: ignore[import-untyped]

from safeops._core import backends
from safeops._core.checks import require_count, require_integers, require_tensor
from safeops.errors import GraphError, InputError
from safeops.gnn._layer import require_dtype, require_pair
from safeops.gnn._placement import place
from safeops.gnn._sources import NodeCount, check_ids
from safeops_kernels.graph_attention import sorting
from safeops_kernels.graph_attention.problem import Topology


def plain(edge_index: Tensor) -> Tensor:
    """The tensor that PyG's `EdgeIndex` wraps."""
    return edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index


def _count(sources: int, targets: int) -> NodeCount:
    return sources if sources == targets else (sources, targets)


def _require_ids(edges: Tensor, sources: int, targets: int) -> None:
    check_ids(edges, _count(sources, targets))


if backends.HAS_CUSTOM_OPS:

    @torch.library.custom_op("safeops::checked_edges", mutates_args=(), **backends.READS_ON_HOST)
    def _checked_edges(edges: Tensor, sources: int, targets: int) -> Tensor:
        """A copy, for later steps to use: the compiler drops an operator whose result is unused."""
        _require_ids(edges, sources, targets)
        return edges.clone(memory_format=torch.contiguous_format)

    _checked_edges.register_fake(lambda edges, sources, targets: edges.new_empty(edges.shape))

    def _for_each_graph(info: Any, axes: Any, edges: Tensor, sources: int, targets: int) -> tuple[Tensor, int]:
        """torch's own loop warns, and from torch 2.14 that turns our error into a SystemError."""
        return torch.stack([_checked_edges(sample, sources, targets) for sample in edges.unbind(axes[0])]), 0

    if hasattr(_checked_edges, "register_vmap"):  # From torch 2.5.
        _checked_edges.register_vmap(_for_each_graph)


def _width(layer: Any) -> int | None:
    """None for a lazy layer, or a wrapped one that does not say."""
    width = getattr(layer, "in_channels", -1)
    return width if width > 0 else None


def check_features(x: Any, lin_src: Any, lin_dst: Any, needs_targets: bool = True) -> tuple[Tensor, Any]:
    """The sources and the targets, for these two projections."""
    is_pair = isinstance(x, tuple | list)
    src, dst = require_pair("x", x) if isinstance(x, tuple | list) else (x, x)
    for name, features, layer in (
        ("x[0]" if is_pair else "x", src, lin_src),
        ("x[1]" if is_pair else "x", dst, lin_dst),
    ):
        if features is None and name == "x[1]" and not needs_targets:
            continue
        if not isinstance(features, Tensor):
            raise InputError(f"{name} is a {type(features).__name__}. Pass a torch.Tensor.")
        if features.ndim != 2 or features.shape[1] != (_width(layer) or features.shape[1]):
            raise InputError(
                f"{name} has shape {tuple(features.shape)}.\nPass shape (N, {_width(layer) or 'F'}). "
                "For several snapshots of one graph, use safeops.gnn.GATv2."
            )
        # A wrapped or quantised layer may take other dtypes than its own.
        if type(layer) in (Linear, torch.nn.Linear) and features.dtype != layer.weight.dtype:
            require_dtype(name, features, layer.weight)
    return src, dst


def is_sparse(edge_index: Any) -> bool:
    return edge_index.layout != torch.strided if isinstance(edge_index, Tensor) else hasattr(edge_index, "sparse_sizes")


def count_nodes(conv: Any, edge_index: Any, src: Tensor, dst: Tensor | None, size: Any = None) -> tuple[int, int]:
    """The sources and the targets. `size`, and the sizes that an `EdgeIndex` holds, must agree with the features."""
    stated = {} if size is None else {"size": size}
    if isinstance(edge_index, EdgeIndex):
        stated["The EdgeIndex's sparse_size"] = edge_index.sparse_size()
    targets = edge_index.size(0) if dst is None and is_sparse(edge_index) else None if dst is None else dst.shape[0]
    for name, counts in stated.items():
        if not (isinstance(counts, tuple | list) and len(counts) == 2):
            raise GraphError(f"{name} is {counts!r}. Pass a pair: the numbers of sources and of targets.")
        if conv.flow != "source_to_target" and src.shape[0] != targets:
            continue  # PyG's own code runs, and has its own idea of which is which.
        if targets is None and counts[1] is not None:
            targets = require_count(name, counts[1])
        if name != "size" and conv._adds_loops():  # With its loops it has at least as many nodes as they do.
            loops = min(src.shape[0], src.shape[0] if targets is None else targets)
            counts = [count if count is None else max(count, loops) for count in counts]
        if counts[0] not in (None, src.shape[0]) or counts[1] not in (None, targets):
            raise GraphError(
                f"{name} is {tuple(counts)}, but x has {src.shape[0]} sources and {targets} targets.\n"
                "Give each node a row."
            )
    return src.shape[0], src.shape[0] if targets is None else targets


def check_graph(conv: Any, edge_index: Any, edge_attr: Tensor | None, x: Tensor, counts: tuple[int, int]) -> Any:
    """`edge_index`, in the form to go on with. The ids of an edge list are left to `arranged` or `with_checked_ids`."""
    if is_sparse(edge_index):
        return _check_sparse(conv, edge_index, edge_attr, *counts)
    if require_integers("edge_index", edge_index, GraphError).ndim != 2 or edge_index.shape[0] != 2:
        raise GraphError(
            f"edge_index has shape {tuple(edge_index.shape)}.\nPass shape (2, E): transpose a list of pairs."
        )
    if edge_index.device != x.device:
        raise GraphError(f"edge_index is on {edge_index.device} but x is on {x.device}. Move both to one device.")
    _check_attr(conv, edge_attr, edge_index.shape[1], x.device)
    return edge_index


def arranged(edges: Tensor, sources: int, targets: int, adds_loops: bool) -> Topology:
    """Checked and sorted, for the kernel."""
    if backends.is_compiling():
        return sorting.arrange(_checked_edges(edges, sources, targets), sources, targets, adds_loops)
    return place(edges, _count(sources, targets), adds_loops)[0]


def with_checked_ids(conv: Any, edge_index: Tensor, sources: int, targets: int) -> Any:
    """For PyG's own code."""
    if conv.flow == "source_to_target" or sources == targets:
        return _with_checked_ids(edge_index, sources, targets)
    fewer = min(sources, targets)
    try:
        return _with_checked_ids(edge_index, fewer, fewer if conv.explain else sources)
    except GraphError as error:
        raise GraphError(
            f'With flow="target_to_source", PyG mixes up the {sources} and {targets} rows of x, and an edge would '
            "index past one of them.\nUse the default flow, with the senders first in both x and edge_index."
        ) from error


def _with_checked_ids(edge_index: Tensor, sources: int, targets: int) -> Any:
    if backends.is_compiling() and torch.onnx.is_in_onnx_export():
        return edge_index  # ONNX has no operator that raises.
    # Under torch.vmap the operator gets each graph of the batch in turn.
    if backends.is_compiling() or (backends.HAS_CUSTOM_OPS and backends.is_transformed()):
        return _checked_edges(plain(edge_index), sources, targets)
    _require_ids(plain(edge_index), sources, targets)
    return edge_index


def _check_sparse(conv: Any, adj_t: Any, edge_attr: Tensor | None, sources: int, targets: int) -> Any:
    if (shape := (adj_t.size(0), adj_t.size(1))) != (targets, sources):
        raise GraphError(
            f"adj_t has shape {shape}, but x has {sources} sources and {targets} targets.\n"
            f"Pass a row for each target and a column for each source: shape {(targets, sources)}."
        )
    if edge_attr is not None and conv._adds_loops():
        raise InputError("PyG adds no self loops to a sparse adj_t with edge_attr. Pass add_self_loops=False.")
    if isinstance(adj_t, Tensor):
        adj_t = adj_t.clone()  # PyG marks a COO tensor as coalesced, whether or not it is.
    edges, values = to_edge_index(adj_t)
    _require_ids(edges.flip(0), sources, targets)
    if isinstance(adj_t, Tensor) and edge_attr is None and values.ndim == 1 and bool((values != 1).any()):
        raise GraphError(
            "adj_t has values other than 1, which PyG's layer would leave out.\nPass them as edge_attr, to a layer "
            "with edge_dim=1, or pass the edges alone: torch_geometric.utils.to_edge_index(adj_t)[0].flip(0)."
        )
    _check_attr(conv, values if edge_attr is None and values.ndim > 1 else edge_attr, edges.shape[1], edges.device)
    return adj_t


def _check_attr(conv: Any, edge_attr: Tensor | None, edges: int, device: torch.device) -> None:
    if edge_attr is None:
        if conv._needs_edge_attr and conv.lin_edge is not None:
            raise InputError(f"The layer has edge_dim={conv.edge_dim}, but edge_attr is missing. Set both or neither.")
        return
    if conv.lin_edge is None:
        raise InputError("The edges have features, but the layer has edge_dim=None. Set edge_dim, or leave them out.")
    shape, width = require_tensor("edge_attr", edge_attr).shape, _width(conv.lin_edge)
    if len(shape) == 0 or shape[0] != edges or (width is not None and width != math.prod(shape[1:])):
        raise InputError(
            f"edge_attr has shape {tuple(shape)}.\nPass shape ({edges}, {width or 'F'}): a row for each edge."
        )
    if edge_attr.device != device or edge_attr.is_complex():
        raise InputError(f"edge_attr is {edge_attr.dtype} on {edge_attr.device}. Pass real numbers on {device}.")
