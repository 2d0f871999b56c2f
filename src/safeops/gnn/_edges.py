"""Checking masks and edge features, and extending them to the loops that a graph adds."""

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core.checks import fetch, first, place, require_tensor
from safeops._core.torch_private import never_compiled
from safeops.errors import InputError, MaskError
from safeops.gnn._placement import first_loops
from safeops_kernels.graph_attention.problem import Topology


def require_on(name: str, value: object, x: Tensor) -> Tensor:
    tensor = require_tensor(name, value)
    if tensor.device != x.device:
        raise InputError(f"{name} is on {tensor.device} but x is on {x.device}. Move both to one device.")
    return tensor


def as_bool(name: str, mask: object, x: Tensor) -> Tensor:
    """A bool mask costs nothing; any other dtype costs a host sync."""
    tensor = require_on(name, mask, x)
    if tensor.is_complex():
        raise MaskError(f"{name} has dtype {tensor.dtype}. Pass a bool mask, True for what is present.")
    if tensor.dtype != torch.bool:
        _require_binary(name, tensor)
    return tensor.bool()


@never_compiled
def _require_binary(name: str, mask: Tensor) -> None:
    values = fetch({name: torch.atleast_1d(mask)})[name]
    if (bad := (values != 0) & (values != 1)).any():
        at = first(bad)
        raise MaskError(f"{name} has {values[at]} at {place(at)}. Pass a bool mask, True for what is present.")


def require_shape(name: str, x: Tensor, leading: tuple[int, ...], tail: tuple[int, ...], meaning: str) -> Tensor:
    """`x` with an axis for each of `leading`, to which its own leading axes must broadcast."""
    given_axes = x.shape[: max(x.ndim - len(tail), 0)]
    fits = len(given_axes) <= len(leading) and all(
        a in (1, b) for a, b in zip(given_axes[::-1], leading[::-1], strict=False)
    )
    if x.shape[len(given_axes) :] != tail or not fits:
        shapes = " or ".join(str((*leading[n:], *tail)) for n in range(len(leading), -1, -1))
        raise InputError(f"{name} has shape {tuple(x.shape)}.\nPass shape {shapes}: {meaning}.")
    return x[(None,) * (len(leading) - len(given_axes))]


def check_edge_inputs(
    x: Tensor,
    leading: tuple[int, ...],
    edges: int,
    edge_dim: int | None,
    edge_mask: Tensor | None,
    edge_attr: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """[*leading, E] and [*leading, E, F], where any leading axis may be 1."""
    meaning = "an entry for each edge of the list that the graph was built from"
    if edge_mask is not None:
        edge_mask = require_shape("edge_mask", as_bool("edge_mask", edge_mask, x), leading, (edges,), meaning)
    if (edge_attr is None) != (edge_dim is None):
        raise InputError(
            f"The layer has edge_dim={edge_dim}, but edge_attr is {'missing' if edge_attr is None else 'given'}.\n"
            "Set both or neither."
        )
    if edge_attr is not None and edge_dim is not None:
        if require_on("edge_attr", edge_attr, x).is_complex():
            raise InputError(f"edge_attr has dtype {edge_attr.dtype}. Pass real numbers.")
        if edge_dim == 1 and edge_attr.shape[-2:] != (edges, 1):
            edge_attr = edge_attr[..., None]
        edge_attr = require_shape("edge_attr", edge_attr, leading, (edges, edge_dim), meaning)
    return edge_mask, edge_attr


def live_edges(
    graph: Topology, edge_mask: Tensor | None, src_mask: Tensor | None, dst_mask: Tensor | None, sends: Tensor | None
) -> Tensor | None:
    """[..., E] bool: unmasked edges between present nodes. No edge mask takes away a loop that the graph promises."""
    live = None if edge_mask is None else F.pad(edge_mask, (0, graph.ends.shape[1] - edge_mask.shape[-1]), value=True)
    for side, mask in enumerate((src_mask, dst_mask)):
        if mask is not None:
            is_present = mask.index_select(-1, graph.ends[side])
            live = is_present if live is None else live & is_present
    if sends is not None:
        is_sent = sends.index_select(-1, graph.ends[0]) | (graph.ends[0] == graph.ends[1])
        live = is_sent if live is None else live & is_sent
    return live


def require_projection(weight: Tensor, edge_attr: Tensor, width: int) -> Tensor:
    if weight.shape != (edge_attr.shape[-1], width):
        raise InputError(
            f"The layer's edge projection takes {weight.shape[0]} features to {weight.shape[1]}.\n"
            f"These edges and its heads need one from {edge_attr.shape[-1]} to {width}."
        )
    return weight


def narrowing(weight: Tensor) -> tuple[Tensor | None, Tensor]:
    """An [F, C] weight as two factors. Features wider than C take the first early, since they are copied on the way."""
    if weight.shape[0] <= weight.shape[1]:
        return None, weight
    return weight, torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)


def edge_features(
    graph: Topology,
    edge_attr: Tensor,
    weight: Tensor | None,
    targets: int,
    by_kernel: bool,
    live: Tensor | None = None,
    keeps_loops: bool = False,
) -> Tensor:
    """[..., E, F] features times `weight`, with zeros on unused edges, so that those pass no NaN to a gradient.

    An added loop gets the mean of its node's other live edges; or with `keeps_loops`, its first live given loop.
    """
    given = edge_attr.shape[-2]
    loops, used = graph.ends.shape[1] - given, None if live is None else live[..., :given]
    if not loops:
        edge_attr = edge_attr if used is None else torch.where(used[..., None], edge_attr, 0)
        return edge_attr if weight is None else edge_attr @ weight
    source, target = graph.ends[:, :given]
    feeds = used = source != target if used is None else used & (source != target)
    if keeps_loops:
        is_loop = source == target if live is None else live[..., :given] & (source == target)
        loop_edge = first_loops(target, is_loop, loops).index_select(-1, target)
        feeds = torch.where(loop_edge < given, loop_edge == torch.arange(given, device=loop_edge.device), used)
        used = used | feeds
    edge_attr = torch.where(used[..., None], edge_attr, 0)
    edge_attr = edge_attr if weight is None else edge_attr @ weight
    fed = torch.where(feeds[..., None], edge_attr, 0) if keeps_loops else edge_attr
    is_counted = feeds[..., None].expand(*fed.shape[:-1], 1).to(fed.dtype)
    sums, counts = _node_sums(graph, torch.cat((fed, is_counted), -1), targets, by_kernel).split(fed.shape[-1], -1)
    means = sums / counts.detach().clamp(min=1)
    return torch.cat((edge_attr, means[..., :loops, :].to(edge_attr.dtype)), -2)


def _node_sums(graph: Topology, values: Tensor, targets: int, by_kernel: bool) -> Tensor:
    """[..., E, C] for the given edges to [..., N, C] in float32 or wider, with the same bits on every run."""
    values, edges = values.movedim(-2, 0), graph.ends.shape[1]
    if by_kernel and values.is_cuda:
        from safeops_kernels.graph_attention.node_sums import node_sums

        padded = F.pad(values.flatten(1), (0, 0, 0, edges - values.shape[0]))
        flat: Tensor = node_sums(
            padded, graph.ends[1], graph.order[edges:] - edges, graph.starts[-targets - 1 :] - edges
        )
        return flat.view(targets, *values.shape[1:]).movedim(0, -2)
    values, index = values.to(torch.promote_types(values.dtype, torch.float32)), graph.ends[1, : values.shape[0]].long()
    sums = values.new_zeros(targets, *values.shape[1:])
    # On a GPU, index_put adds in a fixed order and index_add does not; on a CPU it is the other way round.
    sums = sums.index_put((index,), values, accumulate=True) if values.is_cuda else sums.index_add(0, index, values)
    return sums.movedim(0, -2)
