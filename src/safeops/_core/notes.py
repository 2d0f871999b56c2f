"""A note on every error of a type, written only if the error is printed."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any


class _Notes:
    """Stands for `__notes__` until an error has its list. A handler that only catches and retries never reads it."""

    def __init__(self, write: Callable[[BaseException], str]) -> None:
        self._write = write

    def __get__(self, error: BaseException | None, kind: type) -> list[str]:
        if error is None or error.__traceback__ is None:
            raise AttributeError("__notes__")
        notes = vars(error)["__notes__"] = []
        try:
            notes.append(self._write(error))
        except Exception as failure:  # The program's error matters more than ours.
            notes.append(f"safeops could not explain this error: {failure!r}")
        return notes


def add_lazy_note(kind: Any, write: Callable[[BaseException], str]) -> None:
    kind.__notes__ = _Notes(write)
    if sys.version_info < (3, 11):  # Its tracebacks show no notes.
        show = sys.excepthook

        def show_with_notes(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            show(cls, error, trace)
            if isinstance(error, kind):
                print(*getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)

        sys.excepthook = show_with_notes
