"""A run's folder. Every write is an append or an atomic replacement, so a kill at any moment loses one batch."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

import safeops
from safeops.errors import InputError, UnsupportedError
from safeops.evaluation._options import Options
from safeops.evaluation.decode import _noise
from safeops.evaluation.metrics._scores import Scores, finite
from safeops.evaluation.run import _format_1, _identity

FORMAT_VERSION = 2
RUN, PREDICTIONS, LOSSES, RESULTS = "run.json", "predictions.jsonl", "losses.jsonl", "results.json"
SCORES, STATISTICS = "scores.jsonl", "statistics.json"

# JSON may hold these raw, but terminals obey them and some readers end a line at them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def _encode(value: object, indent: int | None = None) -> bytes:
    return (json.dumps(value, ensure_ascii=False, indent=indent, default=str).translate(_ESCAPES) + "\n").encode()


_ELSEWHERE = "Use a new folder; nothing in this one was changed."


class Folder:
    def __init__(self, path: str | os.PathLike[str], inputs: Sequence[Any]) -> None:
        """`inputs` has each row's text or messages, or None."""
        self.path, self.inputs = Path(path), inputs
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Pass a folder as output_dir.")
        self._run: dict[str, Any] = {}
        """What run.json holds, or will hold once a row is added."""
        self._format = FORMAT_VERSION

    @property
    def noise(self) -> str:
        """How the folder's first rows drew their random numbers, and so how the rest must."""
        return str(self._run["noise"])

    @contextlib.contextmanager
    def claimed(self, run: _identity.Run) -> Iterator[None]:
        """Hold the folder for this run: a new one, or one that the same run began."""
        self._require_ours(run)  # Before the lock file is made, so that a refusal leaves no trace.
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or use another folder.") from error
        try:
            stored = self._require_ours(run)
            self._format = stored.pop("format_version", FORMAT_VERSION)
            self._run = stored if stored and self._format > 1 else run.record | {"has_format_1_rows": bool(stored)}
            if stored:
                self._run["noise"] = stored.get("noise", _noise.GENERATORS)
            else:
                self.write(RUN, self._run)
            yield
        finally:
            lock.release()

    def _require_ours(self, run: _identity.Run) -> dict[str, Any]:
        """What run.json holds, if the run has begun."""
        if not (self.path / RUN).exists():
            if taken := [
                name for name in (PREDICTIONS, LOSSES, RESULTS, SCORES, STATISTICS) if (self.path / name).exists()
            ]:
                raise InputError(f"{self.path} holds {taken[0]} but no {RUN} that says what made it.\n{_ELSEWHERE}")
            return {}
        try:
            stored: dict[str, Any] = json.loads((self.path / RUN).read_bytes())
            if (version := stored["format_version"]) not in (1, FORMAT_VERSION):
                raise UnsupportedError(
                    f"{self.path} has format version {version!r}, and this safeops reads up to {FORMAT_VERSION}.\n"
                    "Upgrade safeops, or use a new folder."
                )
            if stored.get("noise", _noise.GENERATORS) not in _noise.SCHEMES:
                raise UnsupportedError(
                    f"{self.path} was sampled in a way that is unknown here.\nUpgrade safeops, or use a new folder."
                )
            other = _format_1.differences(run, stored) if version == 1 else run.differences(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.path / RUN} is not a safeops run file.\n{_ELSEWHERE}") from error
        if other == ["generation options"] and _lacks_end_of_turn(run.options, stored["generation_options"]):
            raise InputError(
                f"The rows in {self.path} were not stopped at the chat template's end of turn.\nUse a new folder, or "
                f"go on as they were made with eos_token_id={stored['generation_options'].get('eos_token_id')}."
            )
        if other:
            raise InputError(f"{self.path} was made with other {' and '.join(other)}.\n{_ELSEWHERE}")
        return stored

    def read(self, name: str, fields: dict[str, type]) -> Iterator[dict[str, Any]]:
        """The whole lines of a log. A torn last line is cut off; a damaged one is passed over and redone."""
        fields = {"index": int, **fields}
        with contextlib.suppress(FileNotFoundError), open(self.path / name, "rb+") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    file.truncate(file.tell() - len(line))
                    return
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in fields.items()):
                    if not self._is_ours(record):
                        raise InputError(f"Line {number} of {self.path / name} is from another run.\n{_ELSEWHERE}")
                    yield record

    def _is_ours(self, record: dict[str, Any]) -> bool:
        if not 0 <= record["index"] < len(self.inputs):
            return False
        if "run" in record:
            return bool(record["run"] == self._run["run"])
        if not self._run.get("has_format_1_rows"):
            return False
        # Such a row has only its input to show. The same prompt may have been given with or without a prefix.
        old, new = record.get("input"), json.loads(_encode(self.inputs[record["index"]]))
        return (
            old is None
            or old == new
            or (isinstance(old, str) and isinstance(new, str) and (old.endswith(new) or new.endswith(old)))
        )

    def append(self, name: str, records: dict[int, dict[str, Any]]) -> None:
        if self._format != FORMAT_VERSION:  # From here on, what format 1 did not record is held to this run's.
            self.write(RUN, self._run)
            self._format = FORMAT_VERSION
        lines = (
            {
                "index": row,
                **({"input": self.inputs[row]} if name == PREDICTIONS else {}),
                **record,
                "run": self._run["run"],
            }
            for row, record in records.items()
        )
        _store(self.path / name, "ab", b"".join(map(_encode, lines)))

    def write(self, name: str, content: dict[str, Any], indent: int | None = 2) -> None:
        self._replace(name, _encode({"format_version": FORMAT_VERSION, **content}, indent))

    def _replace(self, name: str, data: bytes) -> None:
        draft = self.path / f".{name}.new"
        _store(draft, "wb", data)
        draft.replace(self.path / name)

    def require_only_scores(self) -> None:
        """For text that was made elsewhere: the folder may hold an earlier call's scores, and nothing else of ours."""
        names = (RUN, PREDICTIONS) if (self.path / STATISTICS).exists() else (RUN, PREDICTIONS, RESULTS, SCORES)
        if taken := [name for name in names if (self.path / name).exists()]:
            raise InputError(f"{self.path} holds {taken[0]} from another run.\n{_ELSEWHERE}")

    def write_scores(self, result: Scores, settings: dict[str, Any], **columns: Sequence[Any]) -> None:
        """The files of a finished call. `columns` go beside each row's scores."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.write(STATISTICS, result.statistics, indent=None)
        lines = (
            {"index": row, "input": text}
            | {name: values[row] for name, values in columns.items() if values}
            | {"scores": {name: finite(values[row]) for name, values in result.row_scores.items()}}
            for row, text in enumerate(self.inputs)
        )
        self._replace(SCORES, b"".join(map(_encode, lines)))
        self.write(RESULTS, {**result.summary(), "settings": settings, "versions": _versions()})


def _versions() -> dict[str, str]:
    """Of the installed packages that a score can depend on."""
    found = {"safeops": safeops.__version__}
    for name in ("torch", "transformers", "sacrebleu", "jiwer"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _lacks_end_of_turn(options: Options, stored: dict[str, Any]) -> bool:
    return options.end_of_turn is not None and stored.get("eos_token_id") != options.eos


def _store(path: Path, mode: str, data: bytes) -> None:
    with open(path, mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
