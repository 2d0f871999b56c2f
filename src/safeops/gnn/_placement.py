"""A graph's tensors: settling self loops and sorting, on the edges' own device."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from safeops.gnn._sources import NodeCount, as_pair, read_numbers
from safeops_kernels.gatv2 import sorting
from safeops_kernels.gatv2.problem import Topology

SelfLoops = Literal["ensure", "keep", "replace"]


class Placed(NamedTuple):
    """A graph's tensors on one device. Edges are sorted by target."""

    topology: Topology
    given: Tensor
    """[E]: each edge's place in the user's list; for an added loop, the length of that list."""
    listed: Tensor
    """[E]: each edge's place in `edge_index`."""
    loops: Tensor | None
    """The place of each node's loop, if the rule for self loops gives every node one."""
    loop_of: Tensor | None
    """If some of those loops are the user's: for each edge of that list the node whose loop it is, or else N."""

    def to(self, device: torch.device) -> "Placed":
        topology, rest = ([x if x is None else x.to(device) for x in part] for part in (self.topology, self[1:]))
        return Placed(Topology(*topology), *rest)  # type: ignore[arg-type]


def first_loops(loop_of: Tensor, nodes: int, edge_mask: Tensor | None = None) -> Tensor:
    """[..., N]: the place of each node's first unmasked loop in the user's list, or the length of that list."""
    edges = loop_of.shape[0]
    places = torch.arange(edges, device=loop_of.device)
    places = places if edge_mask is None else torch.where(edge_mask, places, edges)
    none = places.new_full((*places.shape[:-1], nodes + 1), edges)
    return none.scatter_reduce(-1, loop_of.expand_as(places), places, "amin")[..., :nodes]


def place(
    edges: Tensor, count: NodeCount, self_loops: SelfLoops, used: Tensor | None = None
) -> tuple[Placed, bool, bool]:
    """Checked edges, or the `used` ones among them, after one wait for the device.

    Also whether some target has no edge, and whether some edge of the list was dropped.
    """
    (sources, targets), listed, device = as_pair(count), edges.shape[1], edges.device
    (source, target), loop_of, chosen = edges, None, None
    if self_loops != "keep":
        # Sizes stay fixed: every node is offered a new loop, and an unused edge goes to a node past the last.
        nodes, is_loop = torch.arange(min(sources, targets), device=device), source == target
        chosen, others = nodes + listed, ~is_loop if used is None else ~is_loop & used
        if self_loops == "ensure":
            loop_of = torch.where(is_loop if used is None else is_loop & used, target, targets)
            chosen = torch.where((own := first_loops(loop_of, targets)) < listed, own, chosen)
        used = torch.cat((others, torch.zeros_like(nodes, dtype=torch.bool))).index_fill_(0, chosen, True)
        source, target = torch.cat((source, nodes)), torch.cat((target, nodes))
    graph, order = sorting.by_target(source, target if used is None else torch.where(used, target, targets), targets)

    degree = graph.into.diff()
    is_scored = degree > 1
    given_loops = graph.into[0] if chosen is None else (chosen < listed).sum()
    sizes = graph.into[-1].long(), is_scored.sum(), (degree == 0).sum(), given_loops.long()
    kept, scored, unreached, own_loops = read_numbers(*sizes)

    loops = None
    if chosen is not None:
        loops = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))[chosen]
    order, graph = order[:kept], graph._replace(source=graph.source[:kept], target=graph.target[:kept])
    if scored < targets:
        slot = torch.where(is_scored, is_scored.cumsum(0) - 1, scored)
        members = slot.new_empty(scored + 1).scatter_(0, slot, torch.arange(targets, device=device))[:scored]
        graph = graph._replace(scored=members.int(), slot=torch.where(is_scored, slot, -1).int())
    places = order if used is None else (used.cumsum(0) - 1).index_select(0, order)
    placed = Placed(graph, order.clamp(max=listed), places, loops, loop_of if own_loops else None)
    added = 0 if chosen is None else len(chosen) - own_loops
    return placed, unreached > 0, kept - added < listed
