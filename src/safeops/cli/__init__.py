"""The `safeops` command. Each subcommand has a file, and imports torch only when it runs."""

from typing import Any

import click

import safeops
from safeops.cli import _compare, _doctor, _eval, _memory, _run
from safeops.cli._printing import printable

__all__ = ["main"]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message())) from error  # Without the lines on usage.
        except (safeops.SafeOpsError, OSError) as error:
            # One line, unless the message holds a table.
            message = str(error) if "\n\n" in str(error) else str(error).replace("\n", " ")
            raise click.ClickException(printable(message)) from error


@click.group(cls=_Commands)
@click.version_option(safeops.__version__)
def main() -> None:
    """Evaluation in flat memory, and checks to run before and after a CUDA error."""


main.add_command(_eval.evaluate)
main.add_command(_compare.compare)
main.add_command(_memory.memory)
main.add_command(_doctor.doctor)
main.add_command(_run.run)
