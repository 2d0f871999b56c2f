"""Types and options of the commands."""

import io
import json
import math
from pathlib import Path
from typing import Any

import click

COUNT = click.IntRange(1, 2**31)
DTYPE = click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True
)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class FiniteRange(click.FloatRange):
    """click's own range lets nan through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def encoding_name(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError as error:
        raise click.BadParameter(f"{name!r} is not a text encoding. Try cp1252, gb18030 or shift_jis.") from error
    return name


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise click.BadParameter(f"{text} is not a JSON object.")
    return value
