"""A run's folder. Every write is an append or an atomic replacement, so a kill at any moment loses one batch."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from safeops.errors import InputError, UnsupportedError

FORMAT_VERSION = 1
RUN, PREDICTIONS, LOSSES, RESULTS = "run.json", "predictions.jsonl", "losses.jsonl", "results.json"

# JSON may hold these raw, but terminals obey them and some readers end a line at them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def _encode(value: object, indent: int | None = None) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=indent).translate(_ESCAPES) + "\n").encode()


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this run: a new one, or one that the same run began."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Pass a folder as output_dir.")
        self._require_ours(identity)  # Before the lock file is made, so that a refusal leaves no trace.
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or use another folder.") from error
        try:
            if not self._require_ours(identity):
                self.write(RUN, identity)
            yield
        finally:
            lock.release()

    def _require_ours(self, identity: dict[str, Any]) -> bool:
        """Whether the run has begun."""
        elsewhere = "Use a new folder; nothing in this one was changed."
        if not (self.path / RUN).exists():
            if taken := [name for name in (PREDICTIONS, LOSSES, RESULTS) if (self.path / name).exists()]:
                raise InputError(f"{self.path} holds {taken[0]} but no {RUN} that says what made it.\n{elsewhere}")
            return False
        try:
            stored = json.loads((self.path / RUN).read_bytes())
            stored_version = stored["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / RUN} is not a safeops run file.\n{elsewhere}") from error
        if stored_version != FORMAT_VERSION:
            raise UnsupportedError(
                f"{self.path} has format version {stored_version!r}, and this safeops reads {FORMAT_VERSION}.\n"
                "Upgrade safeops, or use a new folder."
            )
        if other := [name.replace("_", " ") for name, value in identity.items() if stored.get(name) != value]:
            raise InputError(f"{self.path} was made with other {' and '.join(other)}.\n{elsewhere}")
        return True

    def read(self, name: str, fields: dict[str, type]) -> Iterator[dict[str, Any]]:
        """The whole lines of a log. A torn last line is cut off; a damaged one is passed over and redone."""
        with contextlib.suppress(FileNotFoundError), open(self.path / name, "rb+") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                    return
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in fields.items()):
                    yield record

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        _store(self.path / name, "ab", b"".join(map(_encode, records)))

    def write(self, name: str, content: dict[str, Any]) -> None:
        draft = self.path / f".{name}.new"
        _store(draft, "wb", _encode({"format_version": FORMAT_VERSION, **content}, indent=2))
        draft.replace(self.path / name)


def _store(path: Path, mode: str, data: bytes) -> None:
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
