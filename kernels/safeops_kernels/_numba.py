"""How the CPU kernels are compiled."""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize, sigutils

Array = Any


class _CheckedCode(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Stores a checksum with the machine code, which would crash the process if it were damaged or stale."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.folder = Path(function.__code__.co_filename).parent

    def _checksum(self, data: bytes) -> int:
        # Numba watches only a kernel's own file, and not those of the code that it inlines.
        return zlib.crc32(b"".join([data, *(path.read_bytes() for path in sorted(self.folder.glob("*.py")))]))

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        data = serialize.dumps(super().reduce(compiled))
        return self._checksum(data), data

    def rebuild(self, context: Any, stored: tuple[int, bytes]) -> Any:
        checksum, data = stored
        return super().rebuild(context, pickle.loads(data)) if checksum == self._checksum(data) else None


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache that cannot be read or written costs a compilation, and never the call."""

    _impl_class = _CheckedCode

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with contextlib.suppress(OSError):
                self.flush()  # Saving reads the index too.
            return None
        # Numba writes the index before the code, so after a failed write it can name another signature's file.
        fits = compiled is not None and compiled.signature.args == tuple(sigutils.normalize_signature(signature)[0])
        return compiled if fits else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Serial, without the GIL, and cached on disk. NaN and infinity keep their meaning under this flag."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(function, nogil=True, error_model="numpy", fastmath={"contract"}, **options)
        with contextlib.suppress(RuntimeError, OSError):  # No folder can be written, as in a read-only container.
            kernel._cache = _OptionalCache(function)
        return kernel

    return decorate
