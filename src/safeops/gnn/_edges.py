"""Checking masks and edge features, and putting them in the graph's own order."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core.checks import fetch, first, place, require_tensor
from safeops._core.torch_private import never_compiled
from safeops.errors import InputError, MaskError
from safeops.gnn._placement import Placed, first_loops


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
    own = x.shape[: max(x.ndim - len(tail), 0)]
    fits = len(own) <= len(leading) and all(a in (1, b) for a, b in zip(own[::-1], leading[::-1], strict=False))
    if x.shape[len(own) :] != tail or not fits:
        shapes = " or ".join(str((*leading[n:], *tail)) for n in range(len(leading), -1, -1))
        raise InputError(f"{name} has shape {tuple(x.shape)}.\nPass shape {shapes}: {meaning}.")
    return x[(None,) * (len(leading) - len(own))]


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
    graph: Placed, edge_mask: Tensor | None, src_mask: Tensor | None, dst_mask: Tensor | None
) -> Tensor | None:
    """[..., E] bool: unmasked edges between present nodes. No edge mask takes away a loop that the graph promises."""
    live = None if edge_mask is None else F.pad(edge_mask, (0, 1), value=True).index_select(-1, graph.given)
    if live is not None and graph.loops is not None:
        live = live.index_fill(-1, graph.loops, True)
    for mask, ends in ((src_mask, graph.topology.source), (dst_mask, graph.topology.target)):
        if mask is not None:
            live = mask.index_select(-1, ends) if live is None else live & mask.index_select(-1, ends)
    return live


def origins(graph: Placed, edge_mask: Tensor | None) -> Tensor:
    """[..., E]: `graph.given`, where a node's loop is its first one that the mask leaves, or else a new one."""
    if edge_mask is None or graph.loop_of is None or graph.loops is None:
        return graph.given
    chosen = first_loops(graph.loop_of, graph.loops.shape[0], edge_mask)
    return graph.given.expand(*chosen.shape[:-1], -1).index_copy(-1, graph.loops, chosen)


def without_unused(edge_attr: Tensor, given: Tensor, live: Tensor | None) -> Tensor:
    """Zeros on masked and dropped edges, still in the user's order, so that they pass no NaN to a gradient."""
    edges = edge_attr.shape[-2]
    places = given if live is None else torch.where(live, given, edges)
    used = places.new_zeros(*places.shape[:-1], edges + 1, dtype=torch.bool).scatter(-1, places, True)
    return torch.where(used[..., :edges, None], edge_attr, 0)


def edge_features(graph: Placed, edge_attr: Tensor, given: Tensor, live: Tensor | None, by_kernel: bool) -> Tensor:
    """[..., E, F]: zeros on masked edges, and on an added loop the mean of its node's other live edges."""
    attr = F.pad(edge_attr, (0, 0, 0, 1))
    if given.ndim == 1:
        attr = attr.index_select(-2, given)
    else:
        leading = torch.broadcast_shapes(attr.shape[:-2], given.shape[:-1])
        attr = attr.expand(*leading, -1, -1).gather(-2, given[..., None].expand(*leading, -1, attr.shape[-1]))
    is_given = given < edge_attr.shape[-2]
    if live is not None:
        attr = torch.where(live[..., None], attr, 0)
    if graph.loops is None:
        return attr
    counted, nodes = is_given if live is None else is_given & live, graph.loops.shape[0]
    counts = _node_sums(graph, counted[..., None].to(attr.dtype), by_kernel)[..., :nodes, :].clamp(min=1)
    is_added = ~is_given.index_select(-1, graph.loops)[..., None]
    means = (_node_sums(graph, attr, by_kernel)[..., :nodes, :] * (is_added / counts)).to(attr.dtype)
    # An added loop's row is zeros so far. Unlike index_add, this does not keep `means` for the backward.
    return attr.scatter_add(-2, graph.loops[:, None].expand_as(means), means)


def _node_sums(graph: Placed, values: Tensor, by_kernel: bool) -> Tensor:
    """[..., E, C] to [..., N, C] in float32 or wider, with the same bits on every run."""
    target, nodes, leading = graph.topology.target, graph.topology.targets, values.shape[:-2]
    if by_kernel and values.is_cuda:
        from safeops_kernels.gatv2.node_sums import node_sums

        sums: Tensor = node_sums(values.reshape(math.prod(leading), *values.shape[-2:]), target, nodes)
        return sums.view(*leading, *sums.shape[1:])
    values = values.movedim(-2, 0).to(torch.promote_types(values.dtype, torch.float32))
    sums, index = values.new_zeros(nodes, *values.shape[1:]), target.long()
    # On a GPU, index_put adds in a fixed order and index_add does not; on a CPU it is the other way round.
    sums = sums.index_put((index,), values, accumulate=True) if values.is_cuda else sums.index_add(0, index, values)
    return sums.movedim(0, -2)
