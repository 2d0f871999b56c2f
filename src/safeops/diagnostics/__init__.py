"""The memory that training takes, the causes of an out-of-memory error, and the checks behind `safeops doctor`."""

from safeops.diagnostics._memory import MemoryReport, estimate_memory

__all__ = ["MemoryReport", "estimate_memory"]
