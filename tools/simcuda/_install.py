"""Puts the simulator into torch and Triton as they are imported, so that a process that needs neither pays nothing."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from tools.simcuda import _native


@contextlib.contextmanager
def _around_torch() -> Iterator[None]:
    _native.load()  # torch asks only once whether it has CUDA, and does so during its import.
    yield
    from tools.simcuda import _comm, _cuda, _flash, _matmul, _operators, _sdpa

    for part in (_operators, _cuda, _matmul, _sdpa, _flash, _comm):
        part.install()


@contextlib.contextmanager
def _around_triton() -> Iterator[None]:
    yield
    from tools.simcuda import _triton

    _triton.install()


_AROUND = {"torch": _around_torch, "triton": _around_triton}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _AROUND else None
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _AROUND[name]()(spec.loader.exec_module)
        return spec


def when_imported() -> None:
    sys.meta_path.insert(0, _Finder())
