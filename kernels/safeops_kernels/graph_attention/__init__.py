"""Attention over each node's incoming edges, in any number of snapshots of one graph."""
