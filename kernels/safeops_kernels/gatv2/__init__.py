"""GATv2 over snapshots of one graph: on projected features, or projecting a tile of snapshots at a time."""
