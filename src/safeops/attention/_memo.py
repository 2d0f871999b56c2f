"""What every layer would work out again for the same sequences."""

import weakref
from typing import Any

from safeops.padding import SequenceLayout

_KNOWN: weakref.WeakKeyDictionary[SequenceLayout, weakref.WeakKeyDictionary[SequenceLayout, dict[object, Any]]]
_KNOWN = weakref.WeakKeyDictionary()


def of(queries: SequenceLayout, keys: SequenceLayout) -> dict[object, Any]:
    """It lasts as long as both layouts. They never change, so their identity is a sound key."""
    if queries not in _KNOWN:
        _KNOWN[queries] = weakref.WeakKeyDictionary()
    return _KNOWN[queries].setdefault(keys, {})
