"""GATv2 behind DGL's interface."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safeops._core.torch_private import never_compiled
from safeops.errors import GraphError, UnsupportedError
from safeops.gnn._graph import Graph
from safeops.gnn._layer import GATv2, build_graph, require_features

_CHECKED = WeakIdKeyDictionary()
"""For each DGL graph, its index object and our copy. Any change to a DGL graph gives it a new index."""


@never_compiled
def _checked(graph: Any, rows: int) -> Graph:
    index = getattr(graph, "_graph", None) if hasattr(graph, "is_block") else None
    if index is None:
        return build_graph(graph, rows, "keep")
    known: tuple[object, Graph] | None = _CHECKED.get(graph)
    if known is None or known[0] is not index:
        known = _CHECKED[graph] = index, Graph(graph, self_loops="keep")
    return known[1]


class GATv2Conv(GATv2):
    """Takes the place of `dgl.nn.GATv2Conv` on a homogeneous graph: its arguments, outputs and keys."""

    def __init__(
        self,
        in_feats: int,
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
        if isinstance(in_feats, tuple):
            raise UnsupportedError("in_feats is a pair, for a bipartite graph. Only homogeneous graphs are served.")
        super().__init__(
            in_feats,
            out_feats,
            num_heads,
            share_weights=share_weights,
            residual=residual,
            bias=bias,
            feat_dropout=feat_drop,
            attn_dropout=attn_drop,
            negative_slope=negative_slope,
            activation=activation,
            self_loops="keep",
        )
        self.allow_zero_in_degree = allow_zero_in_degree

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        self.allow_zero_in_degree = set_value

    def _activate(self, out: Tensor) -> Tensor:
        return super()._activate(out.unflatten(-1, self.attn.shape[1:]))  # As in DGL, it sees the heads apart.

    def forward(self, graph: object, feat: Tensor, get_attention: bool = False) -> Any:  # type: ignore[override]
        """[N, in_feats] to [N, H, out_feats], and with `get_attention` the [E, H, 1] weights in edge order."""
        if isinstance(feat, tuple):
            raise UnsupportedError("feat is a pair, for a bipartite graph. Only homogeneous graphs are served.")
        require_features(feat, self.fc_src.weight, range(2, 64), "(N, F)")
        checked = graph if isinstance(graph, Graph) else _checked(graph, feat.shape[-2])
        if checked._has_unreached_nodes and not self.allow_zero_in_degree:
            raise GraphError(
                "The graph has nodes with no incoming edge, which would get no message.\n"
                "Add self loops, or pass allow_zero_in_degree=True."
            )
        result = super().forward(feat, checked, return_attention=get_attention)
        return (result[0], result[1][1][..., None]) if get_attention else result
