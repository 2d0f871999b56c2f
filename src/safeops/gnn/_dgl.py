"""GATv2 behind DGL's interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError
from safeops.gnn import _operation
from safeops.gnn._graph import Graph, build_graph
from safeops.gnn._layer import GATv2, require_features, require_pair
from safeops.gnn._sources import NodeCount, as_pair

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
    return known[1]


class GATv2Conv(GATv2):
    """Takes the place of `dgl.nn.GATv2Conv`: its arguments, calls, outputs and keys."""

    share_weights = False  # For layers that release 0.2.0 pickled.

    def __init__(
        self,
        in_feats: int | tuple[int, int],
        out_feats: int,
        num_heads: int,
        feat_drop: float = 0.0,
        attn_drop: float = 0.0,
        negative_slope: float = 0.2,
        residual: bool = False,
        activation: Callable[[Tensor], Tensor] | None = None,
        allow_zero_in_degree: bool = False,
        bias: bool = True,
        share_weights: bool = False,
    ) -> None:
        super().__init__(
            in_feats,
            out_feats,
            num_heads,
            share_weights=share_weights and not isinstance(in_feats, tuple),
            residual=residual,
            bias=bias,
            feat_dropout=feat_drop,
            attn_dropout=attn_drop,
            negative_slope=negative_slope,
            activation=activation or None,
            self_loops="keep",
        )
        self.allow_zero_in_degree, self.share_weights = allow_zero_in_degree, share_weights
        self._make_dropouts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "feat_dropout" in state:  # Release 0.2.0 kept only the rates.
            self._make_dropouts()

    def _make_dropouts(self) -> None:
        """Modules in place of the rates, as in DGL: Monte Carlo dropout finds them by their type."""
        self.feat_drop = nn.Dropout(self.feat_dropout).train(self.training)
        self.attn_drop = nn.Dropout(self.attn_dropout).train(self.training)
        del self.feat_dropout, self.attn_dropout

    def _attention_dropout(self) -> float:
        return self.attn_drop.p if self.attn_drop.training else 0.0

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        self.allow_zero_in_degree = set_value

    def forward(  # type: ignore[override]
        self, graph: object, feat: Tensor | tuple[Tensor, Tensor], get_attention: bool = False
    ) -> Any:
        """Features to [N, H, out_feats], and with `get_attention` the [E, H, 1] weights in edge order.

        As in DGL, all axes of `feat` but the last count the nodes together. A pair gives the sources and the targets.
        Without one, a block's targets are its first sources.
        """
        is_pair = isinstance(feat, tuple | list)
        # DGL gives a pair of in_feats two projections, and under share_weights uses the second only for a pair.
        fc_dst = self.fc_src if self.share_weights and not is_pair else self.fc_dst
        src, dst = require_pair("feat", feat) if isinstance(feat, tuple | list) else (feat, feat)
        src = require_features("feat[0]" if is_pair else "feat", src, self.fc_src, self.attn, range(1, 64), "(N, F)")
        dst = require_features("feat[1]" if is_pair else "feat", dst, fc_dst, self.attn, range(1, 64), "(N, F)")
        src, dst = src.reshape(-1, src.shape[-1]), dst.reshape(-1, dst.shape[-1])
        rows = (src.shape[0], dst.shape[0]) if is_pair else src.shape[0]
        checked = graph if isinstance(graph, Graph) else _checked(graph, rows, src.device)
        sources, targets = as_pair(checked.num_nodes)
        takes_first = not is_pair and getattr(graph, "is_block", False) and targets < sources
        if (src.shape[0], targets if takes_first else dst.shape[0]) != (sources, targets):
            fix = "a pair, with a row for each source and each target" if sources != targets else "a row for each node"
            raise GraphError(
                f"feat has {rows} rows, counting all axes but the last, and the graph has {checked.num_nodes} nodes.\n"
                f"Pass {fix}. For several snapshots of one graph, use GATv2."
            )
        if checked._has_unreached_nodes and not self.allow_zero_in_degree:
            raise GraphError(
                "The graph has nodes with no incoming edge, which would get no message.\n"
                "Pass allow_zero_in_degree=True, or add self loops to the graph, before any sampling."
            )

        src = self.feat_drop(src)
        dst = self.feat_drop(dst) if is_pair else src[:targets] if takes_first else src
        problem = self._problem(src, checked)
        out, alpha = self._convolve(src, dst, fc_dst, problem)
        out = out.unflatten(-1, problem.att.shape)
        out = out if self.activation is None else self.activation(out)
        if not get_attention:
            return out
        weights = _operation.reported_weights(alpha, problem, checked._on(src.device).listed)
        return out, weights.squeeze(0).unsqueeze(-1).to(out.dtype)
