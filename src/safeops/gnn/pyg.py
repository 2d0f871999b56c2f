"""GATv2 behind PyG's interface. This module alone needs PyG."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from safeops._core import backends
from safeops._core.backends import Backend
from safeops.errors import GraphError, UnsupportedError
from safeops.gnn import _operation, _pyg_input
from safeops_kernels.gatv2 import sorting
from safeops_kernels.gatv2.problem import Problem, Projected

try:
    import torch_geometric  # type: ignore[import-untyped]
    from torch_geometric import nn as pyg_nn
    from torch_geometric import utils as pyg_utils
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("safeops.gnn.pyg needs PyG: pip install torch-geometric", name=error.name) from error

if backends.HAS_CUSTOM_OPS:
    import safeops_kernels.gatv2.op  # noqa: F401  An exported program needs its operators to load.

__all__ = ["GATv2Conv"]

_FALSE_RETURNS_WEIGHTS = TorchVersion(torch_geometric.__version__) < "2.8"
_HOOKS = tuple(
    f"_{stage}_forward_{kind}"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("hooks", "pre_hooks")
)
_METHODS = ("message", "aggregate", "update", "edge_update")


def _is_lazy(layer: torch.nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), torch.nn.UninitializedParameter)


class GATv2Conv(pyg_nn.GATv2Conv):  # type: ignore[misc]
    """Takes the place of `torch_geometric.nn.GATv2Conv`: its arguments, calls, outputs and keys.

    Where the kernel cannot serve, as under an explainer or a message hook, PyG's own code runs after our checks.

    Args:
        *args: As in PyG.
        backend: "kernel" raises where the kernel cannot serve, and "reference" always runs PyG's own code.
        **kwargs: As in PyG.
    """

    # PyG generates these two for each class. Inherited generated ones would ignore an explainer's mask.
    propagate = pyg_nn.MessagePassing.propagate
    edge_updater = pyg_nn.MessagePassing.edge_updater
    # It reads their signatures from the source of the first class of this name:
    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)

    def __init__(self, *args: Any, backend: Backend = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.backend = backends.require_backend(backend)

    def __prepare_scriptable__(self) -> NoReturn:
        raise UnsupportedError("TorchScript cannot hold this layer's checks or its kernel. Use torch.export.")

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As in PyG. An edge whose id is no row of `x` raises `GraphError`."""
        src, dst = _pyg_input.check_features(self, x)
        edge_index = _pyg_input.check_graph(self, edge_index, edge_attr, src, dst)
        if not _operation.uses_kernel(self.backend, self.att, self._obstacle(edge_index, src, dst)):
            self._require_fillable_loops(edge_index, edge_attr, src.shape[0], dst.shape[0])
            return super().forward(x, edge_index, edge_attr, return_attention_weights)

        # In PyG's order, so that lazy layers draw the same weights.
        residual = None if getattr(self, "res", None) is None else self.res(dst)
        shares_rows = self.share_weights and isinstance(x, Tensor)
        src = self.lin_l(src).reshape(1, src.shape[0], self.heads, self.out_channels)
        dst = src if shares_rows else self.lin_r(dst).reshape(1, dst.shape[0], self.heads, self.out_channels)

        is_sparse, used = edge_index.layout != torch.strided, None
        if is_sparse:
            edge_index, edges, edge_attr = self._read_sparse(edge_index, edge_attr)
        else:
            if self.add_self_loops:
                edge_index, edge_attr, used = self._replace_loops(edge_index, edge_attr, src.shape[1], dst.shape[1])
            edges = _pyg_input.plain(edge_index)
        out, problem, alpha, order = self._attend(Projected(src, dst.to(src.dtype)), edges, edge_attr, used)

        out = out.flatten(2).squeeze(0).to(torch.promote_types(out.dtype, self.att.dtype))
        out = out if residual is None else out + residual
        out = out if self.bias is None else out + self.bias
        if not (return_attention_weights or (return_attention_weights is False and _FALSE_RETURNS_WEIGHTS)):
            return out
        weights = _operation.reported_weights(alpha, problem, order).squeeze(0).to(out.dtype)
        if is_sparse:
            edge_index = pyg_utils.sparse.set_sparse_value(edge_index, weights)
        elif used is not None:
            places = used.nonzero().squeeze(1)
            edge_index, weights = edge_index.index_select(1, places), weights.index_select(0, places)
        return out, (edge_index, weights)

    def _obstacle(self, edge_index: Any, src: Tensor, dst: Tensor) -> str | None:
        """Why only PyG's own code gives what this layer has been asked for."""
        if self.explain:
            return "an explainer is at work"
        if any(getattr(self, name) for name in _HOOKS):
            return "the layer has a hook on its messages"
        for name in _METHODS:
            if name in self.__dict__ or getattr(type(self), name) is not getattr(pyg_nn.GATv2Conv, name):
                return f"{name} is overridden"
        for name in ("propagate", "edge_updater"):  # PyG names a generated module after the method.
            if not getattr(self, name).__module__.endswith((f"_{name}", "conv.message_passing")):
                return f"{name} is overridden"
        if not _operation.is_plain(self.aggr_module, pyg_nn.SumAggregation) or self.decomposed_layers != 1:
            return "it only sums whole messages"
        if not (self.lin_edge is None or _is_lazy(self.lin_edge) or _operation.is_plain(self.lin_edge, pyg_nn.Linear)):
            return "lin_edge is wrapped or has a hook"
        if getattr(edge_index, "layout", None) not in (torch.strided, torch.sparse_coo, torch.sparse_csr):
            return "it takes a sparse adj_t only as torch's COO or CSR"
        if self.flow != "source_to_target" and (edge_index.layout != torch.strided or src.shape[0] != dst.shape[0]):
            return "it reverses only an edge list between equal numbers of nodes"
        if torch.onnx.is_in_onnx_export():
            return "ONNX has no such operator"
        return "torch.jit.trace cannot record it" if torch.jit.is_tracing() else None  # type: ignore[attr-defined]

    def _require_fillable_loops(self, edge_index: Any, edge_attr: Tensor | None, sources: int, targets: int) -> None:
        """PyG reduces the edges' features into a row for each loop, and indexes those rows with every target."""
        fills = self.add_self_loops and edge_attr is not None and isinstance(self.fill_value, str)
        if fills and sources != targets and bool((edge_index[1] >= min(sources, targets)).any()):
            raise GraphError(
                f"With {sources} sources and {targets} targets, PyG's own code cannot make features for the self "
                "loops.\nPass add_self_loops=False, as suits a bipartite graph."
            )

    def _replace_loops(
        self, edge_index: Tensor, edge_attr: Tensor | None, sources: int, targets: int
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """New loops after the given edges, and which edges count. Removing the given loops would cost a host sync."""
        edges, loops = _pyg_input.plain(edge_index), min(sources, targets)
        is_other = edges[0] != edges[1]
        if edge_attr is not None:
            edge_attr = edge_attr if edge_attr.is_floating_point() else edge_attr.to(self.att.dtype)  # For the mean.
            edge_attr = edge_attr.masked_fill(~is_other.view(-1, *[1] * (edge_attr.ndim - 1)), 0)
            if isinstance(self.fill_value, str):
                spare = max(sources, targets)
                rows = torch.where(is_other, edges[1].long(), spare)
                filled = pyg_utils.scatter(edge_attr, rows, 0, spare + 1, self.fill_value)[:loops]
            else:
                filled = pyg_utils.loop.compute_loop_attr(edges, edge_attr, loops, False, self.fill_value)
            edge_attr = torch.cat((edge_attr, filled))
        looped, _ = pyg_utils.add_self_loops(edge_index, num_nodes=loops)
        return looped, edge_attr, F.pad(is_other, (0, loops), value=True)

    def _read_sparse(self, adj_t: Tensor, edge_attr: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The matrix with its self loops, its edges with the sources first, and their features."""
        if self.add_self_loops:
            adj_t, _ = pyg_utils.add_self_loops(pyg_utils.remove_self_loops(adj_t)[0], fill_value=self.fill_value)
        edges, values = pyg_utils.to_edge_index(adj_t)
        return adj_t, edges.flip(0), values if edge_attr is None and values.ndim > 1 else edge_attr

    def _attend(
        self, features: Projected, edges: Tensor, edge_attr: Tensor | None, used: Tensor | None
    ) -> tuple[Tensor, Problem, Tensor, Tensor]:
        """The messages, and what `reported_weights` takes."""
        source, target = edges if self.flow == "source_to_target" else edges.flip(0)
        graph, order = sorting.by_target(source, target, features.dst.shape[1])
        att, weight, dtype = _operation.widened(self.att), None, features.src.dtype
        if edge_attr is not None:
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.ndim == 1 else edge_attr.flatten(1)
            if _is_lazy(self.lin_edge) or edge_attr.shape[1] > att.numel():
                # A lazy layer is made by its first call, and wide features are narrower once projected.
                edge_attr, weight = self.lin_edge(edge_attr), torch.eye(att.numel(), dtype=dtype, device=att.device)
            else:
                weight = self.lin_edge.weight.T
            edge_attr, weight = (
                edge_attr.to(dtype).index_select(0, order)[None],
                weight.to(dtype).unflatten(1, att.shape),
            )
        rate = self.dropout if self.training else 0.0
        keep, keep_scale = _operation.dropout(rate, att, 1, order.shape[0], self.heads)
        problem = Problem(
            graph=graph,
            att=att,
            edge_weight=weight,
            edge_attr=edge_attr,
            live=None if used is None else used.gather(0, order)[None],
            keep=keep,
            keep_scale=keep_scale,
            slope=float(self.negative_slope),
            mean=not self.concat,
        )
        out, alpha = _operation.attend(features, problem, by_kernel=True)
        return out, problem, alpha, order
