"""What the other packages of safeops may use."""

from safeops.gnn._patch import patch_new_layers

__all__ = ["patch_new_layers"]
