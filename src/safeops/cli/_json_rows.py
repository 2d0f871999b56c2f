"""JSON and JSON Lines."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from safeops.cli._columns import Rows, find_columns, inner, key, outer_names
from safeops.cli._text_file import BYTE_ORDER_MARK, TextFile
from safeops.errors import InputError

MAX_DOCUMENT = 2**28
"""Characters in a JSON file that is one document, which has to be parsed whole."""


class _Decimal(float):
    """A number to a chat template, and as a cell the text that was written, such as 1.50."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read(file: TextFile, columns: Sequence[str], limit: int | None) -> Rows:
    """Either kind under either extension: `datasets` saves JSON Lines as .json, and people do the reverse."""
    with file.open() as stream:
        lines = iter(lambda: stream.readline(MAX_DOCUMENT), "")
        filled = filter(None, (line.removeprefix(BYTE_ORDER_MARK).strip() for line in lines))
        ends = [line[0] + line[-1] for line in itertools.islice(filled, 2)]
    is_list = "".join(ends).startswith("[")
    if ends in (["{}", "{}"], ["[]", "[]"]) or not (is_list or file.suffix == ".json"):
        return _cells(file, _lines(file), columns)
    return _cells(file, _document(file, columns), columns)


def _lines(file: TextFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield f"line {number}", _parse(f"{file}, line {number}", line.rstrip("\n"))


def _document(file: TextFile, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """A list of objects, an object that holds one, or an object of columns."""
    with file.open() as stream:
        text = stream.read(MAX_DOCUMENT + 1).removeprefix(BYTE_ORDER_MARK)
    if len(text) > MAX_DOCUMENT:
        raise InputError(f"{file} is over the limit of 256 MiB for one JSON document. Save it as JSON Lines (.jsonl).")
    data = _parse(file, text) if text.strip() else []
    if isinstance(data, dict):
        data = _rows_of_object(file, data, columns)
    if not isinstance(data, list):
        raise InputError(f"{file} holds no rows. Give a list of objects.")
    return ((f"record {number}", record) for number, record in enumerate(data, 1))


def _parse(where: object, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError("an object has a repeated key")
        return record

    try:
        return json.loads(text, parse_float=_Decimal, parse_constant=lambda name: None, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        reason = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise InputError(f"{where} is not valid JSON: {reason}.") from error


def _cells(file: TextFile, records: Iterator[tuple[str, Any]], columns: Sequence[str]) -> Rows:
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{file}, {where} is not an object. Give each row as an object of named cells.")
        at, values, outer = f"{file}, {where}", list(record.values()), outer_names(list(record), columns)
        cells = [values[place] for place in find_columns(at, list(record), outer)]
        yield where, [inner(at, *column) for column in zip(columns, outer, cells, strict=True)]


def _rows_of_object(file: TextFile, data: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    columns = outer_names(list(data), columns)
    lists = [value for value in data.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and key(columns[0]) not in map(key, data):
        return lists[0]
    wanted = [list(data.values())[place] for place in find_columns(file, list(data), columns)]
    if all(isinstance(column, dict) and column.keys() == wanted[0].keys() for column in wanted):  # As pandas saves.
        wanted = [[column[row] for row in wanted[0]] for column in wanted]
    if not all(isinstance(column, list) for column in wanted) or any(isinstance(part, dict) for part in wanted[0][:1]):
        return [data]  # One row, whose input is text or a list of messages.
    if len(set(map(len, wanted))) > 1:
        raise InputError(
            f"{file} has columns of {' and '.join(str(len(part)) for part in wanted)} rows. They must be aligned."
        )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*wanted, strict=True)]
