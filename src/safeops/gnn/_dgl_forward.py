"""The calls of DGL's `GATv2Conv` and `GATConv`, for any module that has those layers' attributes."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safeops._core.backends import Backend
from safeops._core.torch_private import child, never_compiled
from safeops.errors import GraphError, InputError, UnsupportedError
from safeops.gnn import _edges, _operation
from safeops.gnn._graph import Graph, build_graph, require_used
from safeops.gnn._layer import require_features, require_pair
from safeops.gnn._sources import NodeCount, as_pair
from safeops_kernels.graph_attention.problem import Problem, Projected, Score

Features = Tensor | tuple[Tensor, Tensor]

_CHECKED = WeakIdKeyDictionary()
"""For each DGL graph, its index object and our copy. Any change to a DGL graph gives it a new index."""


@never_compiled
def _checked(graph: Any, rows: NodeCount, device: torch.device) -> Graph:
    index = getattr(graph, "_graph", None) if hasattr(graph, "is_block") else None
    if index is None:
        return build_graph(graph, rows, "keep", device)
    known: tuple[object, Graph] | None = _CHECKED.get(graph)
    if known is None or known[0] is not index:
        known = _CHECKED[graph] = index, build_graph(graph, rows, "keep", device)
        known[1]._edge_values = ()  # For DGL's own layers, edata is storage and not input.
    return known[1]


def obstacle(layer: Any) -> str | None:
    """The kernel does the work of two submodules, and does not call them."""
    for name, kinds in (("attn_drop", (nn.Dropout, nn.Identity)), ("leaky_relu", (nn.LeakyReLU,))):
        if (part := child(layer, name)) is not None and not any(_operation.is_plain(part, kind) for kind in kinds):
            return f"{name} is replaced or has a hook"
    return None


def _check_features(feat: Features, fc_src: Any, fc_dst: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(feat, tuple | list):
        for layer in (fc_src,) if fc_dst is fc_src else (fc_src, fc_dst):
            require_features("feat", feat, layer, like, range(1, 64), "(N, F)")
        return feat, feat
    src, dst = require_pair("feat", feat)
    return (
        require_features("feat[0]", src, fc_src, like, range(1, 64), "(N, F)"),
        require_features("feat[1]", dst, fc_dst, like, range(1, 64), "(N, F)"),
    )


class Forward:
    """What the two layers' calls share."""

    backend: Backend = "auto"
    feat_drop: nn.Module
    attn_drop: nn.Module

    def _slope_and_leniency(self: Any) -> tuple[float, bool]:
        return self.leaky_relu.negative_slope, self._allow_zero_in_degree

    def _by_dgl(self, reason: str, *args: Any) -> Any:
        """A patched layer of DGL's still has its own code."""
        if (unpatched := getattr(self, "_unpatched", None)) is None:
            raise UnsupportedError(
                f"{reason}, but this layer does not call it. For the weights, pass get_attention=True."
            )
        return unpatched.forward(self, *args)

    def _prepare(
        self, source: object, src: Tensor, dst: Tensor, is_pair: bool, rows_are: str
    ) -> tuple[Graph, Tensor, Tensor]:
        """The checked graph, and the sources' and targets' features after dropout. Their first axis has the nodes."""
        rows = (src.shape[0], dst.shape[0]) if is_pair else src.shape[0]
        graph = source._under("keep") if isinstance(source, Graph) else _checked(source, rows, src.device)
        sources, targets = as_pair(graph.num_nodes)
        takes_first = not is_pair and getattr(source, "is_block", False) and targets < sources
        if (src.shape[0], targets if takes_first else dst.shape[0]) != (sources, targets):
            fix = "a pair, with a row for each source and each target" if sources != targets else "a row for each node"
            raise GraphError(
                f"feat has {rows} rows, and the graph has {graph.num_nodes} nodes.\nPass {fix}. {rows_are}"
            )
        if graph._has_unreached_nodes and not self._slope_and_leniency()[1]:
            raise GraphError(
                "The graph has nodes with no incoming edge, which would get no message.\n"
                "Pass allow_zero_in_degree=True, or add self loops before any sampling: with dgl.add_self_loop, or "
                'Graph(edges, self_loops="ensure").'
            )
        src = self.feat_drop(src)
        return graph, src, self.feat_drop(dst) if is_pair else src[:targets] if takes_first else src

    def _problem(self, graph: Graph, score: Score, att: Tensor, snapshots: int, with_weights: bool) -> Problem:
        placed, heads = graph._on(att.device), att.shape[1]
        rate = getattr(self.attn_drop, "p", 0.0) if self.attn_drop.training else 0.0
        factor = _operation.dropout(rate, att, snapshots, placed.ends.shape[1], heads)
        slope = float(self._slope_and_leniency()[0])
        return Problem(placed, score, heads, slope, with_weights=bool(with_weights), att=att, factor=factor)


def _reported(alpha: Tensor, problem: Problem, graph: Graph, out: Tensor) -> Tensor:
    """[E, ..., H, 1], with the middle axes of `out`."""
    weights = _operation.reported_weights(alpha, problem, graph._listed_on(out.device)).transpose(0, 1)
    return weights.reshape(weights.shape[0], *out.shape[1:-1], 1).to(out.dtype)


class GATv2Forward(Forward):
    def forward(self: Any, graph: object, feat: Features, get_attention: bool = False) -> Any:
        """Features to [N, H, out_feats], and with `get_attention` the [E, H, 1] weights in edge order.

        As in DGL, all axes of `feat` but the last count the nodes together. A pair gives the sources and the targets.
        Without one, a block's targets are its first sources.
        """
        if reason := obstacle(self):
            return self._by_dgl(reason, graph, feat, get_attention)
        is_pair, att = isinstance(feat, tuple | list), self.attn
        # DGL gives a pair of in_feats two projections, and under share_weights uses the second only for a pair.
        fc_dst = self.fc_src if self.share_weights and not is_pair else self.fc_dst
        src, dst = (
            x if x.ndim == 2 else x.reshape(-1, x.shape[-1]) for x in _check_features(feat, self.fc_src, fc_dst, att)
        )
        rows_are = "All axes but the last count as rows. For several snapshots of one graph, use GATv2."
        checked, src, dst = self._prepare(graph, src, dst, is_pair, rows_are)
        require_used(checked, None, "edge_attr, to GATv2 with edge_dim")
        problem = self._problem(checked, "gatv2", att, 1, get_attention)
        by_kernel = _operation.uses_kernel(self.backend, src, att.shape[2])
        out, alpha = _operation.attend(
            _operation.features(src, dst, self.fc_src, fc_dst, att.numel()), problem, by_kernel
        )
        out = out.view(dst.shape[0], *att.shape[1:])
        out = out if self.res_fc is None else out + self.res_fc(dst).unflatten(-1, (-1, att.shape[2]))
        out = self.activation(out) if self.activation else out
        return (out, _reported(alpha, problem, checked, out)) if get_attention else out


class GATForward(Forward):
    def forward(
        self: Any, graph: object, feat: Features, edge_weight: Tensor | None = None, get_attention: bool = False
    ) -> Any:
        """[N, ..., F] features to [N, ..., H, out_feats], and with `get_attention` the [E, ..., H, 1] weights.

        A pair gives the sources and the targets. Without one, a block's targets are its first sources.
        The [E] `edge_weight` multiplies the weights after the softmax.
        """
        if reason := obstacle(self):
            return self._by_dgl(reason, graph, feat, edge_weight, get_attention)
        is_pair, (_, heads, size) = isinstance(feat, tuple | list), self.attn_l.shape
        fc_src, fc_dst = (self.fc_src, self.fc_dst) if hasattr(self, "fc_src") else (self.fc, self.fc)
        src, dst = _check_features(feat, fc_src, fc_dst, self.attn_l)
        if min(src.ndim, dst.ndim) < 2 or src.shape[1:-1] != dst.shape[1:-1]:
            shapes = f"shapes {tuple(src.shape)} and {tuple(dst.shape)}" if is_pair else f"shape {tuple(src.shape)}"
            raise InputError(f"feat has {shapes}.\nPass shape (N, ..., F), with the same middle axes in a pair.")
        checked, src, dst = self._prepare(graph, src, dst, is_pair, "The nodes are the first axis.")
        require_used(checked, edge_weight, "edge_weight")
        att = torch.cat((self.attn_l, self.attn_r))
        problem = self._problem(checked, "gat", att, math.prod(src.shape[1:-1]), get_attention)
        if edge_weight is not None:
            problem = _weighted(problem, edge_weight, checked._num_given, src)

        keys = queries = _operation.project(fc_src, src, heads * size)
        if is_pair or fc_dst is not fc_src:
            queries = _operation.project(fc_dst, dst, heads * size)
        elif dst is not src:
            queries = keys[: dst.shape[0]]
        features = Projected(*(x if x.ndim == 2 else x.movedim(0, -2) for x in (keys, queries.to(keys.dtype))))
        out, alpha = _operation.attend(features, problem, _operation.uses_kernel(self.backend, src, size))
        out = (out if out.ndim == 2 else out.movedim(-2, 0).contiguous()).unflatten(-1, (heads, size))
        out = out if self.res_fc is None else out + self.res_fc(dst).unflatten(-1, (-1, size))
        out = out if self.bias is None else out + self.bias.view(heads, size)
        out = self.activation(out) if self.activation else out
        return (out, _reported(alpha, problem, checked, out)) if get_attention else out


def _weighted(problem: Problem, edge_weight: Tensor, given: int, x: Tensor) -> Problem:
    if _edges.require_on("edge_weight", edge_weight, x).shape != (given,) or edge_weight.is_complex():
        raise InputError(
            f"edge_weight is {edge_weight.dtype} of shape {tuple(edge_weight.shape)}.\n"
            f"Pass a real number for each edge: shape ({given},)."
        )
    if problem.graph.ends.shape[1] != given:
        raise InputError('The Graph adds self loops, which have no edge_weight. Build it with self_loops="keep".')
    factor = edge_weight.to(torch.promote_types(x.dtype, torch.float32))[None, :, None]
    factor = factor.expand(math.prod(x.shape[1:-1]), -1, problem.heads)
    return problem._replace(factor=factor if problem.factor is None else factor * problem.factor)
