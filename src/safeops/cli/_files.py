"""Rows from users' files: an input, then its references. Every cell stays text."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safeops.cli import _delimited, _json_rows, _parquet
from safeops.cli._columns import Rows
from safeops.cli._text_file import TextFile
from safeops.errors import InputError
from safeops.evaluation.internal import check_text, completion_of, is_chat

_READERS: dict[str, Callable[[TextFile, Sequence[str], int | None], Rows]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), _delimited.read),  # Excel saves "Unicode Text" as .txt.
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json_rows.read),
    ".parquet": lambda file, columns, limit: _parquet.read(file.path, columns, limit),
}


Cell = Callable[[str, Any], Any]
"""Checks a cell, given where it is, and returns its value."""


def read_table(
    path: Path,
    columns: Sequence[str],
    limit: int | None = None,
    encoding: str | None = None,
    kinds: Sequence[Cell] = (),
) -> list[list[Any]]:
    """A row for each of the table's. The first `columns` are of these `kinds`, or the input; references follow."""
    file = TextFile(path, encoding)
    if file.suffix not in _READERS:
        raise InputError(
            f"{path} has no known extension. Save it as one of {', '.join(_READERS)}, or use --inputs for plain lines."
        )
    rows = [
        _row([f"{path}, {where}: column {name!r}" for name in columns], cells, kinds)
        for where, cells in itertools.islice(_READERS[file.suffix](file, columns, limit), limit)
    ]
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def read_aligned(
    paths: Sequence[Path], limit: int | None = None, encoding: str | None = None, kinds: Sequence[Cell] = ()
) -> list[list[Any]]:
    """A row from line n of each file. A line that is blank in all of them gives [], which `limit` does not count."""
    files = [TextFile(path, encoding).lines() for path in paths]
    rows: list[list[Any]] = []
    count = 0
    for number, lines in enumerate(itertools.zip_longest(*files), 1):
        cells = [(line or "").rstrip() for line in lines]
        if any(cells) and None in lines:
            longer = next(place for place, cell in enumerate(cells) if cell)
            sizes = {lines.index(None): number - 1, longer: number + _count_to_last_text(files[longer])}
            stated = " but ".join(f"{paths[place]} has {sizes[place]} lines" for place in sorted(sizes))
            raise InputError(f"{stated}. They must be aligned.")
        rows.append(_row([f"{path}, line {number}" for path in paths], cells, kinds) if any(cells) else [])
        count += any(cells)
        if count == limit:
            break
    if not count:
        raise InputError(f"{paths[0]} has no rows.")
    return rows


def _count_to_last_text(lines: Iterator[str]) -> int:
    return max((number for number, line in enumerate(lines, 1) if line.strip()), default=0)


def _row(places: list[str], cells: list[Any], kinds: Sequence[Cell]) -> list[Any]:
    row = [kind(where, cell) for kind, where, cell in zip(kinds or [prompt], places, cells, strict=False)]
    for where, cell in list(zip(places, cells, strict=True))[len(row) :]:
        cell = completion_of(where, cell) if is_chat(cell) else cell
        row += [text(where, item) for item in (cell if isinstance(cell, list) and cell else [cell])]
    return row


def prompt(where: str, value: Any) -> Any:
    if not (isinstance(value, list) and value):
        return text(where, value)
    if not all(isinstance(message, dict) and "role" in message for message in value):
        raise InputError(f'{where} is a list, but not of chat messages. Give text, or a "role" and "content" in each.')
    return value


def text(where: str, value: Any) -> str:
    if not (found := text_or_empty(where, value)).strip():
        raise InputError(f"{where} is empty. Fill it in, or remove the row.")
    return found


def text_or_empty(where: str, value: Any) -> str:
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        value = ""
    if isinstance(value, list | dict | bytes):
        kind = {list: "a nested list", dict: "an object", bytes: "binary data"}[type(value)]
        raise InputError(f"{where} holds {kind}. Give text.")
    return check_text(where, json.dumps(value) if isinstance(value, bool) else str(value))


def prediction(where: str, value: Any) -> str:
    """A model may have written nothing."""
    return completion_of(where, value) if is_chat(value) else text_or_empty(where, value)


def field(where: str, value: Any) -> str:
    """Of a template, where a part such as a context may be missing from some rows."""
    if isinstance(value, list) and len(value) > 1:
        raise InputError(f"{where} holds a list of {len(value)}. Choose one by its number, as in {{answers.text.0}}.")
    return text_or_empty(where, value[0] if isinstance(value, list) and value else value)
