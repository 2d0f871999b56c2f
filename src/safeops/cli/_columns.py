"""Finding a table's columns by name."""

import functools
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
        found = [n for n, title in enumerate(header) if title == name] or [
            n for n, title in enumerate(header) if key(title) == key(name)
        ]
        if len(found) != 1:
            present = ", ".join(repr(title[:40]) for title in header[:50] if title.strip())
            raise InputError(
                f"{where} has {'several columns' if found else 'no column'} {name!r}. Its columns are {present}."
            )
        places += found
    return places


def outer_names(header: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Each name, or where a dotted one such as answers.text is no column, its longest start that is."""
    known = set(map(key, header))
    starts = ([name.rsplit(".", count)[0] for count in range(name.count(".") + 1)] for name in columns)
    return [next((start for start in names if key(start) in known), names[0]) for names in starts]


def inner(where: object, name: str, outer: str, cell: Any) -> Any:
    """The part of column `outer`'s cell that `name` stands for. Of a list it takes a number, or each item's field."""

    def field(value: Any, step: str) -> Any:
        if isinstance(value, dict):
            return list(value.values())[find_columns(f"{where}: column {outer!r}", list(value), [step])[0]]
        if isinstance(value, list) and not step.isdecimal():
            return [field(item, step) for item in value]
        if isinstance(value, list) and int(step) < len(value):
            return value[int(step)]
        raise InputError(f"{where}: column {outer!r} has nothing at {name!r}.")

    return functools.reduce(field, name[len(outer) :].split(".")[1:], cell)
