"""Types and options that several commands take."""

from pathlib import Path

import click

COUNT = click.IntRange(1, 2**31)
DTYPE = click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True
)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
