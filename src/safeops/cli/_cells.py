"""What the file readers share: lines, and finding columns by name."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safeops.errors import InputError
from safeops.evaluation.internal import MAX_CHARACTERS

Rows = Iterator[tuple[str, list[Any]]]
"""Where each row is, and its wanted cells."""


def read_lines(path: Path) -> Iterator[str]:
    """Lines with their ends as \\n. One past the limit is refused before it is read whole."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 2), ""), 1):
                if len(line.rstrip("\n")) > MAX_CHARACTERS:
                    raise InputError(f"{path}, line {number} is over the limit of {MAX_CHARACTERS:,} characters a row.")
                if "\0" in line:
                    raise InputError(f"{path}, line {number} holds a NUL, as UTF-16 does. Save it as UTF-8 text.")
                yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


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
