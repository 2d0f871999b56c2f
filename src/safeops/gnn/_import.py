"""Options and weights of DGL's and PyG's layers, in our names."""

import copy
from typing import Any

from torch import Tensor, nn

from safeops.errors import InputError, UnsupportedError

_Layer = tuple[dict[str, Any], dict[str, Tensor]]
_PYG_NAMES = {
    "att": "attn",
    "lin_l": "fc_src",
    "lin_r": "fc_dst",
    "lin_edge": "fc_edge",
    "res": "res_fc",
    "bias": "output_bias",
}


def _shared_options(weights: dict[str, Tensor]) -> dict[str, Any]:
    src, dst = weights["fc_src.weight"], weights["fc_dst.weight"]
    if any(map(nn.parameter.is_lazy, weights.values())):
        raise InputError("The layer's input width is not known yet. Run it once before copying it.")
    return {
        "in_dim": (src.shape[1], dst.shape[1]),
        "out_dim": weights["attn"].shape[2],
        "num_heads": weights["attn"].shape[1],
        "share_weights": src is dst,
        "bias": "fc_src.bias" in weights,
    }


def _require(layer: object, library: str, package: str, *attributes: str) -> None:
    stock = [cls for cls in type(layer).__mro__ if cls.__module__.partition(".")[0] in (package, "safeops")]
    if not (stock and all(hasattr(layer, name) for name in attributes)):
        raise InputError(f"layer is a {type(layer).__module__}.{type(layer).__name__}. Pass {library}'s GATv2Conv.")
    for name in ("forward", "edge_update", "message", "aggregate", "update"):
        if name in vars(layer) or getattr(type(layer), name, None) is not getattr(stock[0], name, None):
            raise UnsupportedError(
                f"The layer has its own {name}, which a copy would not run.\nPass a plain GATv2Conv with its weights."
            )


def read_dgl(layer: Any) -> _Layer:
    _require(layer, "DGL", "dgl", "fc_src", "attn", "leaky_relu")
    weights = layer.state_dict(keep_vars=True)
    if layer.share_weights and layer.fc_dst is not layer.fc_src:
        raise UnsupportedError(
            "The layer has share_weights and a pair of in_feats, so its projection depends on the call.\n"
            "Load its state dict into safeops.gnn.GATv2Conv."
        )
    return _shared_options(weights) | {
        "residual": layer.res_fc is not None,
        "feat_dropout": layer.feat_drop.p,
        "attn_dropout": layer.attn_drop.p,
        "negative_slope": layer.leaky_relu.negative_slope,
        "activation": copy.deepcopy(layer.activation),
        "self_loops": "keep",
    }, weights


def read_pyg(layer: Any) -> _Layer:
    _require(layer, "PyG", "torch_geometric", "lin_l", "att", "add_self_loops")
    fills_loops = layer.add_self_loops and layer.edge_dim is not None
    if (
        layer.flow != "source_to_target"
        or layer.aggr not in ("add", "sum")
        or (fills_loops and str(layer.fill_value) != "mean")
    ):
        raise UnsupportedError(
            "The layer has a flow, aggr or fill_value other than PyG's default.\n"
            "Load its state dict into safeops.gnn.pyg.GATv2Conv."
        )
    weights = {}
    for name, parameter in layer.named_parameters(remove_duplicate=False):
        owner, dot, rest = name.partition(".")
        weights[_PYG_NAMES.get(owner, owner) + dot + rest] = parameter
    return _shared_options(weights) | {
        "concat": layer.concat,
        "residual": "linear" if "res_fc.weight" in weights else False,
        "output_bias": "output_bias" in weights,
        "attn_dropout": layer.dropout,
        "edge_dim": weights["fc_edge.weight"].shape[1] if "fc_edge.weight" in weights else None,
        "negative_slope": layer.negative_slope,
        "self_loops": "replace" if layer.add_self_loops else "keep",
    }, weights
