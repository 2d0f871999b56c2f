"""CSV and TSV as people save them."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safeops.cli._cells import Rows, find_columns, key, read_lines
from safeops.errors import InputError
from safeops.evaluation.internal import MAX_CHARACTERS

HEADER_SEARCH = 50
"""Lines in which a header is looked for, below any title."""


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, and so is no part of a cell."""
    matches: int
    filled: int


def read(path: Path, columns: Sequence[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if (header := _header(path, columns)) is None:
        return
    places, width = find_columns(path, header.cells, columns), len(header.cells)
    for number, cells in _records(path, header, _quoting(path, header)):
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"{path}, line {number} has {len(cells)} cells but the header has {width}. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        if list(map(key, cells)) == list(map(key, header.cells)):
            raise InputError(f"{path}, line {number} repeats the header. Remove it.")
        yield f"line {number}", [cells[place] if place < len(cells) else None for place in places]


def _header(path: Path, columns: Sequence[str]) -> _Header | None:
    """The first line with the most of the wanted names, under the delimiter that fills most of its cells."""
    found = []
    for number, line in enumerate(itertools.islice(read_lines(path), HEADER_SEARCH), 1):
        for delimiter in ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            is_spaced = line.count(delimiter) == line.count(f"{delimiter} ") > 0
            matches = sum(key(name) in map(key, cells) for name in columns)
            if filled := sum(bool(cell.strip()) for cell in cells):
                found.append(_Header(number, delimiter, cells, is_spaced, matches, filled))
    if not found:
        return None
    best = max(found, key=lambda own: (own.matches, own.filled > 1, -own.line, own.filled, len(own.cells)))
    if best.matches and (rival := next(own for own in found if own.matches == best.matches)).line < best.line:
        raise InputError(f"{path}: line {rival.line} and line {best.line} could each be the header. Remove any title.")
    return best


def _quoting(path: Path, header: _Header) -> Any:
    """Spreadsheets quote cells in a TSV file; corpora do not, and their quotes are text."""
    if header.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    try:
        records = list(_records(path, header, csv.QUOTE_MINIMAL))
    except InputError:
        return csv.QUOTE_NONE
    for number, cells in records:
        if any("\n" in cell and ("\t" in cell or len(header.cells) == 1) for cell in cells):
            raise InputError(f"{path}, line {number} opens a quote that runs over other rows. Save it as CSV.")
    return csv.QUOTE_MINIMAL


def _records(path: Path, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, with the line on which each starts."""
    lines, start = itertools.islice(read_lines(path), header.line, None), header.line + 1
    reader = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.is_spaced, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        problem = (
            f"a cell over the limit of {MAX_CHARACTERS:,} characters" if "limit" in str(error) else "a stray quote"
        )
        raise InputError(
            f"{path}, line {start} has {problem}. Check that its quotes are closed and doubled."
        ) from error
