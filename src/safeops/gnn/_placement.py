"""Checking and sorting an edge list on its own device, with one wait for that device."""

from typing import Literal

import torch
from torch import Tensor

from safeops.gnn._sources import NodeCount, as_pair, check_ids, read_numbers, require_size
from safeops_kernels.graph_attention import sorting
from safeops_kernels.graph_attention.problem import Topology

SelfLoops = Literal["ensure", "keep", "replace"]


def place(edges: Tensor, count: NodeCount, adds_loops: bool) -> tuple[Topology, bool]:
    """The sorted edges, and whether some target has none.

    With `adds_loops`, a loop for each node follows the given edges, and the given loops take no part.
    """
    sources, targets = as_pair(count)
    require_size(edges, count)
    if edges.is_floating_point() or not (sources and targets):
        check_ids(edges, count)
    graph = sorting.arrange(edges, sources, targets, adds_loops)
    if edges.shape[1] == 0:
        return graph._replace(has_hubs=False), graph.ends.shape[1] < targets
    degrees = graph.starts.diff()
    wanted = [*torch.aminmax(edges.long(), dim=1), degrees.amax(0, keepdim=True)]
    if not (adds_loops and targets <= sources):
        wanted.append(degrees[-targets:].amin(0, keepdim=True))
    numbers = read_numbers(torch.cat(wanted))
    lowest, (source, target, most), fewest = min(numbers[:2]), numbers[2:5], numbers[5:]
    if lowest < 0 or source >= sources or target >= targets:
        check_ids(edges, count)  # It finds the edge, and raises.
    return graph._replace(has_hubs=most > sorting.HUB), fewest == [0]


def first_loops(target: Tensor, is_loop: Tensor, nodes: int) -> Tensor:
    """[..., N]: the place of each node's first edge that [..., E] `is_loop` marks, or else E."""
    edges = target.shape[0]
    places = torch.where(is_loop, torch.arange(edges, device=target.device), edges)
    none = places.new_full((*places.shape[:-1], nodes), edges)
    return none.scatter_reduce(-1, target.long().expand_as(places), places, "amin")


def listed(graph: Topology, given: int, self_loops: SelfLoops) -> Tensor:
    """The edges that a user is shown: the given ones that remain, and then the added loops. This waits for the device.

    Under "ensure" a node's new loop stands in for its first given one, and so takes that one's place in the list.
    """
    (source, target), edges = graph.ends, graph.ends.shape[1]
    places = torch.arange(edges, device=source.device)
    if self_loops == "keep":
        return places
    is_loop = source == target
    if self_loops == "replace":
        return places[~is_loop | (places >= given)]
    is_shown = (~is_loop).index_fill_(0, first_loops(target, is_loop, edges - given), True)
    return torch.where(is_loop, target.long() + given, places)[is_shown]
