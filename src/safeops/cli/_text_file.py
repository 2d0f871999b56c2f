"""A user's file as text."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from safeops.errors import InputError
from safeops.evaluation.internal import MAX_CHARACTERS

BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        """The extension that tells the format: the one before any .gz."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with gzip.open(self.path) if self.path.suffix.lower() == ".gz" else open(self.path, "rb") as data:
                # The standard library's reader of byte-order marks, which has nothing to do with JSON's syntax.
                encoding = self.encoding or json.detect_encoding(data.peek(4)[:4])
                yield io.TextIOWrapper(data, encoding)
        except UnicodeError as error:
            raise InputError(
                f"{self} is not {encoding.upper().removesuffix('-SIG')} text. "
                "Name its encoding, as in --encoding cp1252, or save it as UTF-8."
            ) from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self} is not a whole gzip file: {error}.") from error

    def lines(self) -> Iterator[str]:
        """Lines with their ends as \\n. One past the limit is refused before it is read whole."""
        with self.open() as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 2), ""), 1):
                if len(line.rstrip("\n")) > MAX_CHARACTERS:
                    raise InputError(f"{self}, line {number} is over the limit of {MAX_CHARACTERS:,} characters a row.")
                if "\0" in line:
                    raise InputError(f"{self}, line {number} holds a NUL character. Remove it, or check --encoding.")
                yield line.removeprefix(BYTE_ORDER_MARK)  # Files that were joined have one each.
