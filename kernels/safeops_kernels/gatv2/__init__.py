"""GATv2 over many snapshots of one graph: torch projects a tile, and a kernel attends within it."""
