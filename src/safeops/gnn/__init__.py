"""Graph attention in one fused pass: over time, and in place of DGL's layers. `safeops.gnn.pyg` has PyG's."""

from safeops.gnn._dgl import GATConv, GATv2Conv
from safeops.gnn._encoder import TemporalGATEncoder
from safeops.gnn._graph import Graph
from safeops.gnn._layer import GATv2
from safeops.gnn._patch import patch, unpatch

__all__ = ["GATConv", "GATv2", "GATv2Conv", "Graph", "TemporalGATEncoder", "patch", "unpatch"]
