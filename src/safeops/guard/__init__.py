"""For any model: an error that names the cause, in place of a device-side assert."""

# A guarded model that release 0.2.0 pickled looks for the private names here.
from safeops.guard._guard import (  # noqa: F401
    Guard,
    _check_lookup,
    _check_positions,
    _Lookups,
    _stop_watching,
    _verify_copies,
    _watch_lookups,
    guard_indices,
)
from safeops.guard._positions import Table as _Table  # noqa: F401

__all__ = ["Guard", "guard_indices"]
