"""The GATv2 layer."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core import backends, torch_private
from safeops._core.backends import Backend, compute_dtype
from safeops._core.checks import require_count, require_tensor
from safeops.errors import GraphError, InputError, UnsupportedError
from safeops.gnn import _edges, _import, _operation
from safeops.gnn._graph import Graph, build_graph, require_self_loops, require_used
from safeops.gnn._placement import SelfLoops
from safeops.gnn._sources import as_pair, require_counts
from safeops_kernels.graph_attention.problem import Problem


def require_probability(name: str, value: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise InputError(f"{name} is {value!r}. Pass a probability from 0 to 1.")
    return float(value)


def require_slope(slope: float) -> float:
    if not (isinstance(slope, float | numbers.Real) and math.isfinite(slope)):
        raise InputError(f"negative_slope is {slope!r}. Pass a finite number, such as 0.2.")
    return float(slope)


def require_features(name: str, x: object, layer: nn.Module, weight: Tensor, ranks: range, layout: str) -> Tensor:
    """Input for `layer`, in a module whose parameters are like `weight`."""
    tensor, width = require_tensor(name, x), getattr(layer, "in_features", None)
    if not ranks.start <= tensor.ndim < ranks.stop or (width is not None and width != tensor.shape[-1]):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}.\nPass shape {layout}, with F = {width} features.")
    _edges.require_on("The module", weight, tensor)
    require_dtype(name, tensor, weight)
    return tensor


def require_dtype(name: str, x: Tensor, weight: Tensor) -> None:
    if not x.is_floating_point() or compute_dtype(x.device, x.dtype) != compute_dtype(x.device, weight.dtype):
        raise InputError(f"{name} is {x.dtype} but the weights are {weight.dtype}. Pass {name}.to({weight.dtype}).")


def require_pair(name: str, value: Sequence[Any]) -> tuple[Any, Any]:
    if len(value) != 2:
        raise InputError(f"{name} has {len(value)} parts. Pass a tensor, or a pair for the sources and the targets.")
    return value[0], value[1]


class GATv2(nn.Module):
    """Graph attention (Brody et al. 2022) over any number of snapshots of one graph.

    Args:
        in_dim: Features of a node, or a pair: those of a source and those of a target.
        out_dim: Features of each head's output.
        num_heads: Attention heads.
        concat: Concatenate the heads, or average them.
        share_weights: One projection for sources and targets.
        residual: Add the input, through a linear layer if the widths differ. "linear" always uses one,
            without bias, as PyG does.
        bias: Biases in the projections.
        output_bias: A bias on the output, as PyG has.
        feat_dropout: Dropout on the input.
        attn_dropout: Dropout on the attention weights.
        edge_dim: Features of an edge, which join the scores.
        negative_slope: The slope of the leaky ReLU in the scores.
        activation: Applied last.
        self_loops: As in `Graph`. A `Graph` that was given a rule keeps it, unless this is "replace".
        backend: "kernel" or "reference" forces that choice.

    Examples:
        >>> GATv2(8, 16, 4)(torch.randn(10, 3, 8), Graph([[0, 1], [1, 2]])).shape
        torch.Size([10, 3, 64])
    """

    def __init__(
        self,
        in_dim: int | tuple[int, int],
        out_dim: int,
        num_heads: int,
        *,
        concat: bool = True,
        share_weights: bool = False,
        residual: bool | Literal["linear"] = False,
        bias: bool = True,
        output_bias: bool = False,
        feat_dropout: float = 0.0,
        attn_dropout: float = 0.0,
        edge_dim: int | None = None,
        negative_slope: float = 0.2,
        activation: Callable[[Tensor], Tensor] | None = None,
        self_loops: SelfLoops = "ensure",
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        src_dim, dst_dim = as_pair(require_counts("in_dim", in_dim, 1))
        if share_weights and src_dim != dst_dim:
            raise InputError(f"in_dim is {in_dim}, but one projection has one width. Pass share_weights=False.")
        inner = require_count("out_dim", out_dim, 1) * require_count("num_heads", num_heads, 1)
        width = inner if concat else out_dim
        self.concat, self.negative_slope, self.edge_dim = concat, require_slope(negative_slope), edge_dim
        self.feat_dropout = require_probability("feat_dropout", feat_dropout)
        self.attn_dropout = require_probability("attn_dropout", attn_dropout)
        self.self_loops, self.backend = require_self_loops(self_loops), backends.require_backend(backend)
        self.attn = nn.Parameter(torch.empty(1, num_heads, out_dim))
        self.fc_src = nn.Linear(src_dim, inner, bias)
        self.fc_dst = self.fc_src if share_weights else nn.Linear(dst_dim, inner, bias)
        self.fc_edge = None if edge_dim is None else nn.Linear(require_count("edge_dim", edge_dim, 1), inner, False)
        self.res_fc: nn.Module | None = None
        if residual == "linear" or (residual and dst_dim != width):
            self.res_fc = nn.Linear(dst_dim, width, bias and residual != "linear")
        elif residual:
            self.res_fc = nn.Identity()
        self.output_bias = nn.Parameter(torch.empty(width)) if output_bias else None
        self.activation = activation
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Xavier-normal weights with the gain of a ReLU and zero biases, as in DGL."""
        layers = [
            layer for layer in (self.fc_src, self.fc_dst, self.fc_edge, self.res_fc) if isinstance(layer, nn.Linear)
        ]
        for weight in (self.attn, *(layer.weight for layer in layers)):
            nn.init.xavier_normal_(weight, math.sqrt(2))
        for bias in (self.output_bias, *(layer.bias for layer in layers)):
            if bias is not None:
                nn.init.zeros_(bias)

    @staticmethod
    def from_dgl(layer: nn.Module) -> "GATv2":
        """A copy of a DGL `GATv2Conv`. Its output is DGL's, with the heads flattened."""
        return GATv2._copy_of(layer, *_import.read_dgl(layer))

    @staticmethod
    def from_pyg(layer: nn.Module) -> "GATv2":
        """A copy of a PyG `GATv2Conv`."""
        return GATv2._copy_of(layer, *_import.read_pyg(layer))

    @staticmethod
    def _copy_of(layer: nn.Module, options: dict[str, Any], weights: dict[str, Tensor]) -> "GATv2":
        copy = GATv2(**options).to(weights["attn"].device, weights["attn"].dtype)
        copy.load_state_dict(weights)
        for name, parameter in copy.named_parameters():
            parameter.requires_grad_(weights[name].requires_grad)
        return copy.train(layer.training)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        graph: object,
        *,
        mask: Tensor | tuple[Tensor, Tensor] | None = None,
        sends: Tensor | None = None,
        edge_mask: Tensor | None = None,
        edge_attr: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Attend within each snapshot.

        Args:
            x: [..., N, in_dim], or a pair of such: the sources and the targets.
            graph: A `Graph`. Any other source of one is checked anew at each call.
            mask: [..., N], True for present nodes. Absent ones join no softmax, may hold NaN and get zeros.
                If `x` is a pair, so is this.
            sends: [..., N], False for nodes that receive but send only along their own loop. Not for a pair.
            edge_mask: [..., E], in the order of the user's edge list.
            edge_attr: [..., E, edge_dim], likewise.
            return_attention: Also return `(edge_index, weights)`, of shapes [2, E'] and [..., E', H].

        The leading axes of the masks and of `edge_attr` broadcast to those of `x`.
        """
        is_pair = isinstance(x, tuple | list)
        src, dst = require_pair("x", x) if isinstance(x, tuple | list) else (x, x)
        src = require_features("x[0]" if is_pair else "x", src, self.fc_src, self.attn, range(2, 64), "(..., N, F)")
        if is_pair or self.fc_dst is not self.fc_src:
            require_features("x[1]" if is_pair else "x", dst, self.fc_dst, self.attn, range(2, 64), "(..., N, F)")
        graph = self._check_graph(graph, src, dst, is_pair)
        require_used(graph, edge_attr)
        leading, src_mask, dst_mask = tuple(src.shape[:-2]), None, None
        if mask is not None and not is_pair:
            src_mask = dst_mask = _check_mask("mask", mask, src)
        elif isinstance(mask, tuple | list):
            src_mask, dst_mask = require_pair("mask", mask)
            src_mask, dst_mask = _check_mask("mask[0]", src_mask, src), _check_mask("mask[1]", dst_mask, dst)
        elif mask is not None:
            raise InputError("x is a pair but mask is not. Pass a mask for the sources and one for the targets.")
        if sends is not None and is_pair:
            raise InputError("x is a pair, whose sources only send. Leave sends out, and mask those sources.")
        sends = None if sends is None else _check_mask("sends", sends, src)
        edge_mask, edge_attr = _edges.check_edge_inputs(
            src, leading, graph._num_given, self.edge_dim, edge_mask, edge_attr
        )

        src = self._drop(src, src_mask)
        dst = self._drop(dst, dst_mask) if is_pair else src
        placed, by_kernel = graph._on(src.device), _operation.uses_kernel(self.backend, src, self.attn.shape[2])
        live, heads = _edges.live_edges(placed, edge_mask, src_mask, dst_mask, sends), self.attn.shape[1]
        weight = None
        if self.fc_edge is not None and edge_attr is not None:
            dtype, keeps_loops = compute_dtype(src.device, src.dtype), graph._self_loops == "ensure"
            weight = _edges.require_projection(_edge_weight(self.fc_edge).T.to(dtype), edge_attr, self.attn.numel())
            early, weight = _edges.narrowing(weight)
            options = early, dst.shape[-2], by_kernel, live, keeps_loops
            edge_attr = _by_snapshot(_edges.edge_features(placed, edge_attr.to(dtype), *options), leading)
        rate = self.attn_dropout if self.training else 0.0
        problem = Problem(
            *(placed, "gatv2", heads, self.negative_slope, not self.concat, return_attention),
            att=self.attn,
            edge_weight=weight,
            edge_attr=edge_attr,
            factor=_operation.dropout(rate, src, math.prod(leading), placed.ends.shape[1], heads),
            live=None if live is None else _by_snapshot(live, leading),
        )
        features = _operation.features(src, dst, self.fc_src, self.fc_dst, self.attn.numel())
        out, alpha = _operation.attend(features, problem, by_kernel)
        out = out if out.ndim == dst.ndim else out.reshape(*dst.shape[:-1], out.shape[-1])
        out = out if self.res_fc is None else out + self.res_fc(dst)
        out = out if self.output_bias is None else out + self.output_bias
        out = out if self.activation is None else self.activation(out)
        if dst_mask is not None:
            out = torch.where(dst_mask[..., None], out, 0)
        if not return_attention:
            return out
        listed = graph._listed_on(src.device)
        weights = _operation.reported_weights(alpha, problem, listed).reshape(*leading, listed.shape[0], heads)
        return out, (placed.ends.index_select(1, listed).long(), weights.to(out.dtype))

    def _check_graph(self, source: object, src: Tensor, dst: Tensor, is_pair: bool) -> Graph:
        if src.shape[:-2] != dst.shape[:-2]:
            raise InputError(
                f"x has shapes {tuple(src.shape)} and {tuple(dst.shape)}. Give both the same leading axes."
            )
        rows = (src.shape[-2], dst.shape[-2]) if is_pair else src.shape[-2]
        graph = source if isinstance(source, Graph) else build_graph(source, rows, self.self_loops, src.device)
        if as_pair(rows) != as_pair(graph.num_nodes):
            fix = "Give each node a row in the last axis but one, and mark absent nodes with mask."
            if isinstance(graph.num_nodes, tuple) and not is_pair:
                fix = f"Pass a pair, sources and targets: for a sampled block, (x, x[..., :{graph.num_nodes[1]}, :])."
            raise GraphError(
                f"x has shape {tuple(src.shape)}, with {rows} rows, but the graph has {graph.num_nodes} nodes.\n{fix}"
            )
        return graph._under(self.self_loops)

    def _drop(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x if mask is None else torch.where(mask[..., None], x, 0)
        return F.dropout(x, self.feat_dropout) if self.training and self.feat_dropout else x

    def extra_repr(self) -> str:
        return f"heads={self.attn.shape[1]}, concat={self.concat}"


def _check_mask(name: str, mask: object, x: Tensor) -> Tensor:
    present = _edges.as_bool(name, mask, x)
    return _edges.require_shape(name, present, tuple(x.shape[:-2]), (x.shape[-2],), "one for each node")


def _by_snapshot(values: Tensor, leading: tuple[int, ...]) -> Tensor:
    """With one leading axis, of 1 if all those of `values` are."""
    given_axes, tail = values.shape[: len(leading)], values.shape[len(leading) :]
    return (
        values.reshape(1, *tail)
        if math.prod(given_axes) == 1
        else values.expand(*leading, *tail).flatten(0, len(given_axes) - 1)
    )


def _edge_weight(layer: nn.Linear) -> Tensor:
    if type(layer).forward is not nn.Linear.forward or torch_private.forward_hooks(layer) or layer.bias is not None:
        raise UnsupportedError(
            "fc_edge is wrapped, quantised, or has a forward hook or a bias, but GATv2 only reads its weight.\n"
            "Leave it a plain nn.Linear."
        )
    if torch_private.forward_pre_hooks(layer):  # Pruning and the older weight norms remake `weight` in one.
        layer(next(layer.parameters()).new_zeros(0, layer.in_features))
    return layer.weight
