"""The GATv2 layer."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safeops._core import backends, torch_private
from safeops._core.backends import Backend, compute_dtype
from safeops._core.checks import require_count, require_tensor
from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, InputError, UnsupportedError
from safeops.gnn import _edges, _import, _reference
from safeops.gnn._graph import Graph, Placed, SelfLoops, require_self_loops
from safeops_kernels.gatv2.problem import Problem


def require_probability(name: str, value: float) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise InputError(f"{name} is {value!r}. Pass a probability from 0 to 1.")
    return float(value)


def require_features(x: Tensor, weight: Tensor, ranks: range, layout: str) -> None:
    if not ranks.start <= require_tensor("x", x).ndim < ranks.stop or x.shape[-1] != weight.shape[1]:
        raise InputError(f"x has shape {tuple(x.shape)}.\nPass shape {layout}, with F = {weight.shape[1]} features.")
    _edges.require_on("The module", weight, x)
    if not x.is_floating_point() or compute_dtype(x.device, x.dtype) != compute_dtype(x.device, weight.dtype):
        raise InputError(f"x is {x.dtype} but the weights are {weight.dtype}. Pass x.to({weight.dtype}).")


class GATv2(nn.Module):
    """Graph attention (Brody et al. 2022) over any number of snapshots of one graph.

    Args:
        in_dim: Features of a node.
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
        self_loops: For a graph that is not yet a `Graph`. "replace" holds for every graph.
        backend: "kernel" or "reference" forces that choice.

    Examples:
        >>> GATv2(8, 16, 4)(torch.randn(10, 3, 8), Graph([[0, 1], [1, 2]])).shape
        torch.Size([10, 3, 64])
    """

    def __init__(
        self,
        in_dim: int,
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
        require_count("in_dim", in_dim, 1)
        inner = require_count("out_dim", out_dim, 1) * require_count("num_heads", num_heads, 1)
        width = inner if concat else out_dim
        if not (isinstance(negative_slope, int | float) and math.isfinite(negative_slope)):
            raise InputError(f"negative_slope is {negative_slope!r}. Pass a finite number, such as 0.2.")
        self.concat, self.negative_slope, self.edge_dim = concat, float(negative_slope), edge_dim
        self.feat_dropout = require_probability("feat_dropout", feat_dropout)
        self.attn_dropout = require_probability("attn_dropout", attn_dropout)
        self.self_loops, self.backend = require_self_loops(self_loops), backends.require_backend(backend)
        self.attn = nn.Parameter(torch.empty(1, num_heads, out_dim))
        self.fc_src = nn.Linear(in_dim, inner, bias)
        self.fc_dst = self.fc_src if share_weights else nn.Linear(in_dim, inner, bias)
        self.fc_edge = None if edge_dim is None else nn.Linear(require_count("edge_dim", edge_dim, 1), inner, False)
        self.res_fc: nn.Module | None = None
        if residual == "linear" or (residual and in_dim != width):
            self.res_fc = nn.Linear(in_dim, width, bias and residual != "linear")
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
        x: Tensor,
        graph: object,
        *,
        mask: Tensor | None = None,
        edge_mask: Tensor | None = None,
        edge_attr: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Attend within each snapshot.

        Args:
            x: [..., N, in_dim].
            graph: A `Graph`. Any other source of one is checked anew at each call.
            mask: [..., N], True for present nodes. Absent ones join no softmax, may hold NaN and get zeros.
            edge_mask: [..., E], in the order of the user's edge list.
            edge_attr: [..., E, edge_dim], likewise.
            return_attention: Also return `(edge_index, weights)`, of shapes [2, E'] and [..., E', H].

        The leading axes of the last three broadcast to those of `x`.
        """
        self._require_plain_projections()
        require_features(x, self.fc_src.weight, range(2, 64), "(..., N, F)")
        if not isinstance(graph, Graph):
            graph = build_graph(graph, x.shape[-2], self.self_loops)
        if self.self_loops == "replace":
            graph = graph._with_replaced_loops()
        if x.shape[-2] != graph.num_nodes:
            raise GraphError(
                f"x has shape {tuple(x.shape)}, with {x.shape[-2]} rows, but the graph has {graph.num_nodes} nodes.\n"
                "Give each node a row in the last axis but one, and mark absent nodes with mask."
            )
        leading = tuple(x.shape[:-2])
        if mask is not None:
            mask = _edges.require_shape(
                "mask", _edges.as_bool("mask", mask, x), leading, (x.shape[-2],), "one for each node"
            )
        edge_mask, edge_attr = _edges.check_edge_inputs(
            x, leading, graph._sizes[1], self.edge_dim, edge_mask, edge_attr
        )

        placed = graph._on(x.device)
        x = F.dropout(x if mask is None else torch.where(mask[..., None], x, 0), self.feat_dropout, self.training)
        problem = self._problem(x, placed, _edges.live_edges(placed, mask, edge_mask), edge_attr)
        out, alpha = self._attend(x.reshape(math.prod(leading), *x.shape[-2:]), problem)
        out = out.reshape(*x.shape[:-1], out.shape[2] * out.shape[3])
        if self.res_fc is not None:
            out = out + self.res_fc(x)
        if self.output_bias is not None:
            out = out + self.output_bias
        out = self._activate(out)
        if mask is not None:
            out = torch.where(mask[..., None], out, 0)
        if not return_attention:
            return out
        if problem.keep is not None:
            alpha = alpha * problem.keep * problem.keep_scale
        weights = alpha.index_select(1, placed.listed).reshape(*leading, *alpha.shape[1:])
        return out, (graph._edge_index_on(x.device), weights.to(out.dtype))

    def _require_plain_projections(self) -> None:
        for name, layer in (("fc_src", self.fc_src), ("fc_dst", self.fc_dst), ("fc_edge", self.fc_edge)):
            if layer is not None and (
                type(layer).forward is not nn.Linear.forward or torch_private.forward_hooks(layer)
            ):
                raise UnsupportedError(
                    f"{name} is wrapped, quantised or has a forward hook, but GATv2 reads its weights and does not "
                    "call it.\nLeave it a plain nn.Linear."
                )

    def _activate(self, out: Tensor) -> Tensor:
        return out if self.activation is None else self.activation(out)

    def _uses_kernel(self, x: Tensor) -> bool:
        dtype = compute_dtype(x.device, x.dtype)
        obstacle = "on a GPU it takes no float64" if x.is_cuda and dtype == torch.float64 else None
        return backends.use_kernel(self.backend, x.device, dtype, obstacle=obstacle, has_cpu_kernel=True)

    def _problem(self, x: Tensor, graph: Placed, live: Tensor | None, edge_attr: Tensor | None) -> Problem:
        leading, att = x.shape[:-2], self.attn[0].to(torch.promote_types(self.attn.dtype, torch.float32))

        def by_snapshot(values: Tensor) -> Tensor:
            own, tail = values.shape[: len(leading)], values.shape[len(leading) :]
            return (
                values.reshape(1, *tail)
                if math.prod(own) == 1
                else values.expand(*leading, *tail).flatten(0, len(own) - 1)
            )

        weight = keep = None
        dtype = compute_dtype(x.device, x.dtype)
        if self.fc_edge is not None and edge_attr is not None:
            _refresh(self.fc_edge)
            weight, edge_attr = self.fc_edge.weight.T.to(dtype), edge_attr.to(dtype)
            if weight.shape[0] > weight.shape[1]:
                # Sorting and the loops' means copy the features, and are linear, so they can take the narrower form.
                edge_attr = _edges.project_edges(graph, edge_attr, live, weight)
                weight = torch.eye(weight.shape[1], dtype=dtype, device=x.device)
            weight = weight.unflatten(1, att.shape)
            edge_attr = by_snapshot(_edges.edge_features(graph, edge_attr, live, self._uses_kernel(x)))
        rate = self.attn_dropout if self.training else 0.0
        if rate:
            shape = (math.prod(leading), graph.given.shape[0], att.shape[0])
            keep = x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - rate)
        live = None if live is None else by_snapshot(live)
        keep_scale = 1 / (1 - rate) if rate < 1 else 0.0
        return Problem(
            graph.topology, att, weight, edge_attr, live, keep, keep_scale, self.negative_slope, not self.concat
        )

    def _attend(self, x: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        x = x.to(compute_dtype(x.device, x.dtype))
        projections = []
        for layer in (self.fc_src, self.fc_dst):
            _refresh(layer)
            bias = x.new_zeros(layer.out_features) if layer.bias is None else layer.bias.to(x.dtype)
            projections += [layer.weight.to(x.dtype), bias]
        if not self._uses_kernel(x):
            return _reference.gatv2(x, projections, problem)
        from safeops_kernels.gatv2.op import gatv2

        out, alpha = gatv2(x, [*projections, problem.att], *problem[2:6], list(problem.graph), *problem[6:])
        return out, alpha

    def extra_repr(self) -> str:
        return f"heads={self.attn.shape[1]}, concat={self.concat}"


def _refresh(layer: nn.Linear) -> None:
    """Pruning and the older weight norms remake `weight` in a pre-hook, which only a call runs."""
    if torch_private.forward_pre_hooks(layer):
        layer(next(layer.parameters()).new_zeros(0, layer.in_features))


@never_compiled
def build_graph(source: object, rows: int, self_loops: SelfLoops) -> Graph:
    """A bare edge list has as many nodes as there are rows."""
    is_edge_list = isinstance(source, Tensor | tuple | list) or type(source).__module__ == "numpy"
    return Graph(source, rows if is_edge_list else None, self_loops=self_loops)
