"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

Array = Any


def njit(*fastmath: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Serial, without the GIL, and cached on disk. NaN and infinity keep their meaning under these flags."""

    def decorate(function: Callable[..., Any]) -> Any:
        settings = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", *fastmath}, **options}
        try:
            return numba.njit(function, cache=True, **settings)
        except RuntimeError:  # No folder can be written, as in a read-only container.
            return numba.njit(function, **settings)

    return decorate
