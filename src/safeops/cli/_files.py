"""Rows from users' files. Every cell stays text."""

import glob
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from safeops.cli import _delimited
from safeops.cli._cells import Rows, find_columns, key, read_lines
from safeops.errors import InputError
from safeops.evaluation.internal import check_text, require_package

MAX_JSON_BYTES = 2**28


def read_table(path: Path, columns: Sequence[str], limit: int | None) -> list[list[Any]]:
    """The wanted cells of each row."""
    readers = {
        ".csv": _delimited.read,
        ".tsv": _delimited.read,
        ".tab": _delimited.read,
        ".json": _json,
        ".jsonl": _json_lines,
    }
    readers |= {".ndjson": _json_lines, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise InputError(
            f"{path} has no known extension. Use one of {', '.join(readers)}, or --inputs for plain lines."
        )
    rows = readers[path.suffix.lower()](path, columns)
    return _checked(path, rows, [f"column {name!r}" for name in columns], limit)


def read_aligned(paths: Sequence[Path], limit: int | None) -> list[list[Any]]:
    """Line n of each file. A line that is blank in all of them is no row."""
    files = [[line.rstrip() for line in read_lines(path)] for path in paths]
    for path, lines in zip(paths, files, strict=True):
        while lines and not lines[-1].strip():
            lines.pop()
        if len(lines) != len(files[0]):
            raise InputError(f"{paths[0]} has {len(files[0])} lines but {path} has {len(lines)}. They must be aligned.")
    numbered = enumerate(zip(*files, strict=True), 1)
    rows = ((f"line {number}", list(cells)) for number, cells in numbered if "".join(cells).strip())
    return _checked(paths[0], rows, list(map(str, paths)), limit)


def _checked(path: Path, rows: Rows, names: list[str], limit: int | None) -> list[list[Any]]:
    table = [
        [
            _cell(f"{path}, {where}: {name}", cell, is_input=not n)
            for n, (name, cell) in enumerate(zip(names, cells, strict=True))
        ]
        for where, cells in itertools.islice(rows, limit)
    ]
    if not table:
        raise InputError(f"{path} has no rows.")
    return table


def _cell(where: str, value: Any, is_input: bool) -> Any:
    if isinstance(value, list) and value:  # Chat messages, or several references.
        return value if is_input else [_cell(where, own, is_input) for own in value]
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError(f"{where} is empty. Fill it in, or remove the row.")
    if isinstance(value, bool):
        return json.dumps(value)
    return check_text(where, value if isinstance(value, dict | bytes) else str(value))


def _parse(where: object, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise InputError(f"{where} has an object with a repeated key. Keep one of its values.")
        return record

    try:
        return json.loads(
            text, parse_int=str, parse_float=str, parse_constant=lambda name: None, object_pairs_hook=unique
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error


def _from_objects(path: Path, records: Iterator[tuple[str, Any]], columns: Sequence[str]) -> Rows:
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {where} is not an object. Give each row as an object of named cells.")
        values = list(record.values())
        yield where, [values[place] for place in find_columns(f"{path}, {where}", list(record), columns)]


def _json_lines(path: Path, columns: Sequence[str]) -> Rows:
    lines = ((f"line {number}", line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    return _from_objects(path, ((where, _parse(f"{path}, {where}", line)) for where, line in lines), columns)


def _json(path: Path, columns: Sequence[str]) -> Rows:
    """A list of objects, an object that holds one, an object of columns, or JSON Lines as `datasets` saves it."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over the limit of 256 MiB for one JSON document. Save it as JSON Lines (.jsonl).")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = text.strip().split("\n", 2)[:2]
    if (
        all((line.startswith("{") and line.rstrip().endswith("}")) or not line.strip() for line in lines)
        and len(lines) > 1
    ):
        return _json_lines(path, columns)
    data = _parse(path, text) if text.strip() else []
    if isinstance(data, dict):
        data = _rows_of_object(path, data, columns)
    if not isinstance(data, list):
        raise InputError(f"{path} holds no rows. Give a list of objects.")
    return _from_objects(path, ((f"record {number}", record) for number, record in enumerate(data, 1)), columns)


def _rows_of_object(path: Path, data: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    lists = [value for value in data.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and key(columns[0]) not in map(key, data):
        return lists[0]
    wanted = [list(data.values())[place] for place in find_columns(path, list(data), columns)]
    if all(isinstance(column, dict) and column.keys() == wanted[0].keys() for column in wanted):  # As pandas saves.
        wanted = [[column[row] for row in wanted[0]] for column in wanted]
    if not all(isinstance(column, list) for column in wanted):
        return [data]
    if len(set(map(len, wanted))) > 1:
        raise InputError(
            f"{path} has columns of {' and '.join(str(len(own)) for own in wanted)} rows. They must be aligned."
        )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*wanted, strict=True)]


def _parquet(path: Path, columns: Sequence[str]) -> Rows:
    require_package("duckdb", f"Reading {path} as Parquet")
    import duckdb

    try:
        with duckdb.connect() as connection:
            table = connection.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
            wanted = table.project(", ".join(f"#{place + 1}" for place in find_columns(path, table.columns, columns)))
            for number, cells in enumerate(wanted.fetchall(), 1):
                yield f"row {number}", list(cells)
    except duckdb.Error as error:
        raise InputError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from error
