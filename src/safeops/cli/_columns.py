"""Finding a table's columns by name."""

from collections.abc import Iterator, Sequence
from typing import Any

from safeops.errors import InputError

Rows = Iterator[tuple[str, list[Any]]]
"""Where each row is, and its wanted cells."""


def key(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", " ").casefold().split())


def find_columns(where: object, header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Each wanted column's place: by its exact name, or else ignoring case and spacing."""
    places = []
    for name in columns:
        found = [n for n, own in enumerate(header) if own == name] or [
            n for n, own in enumerate(header) if key(own) == key(name)
        ]
        if len(found) != 1:
            present = ", ".join(repr(own[:40]) for own in header[:50] if own.strip())
            raise InputError(
                f"{where} has {'several columns' if found else 'no column'} {name!r}. Its columns are {present}."
            )
        places += found
    return places
