"""Graph attention behind PyG's interface. Only this module needs PyG.

Each layer has the arguments, calls, outputs and keys of the one whose name it has, and a keyword `backend`. An edge
whose id is no row of `x` raises `GraphError`. Where the kernel cannot serve, as under an explainer or a message hook,
PyG's own code runs after our checks. `backend="kernel"` raises there, and "reference" always runs PyG's own code.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

try:
    import torch_geometric  # type: ignore[import-untyped]
    from torch_geometric import nn as pyg_nn
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("safeops.gnn.pyg needs PyG: pip install torch-geometric", name=error.name) from error

from safeops._core import backends
from safeops.gnn._operation import KEPT, is_plain
from safeops.gnn._pyg_input import check_features
from safeops.gnn._pyg_layer import Edges, Fused
from safeops_kernels.graph_attention.problem import Projected, Score

if backends.HAS_CUSTOM_OPS:  # An exported program needs its operators to load.
    import safeops_kernels.graph_attention.node_sums
    import safeops_kernels.graph_attention.op  # noqa: F401

__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]

_FALSE_RETURNS_WEIGHTS = TorchVersion(torch_geometric.__version__) < "2.8"


def _finish(
    conv: Any, edges: Edges, features: Projected, score: Score, att: Tensor, residual: Tensor | None, asked: bool | None
) -> Any:
    """The rest of a call of either GAT."""
    with_weights = bool(asked) or (asked is False and _FALSE_RETURNS_WEIGHTS)
    out, alpha, problem = conv._attend(edges, features, score, conv.negative_slope, att, with_weights)
    out = out if out.dtype == att.dtype else out.to(torch.promote_types(out.dtype, att.dtype))
    out = out if residual is None else out + residual
    out = out if conv.bias is None else out + conv.bias
    return (out, conv._reported(edges, alpha, problem, out.dtype)) if with_weights else out


class GATv2Conv(Fused, pyg_nn.GATv2Conv):  # type: ignore[misc]
    """Takes the place of `torch_geometric.nn.GATv2Conv`."""

    _original = pyg_nn.GATv2Conv
    # PyG reads these from the source of the first class of this name:
    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        src, dst = check_features(x, self.lin_l, self.lin_r)
        edges = self._check_edges(edge_index, edge_attr, src, dst)
        if edges.graph is None:
            return super().forward(x, edges.index, edge_attr, return_attention_weights)
        # In PyG's order, so that lazy layers draw the same weights.
        residual = None if getattr(self, "res", None) is None else self.res(dst)
        keys = self._project(self.lin_l, src)
        features = Projected(
            keys, keys if self.share_weights and isinstance(x, Tensor) else self._project(self.lin_r, dst)
        )
        return _finish(self, edges, features, "gatv2", self.att, residual, return_attention_weights)


class GATConv(Fused, pyg_nn.GATConv):  # type: ignore[misc]
    """Takes the place of `torch_geometric.nn.GATConv`."""

    _original = pyg_nn.GATConv
    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        src, dst = check_features(x, lin_src, lin_dst, needs_targets=False)
        edges = self._check_edges(edge_index, edge_attr, src, dst, size)
        if edges.graph is None:
            return super().forward(x, edges.index, edge_attr, size, return_attention_weights)
        residual = None if dst is None or getattr(self, "res", None) is None else self.res(dst)
        keys = self._project(lin_src, src)
        if dst is None:  # The targets then add nothing to the scores.
            queries, att_dst = keys.new_zeros(edges.targets, keys.shape[1]), self.att_dst.detach()
        else:
            queries, att_dst = (
                keys if lin_dst is lin_src and isinstance(x, Tensor) else self._project(lin_dst, dst),
                self.att_dst,
            )
        att = torch.cat((self.att_src, att_dst))
        return _finish(self, edges, Projected(keys, queries), "gat", att, residual, return_attention_weights)


def _suit_one_matmul(x: Tensor, layers: list[Any], width: int) -> bool:
    """Apart, each layer reads `x` and makes a gradient of its size. Together, their results must be copied apart."""
    if not all(
        is_plain(linear, pyg_nn.Linear) and (linear.bias is None) == (layers[0].bias is None) for linear in layers
    ):
        return False
    # A small input on a GPU costs what its launches cost. A compiled graph must not depend on its size.
    is_small = x.is_cuda and not backends.is_compiling() and len(layers) * width * x.shape[0] <= KEPT
    return (is_small or len(layers) * width <= 2 * x.shape[1]) and all(
        linear.weight.shape[0] == width for linear in layers[:3]
    )


def _in_one_matmul(x: Tensor, layers: list[Any]) -> list[Tensor]:
    bias = None if layers[0].bias is None else torch.cat([linear.bias for linear in layers])
    whole = F.linear(x, torch.cat([linear.weight for linear in layers]), bias)
    return [part.contiguous() for part in whole.split([linear.weight.shape[0] for linear in layers], 1)]


class TransformerConv(Fused, pyg_nn.TransformerConv):  # type: ignore[misc]
    """Takes the place of `torch_geometric.nn.TransformerConv`."""

    _original = pyg_nn.TransformerConv
    _needs_edge_attr = True
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        src, dst = check_features(x, self.lin_key, self.lin_query)
        edges = self._check_edges(edge_index, edge_attr, src, dst)
        if edges.graph is None:
            return super().forward(x, edges.index, edge_attr, return_attention_weights)
        layers = [self.lin_query, self.lin_key, self.lin_value, *[self.lin_skip] * bool(self.root_weight)]
        if src is dst and _suit_one_matmul(src, layers, self.heads * self.out_channels):
            queries, keys, values, *skip = _in_one_matmul(src, layers)
        else:
            queries, keys, values, skip = (
                self._project(self.lin_query, dst),
                self._project(self.lin_key, src),
                self._project(self.lin_value, src),
                [],
            )
        with_weights = isinstance(return_attention_weights, bool)
        features, scale = Projected(keys, queries, values), 1 / math.sqrt(self.out_channels)
        out, alpha, _ = self._attend(edges, features, "dot", scale, None, with_weights)
        if out.is_cuda and backends.compute_dtype(out.device, torch.float32) != torch.float32:
            out = out.float()  # As PyG's, whose sums this autocast widens.
        dtype = out.dtype
        if self.root_weight:
            root = skip[0] if skip else self.lin_skip(dst)  # In PyG's order, for lazy layers.
            gate = None if self.lin_beta is None else self.lin_beta(torch.cat((out, root, out - root), -1)).sigmoid()
            out = out + root if gate is None else gate * root + (1 - gate) * out
        return (out, (edges.index, alpha.squeeze(0).to(dtype))) if with_weights else out  # PyG's are before dropout.
