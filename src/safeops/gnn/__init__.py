"""GATv2 in one fused pass: over time, and in place of DGL's layer. `safeops.gnn.pyg` has the one for PyG."""

from safeops.gnn._dgl import GATv2Conv
from safeops.gnn._encoder import TemporalGATEncoder
from safeops.gnn._graph import Graph
from safeops.gnn._layer import GATv2

__all__ = ["GATv2", "GATv2Conv", "Graph", "TemporalGATEncoder"]
