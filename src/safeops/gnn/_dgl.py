"""The layers that take the place of DGL's. They need no DGL."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core import backends
from safeops._core.backends import Backend
from safeops._core.checks import require_count
from safeops.gnn._dgl_forward import GATForward, GATv2Forward
from safeops.gnn._layer import GATv2, require_probability, require_slope
from safeops.gnn._sources import as_pair, require_counts


class GATv2Conv(GATv2Forward, GATv2):  # type: ignore[misc]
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

    def _slope_and_leniency(self) -> tuple[float, bool]:
        return self.negative_slope, self.allow_zero_in_degree

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        self.allow_zero_in_degree = set_value


class GATConv(GATForward, nn.Module):
    """Takes the place of `dgl.nn.GATConv`: its arguments, calls, outputs and keys.

    Examples:
        >>> GATConv(8, 16, num_heads=4)([[0, 1, 2], [1, 2, 0]], torch.randn(3, 8)).shape
        torch.Size([3, 4, 16])
    """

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
        *,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        widths = require_counts("in_feats", in_feats, 1)
        inner = require_count("out_feats", out_feats, 1) * require_count("num_heads", num_heads, 1)
        # In DGL's order, so that a seed gives the same weights.
        if isinstance(widths, tuple):
            self.fc_src, self.fc_dst = (nn.Linear(width, inner, bias=False) for width in widths)
        else:
            self.fc = nn.Linear(widths, inner, bias=False)
        self.attn_l, self.attn_r = (nn.Parameter(torch.empty(1, num_heads, out_feats)) for _ in range(2))
        self.feat_drop = nn.Dropout(require_probability("feat_drop", feat_drop))
        self.attn_drop = nn.Dropout(require_probability("attn_drop", attn_drop))
        self.leaky_relu = nn.LeakyReLU(require_slope(negative_slope))
        self.res_fc: nn.Module | None = None
        if residual:
            self.res_fc = nn.Identity() if as_pair(widths)[1] == inner else nn.Linear(as_pair(widths)[1], inner, bias)
        self.bias = nn.Parameter(torch.empty(inner)) if bias and not isinstance(self.res_fc, nn.Linear) else None
        self.activation, self._allow_zero_in_degree = activation, allow_zero_in_degree
        self.backend = backends.require_backend(backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Xavier-normal weights with the gain of a ReLU, and zero biases."""
        layers = (self.fc_src, self.fc_dst) if hasattr(self, "fc_src") else (self.fc,)
        residual = [self.res_fc] if isinstance(self.res_fc, nn.Linear) else []
        for weight in (
            *(linear.weight for linear in layers),
            self.attn_l,
            self.attn_r,
            *(linear.weight for linear in residual),
        ):
            nn.init.xavier_normal_(weight, math.sqrt(2))
        for bias in (self.bias, *(linear.bias for linear in residual)):
            if bias is not None:
                nn.init.zeros_(bias)

    def set_allow_zero_in_degree(self, set_value: bool) -> None:
        self._allow_zero_in_degree = set_value
