"""Types and options of the commands."""

import io
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import click

COUNT = click.IntRange(1, 2**31)
DTYPE = click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True
)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class OnceEach(click.Command):
    """click keeps only the last value of a repeated option. That may override a number, but not drop text."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            is_setting = isinstance(option.type, click.types.IntParamType | click.types.FloatParamType | click.Choice)
            if count > 1 and not (option.multiple or is_setting or getattr(option, "is_flag", False)):
                joined = ' To join columns, use --template "{a} {b}".' * (option.name == "input_column")
                raise click.UsageError(f"{option.opts[0]} is given {count} times, but takes one value.{joined}")
        return super().parse_args(ctx, args)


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
