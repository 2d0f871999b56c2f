"""The rows of `safeops eval`, from the files and columns that its flags name."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from safeops.cli._template import Template


@dataclass(frozen=True)
class Rows:
    inputs: list[Any] | None
    predictions: list[str] | None
    media: list[str] | None
    references: list[list[str]] | None
    lines: list[bool]
    """For each line of the files, whether it is a row. The others are blank."""


@dataclass(frozen=True, kw_only=True)
class Flags:
    data: Path | None
    input_column: str | None
    template: Template | None
    audio_column: str | None
    image_column: str | None
    reference_column: tuple[str, ...]
    predictions: str | None
    inputs: Path | None
    references: tuple[Path, ...]
    more_references: tuple[Path, ...]
    encoding: str | None
    limit: int | None

    def __post_init__(self) -> None:
        columns = self.input_column or self.template or self.media_column
        from_table = self.data and (columns or self.predictions) and not (self.inputs or self.references)
        from_lines = (self.inputs or self.predictions) and not (self.data or columns or self.reference_column)
        if not (from_table or from_lines) or (self.more_references and not self.references):
            raise click.UsageError(
                "Pass either --data with --input-column and --reference-column, or --inputs and --references."
            )
        if self.input_column and self.template:
            raise click.UsageError("Pass --input-column or --template, not both.")
        if sum(map(bool, (self.audio_column, self.image_column, self.predictions))) > 1:
            raise click.UsageError("Pass only one of --audio-column, --image-column and --predictions.")

    @property
    def media_column(self) -> str | None:
        return self.audio_column or self.image_column

    def read(self) -> Rows:
        from safeops.cli import _files

        prompts = self.template.fields if self.template else [self.input_column or self.inputs]
        roles: list[tuple[list[Any], _files.Cell]] = [
            (prompts, _files.field if self.template else _files.text if self.media_column else _files.prompt),
            ([self.predictions], _files.prediction),
            ([self.media_column], _files.text),
        ]
        roles = [([name for name in names if name], kind) for names, kind in roles]
        names, kinds = zip(*((name, kind) for names, kind in roles for name in names), strict=True)
        if self.data:
            lines = _files.read_table(self.data, [*names, *self.reference_column], self.limit, self.encoding, kinds)
        else:
            paths = [*map(Path, names), *self.references, *self.more_references]
            lines = _files.read_aligned(paths, self.limit, self.encoding, kinds)
        bounds = [0, *itertools.accumulate(len(names) for names, _ in roles), None]
        fields, predictions, media, references = (
            [row[a:b] for row in lines if row] for a, b in itertools.pairwise(bounds)
        )
        return Rows(
            list(map(self.template.fill, fields)) if self.template else _single(fields),
            _single(predictions),
            _single(media),
            references if references[0] else None,
            list(map(bool, lines)),
        )


def _single(cells: list[list[Any]]) -> list[Any] | None:
    return [row[0] for row in cells] if cells[0] else None
