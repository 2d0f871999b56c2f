"""CSV and TSV as people save them."""

import contextlib
import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from safeops.cli._columns import Rows, find_columns, key
from safeops.cli._text_file import TextFile
from safeops.errors import InputError
from safeops.evaluation.internal import MAX_CHARACTERS

HEAD = 50
"""The first lines of a file, from which its header, delimiter and row width are told."""


class _Header(NamedTuple):
    first_line: int
    last_line: int
    delimiter: str
    cells: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, and so is no part of a cell."""

    @property
    def names(self) -> list[str]:
        return [name for name in map(key, self.cells) if name]

    def reader(self, lines: Iterable[str], quoting: Any) -> Any:
        below = itertools.islice(lines, self.last_line, None)
        return csv.reader(
            below, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.is_spaced, strict=True
        )


def read(file: TextFile, columns: Sequence[str], limit: int | None) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head = list(itertools.islice(file.lines(), HEAD))
    if (header := _header(file, head, columns)) is None:
        return
    places, names = find_columns(file, header.cells, columns), set(header.names)
    quoting = _quoting(file, header, limit)
    width = _row_width(header, head, quoting)
    for number, cells in _records(file, header, quoting):
        if {key(cell) for cell in cells} - {""} == names:
            raise InputError(f"{file}, line {number} repeats the header. Remove it.")
        if _filled(cells) > len(header.cells) or not _is_whole(cells, header, width, max(places) + 1):
            raise InputError(f"{file}, line {number} has {_ragged(len(cells), header, width)}")
        yield f"line {number}", [cells[place] for place in places]


def _is_whole(cells: list[str], header: _Header, width: int, wanted: int) -> bool:
    """Whether the first `wanted` cells are surely all of their columns' text. A short row may have lost any cell."""
    if len(cells) > width:  # A tab at the end is no text, but a comma may be, as in "Dear Sir,".
        return header.delimiter == "\t" and _filled(cells) <= wanted
    return len(cells) == width or (len(cells) == _filled(cells) == _filled(header.cells) and width <= len(header.cells))


def _ragged(count: int, header: _Header, width: int) -> str:
    others = f"other rows have {width}" if count == len(header.cells) else f"the header has {len(header.cells)}"
    if count < width:
        return f"{count} cells but {others}. Put a {header.delimiter!r} between all cells, empty ones too."
    return f"{count} cells but {others}. Put quotes around a cell that holds {header.delimiter!r}, or remove that."


def _filled(cells: list[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _header(file: TextFile, head: list[str], columns: Sequence[str]) -> _Header | None:
    """The first row with the most of the wanted names, under the delimiter that fills most of its cells."""

    def matches(header: _Header) -> int:
        return sum(key(name) in header.names for name in columns)

    delimiters = ",;\t|" if file.suffix == ".csv" else "\t,;|"
    found = [row for line in range(len(head)) for mark in delimiters if (row := _row_at(head, line, mark)).names]
    if not found:
        return None
    best = max(
        found, key=lambda row: (matches(row), len(row.names) > 1, -row.first_line, len(row.names), len(row.cells))
    )
    rival = next(row for row in found if matches(row) == matches(best))
    if matches(best) and rival.first_line < best.first_line:
        raise InputError(
            f"{file}: line {rival.first_line} and line {best.first_line} could each be the header. Remove any title."
        )
    return best


def _row_at(head: list[str], skipped: int, delimiter: str) -> _Header:
    reader = csv.reader(head[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:  # A stray quote in a title must not swallow the lines below it.
        reader = csv.reader([head[skipped]], delimiter=delimiter, skipinitialspace=True)
        cells = next(reader)
    text = "".join(head[skipped : skipped + reader.line_num])
    is_spaced = text.count(delimiter) == text.count(f"{delimiter} ") > 0
    return _Header(skipped + 1, skipped + reader.line_num, delimiter, cells, is_spaced)


def _row_width(header: _Header, head: list[str], quoting: Any) -> int:
    """The cells of a usual row. Some programs end every row, or the header alone, with a delimiter."""
    named, votes = _filled(header.cells), Counter([len(header.cells)])
    with contextlib.suppress(csv.Error):  # The head may end inside a quoted cell.
        for cells in header.reader(head, quoting):
            votes[len(cells)] += len(cells) >= named and 0 < _filled(cells) <= len(header.cells)
    width = max(votes, key=lambda width: (votes[width], -width))
    # Where only some rows end so, the delimiter may be their text.
    return min(width, len(header.cells)) if votes[len(header.cells)] > 1 else width


def _quoting(file: TextFile, header: _Header, limit: int | None) -> Any:
    """Spreadsheets quote cells in a TSV file; corpora do not, and their quotes are text."""
    if header.delimiter != "\t":
        return csv.QUOTE_MINIMAL
    wanted = itertools.islice(_records(file, header, csv.QUOTE_NONE), limit)
    if not any(cell.startswith('"') for _, cells in wanted for cell in cells):
        return csv.QUOTE_NONE  # Both readings agree on these rows, so the rest of the file need not be read.
    overrun = None
    try:
        for number, cells in _records(file, header, csv.QUOTE_MINIMAL):
            if any("\n" in cell and ("\t" in cell or len(header.cells) == 1) for cell in cells):
                overrun = overrun or number
    except InputError:
        return csv.QUOTE_NONE
    if overrun:
        raise InputError(f"{file}, line {overrun} opens a quote that runs over other rows. Save it as CSV.")
    return csv.QUOTE_MINIMAL


def _records(file: TextFile, header: _Header, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, with the line on which each starts."""
    reader, start = header.reader(file.lines(), quoting), header.last_line + 1
    try:
        for cells in reader:
            if _filled(cells):
                yield start, cells
            start = header.last_line + reader.line_num + 1
    except csv.Error as error:
        problem = (
            f"a cell over the limit of {MAX_CHARACTERS:,} characters" if "limit" in str(error) else "a stray quote"
        )
        raise InputError(
            f"{file}, line {start} has {problem}. Check that its quotes are closed and doubled."
        ) from error
