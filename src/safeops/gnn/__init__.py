"""GATv2 over time in one fused pass, on a graph that is checked once and never changes."""

from safeops.gnn._dgl import GATv2Conv
from safeops.gnn._encoder import TemporalGATEncoder
from safeops.gnn._graph import Graph
from safeops.gnn._layer import GATv2

__all__ = ["GATv2", "GATv2Conv", "Graph", "TemporalGATEncoder"]
