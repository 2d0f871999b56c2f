"""A memory floor to check before training, and the checks behind `safeops doctor`."""

from safeops.diagnostics._memory import MemoryReport, estimate_memory

__all__ = ["MemoryReport", "estimate_memory"]
