"""`safeops compare`."""

import json
from pathlib import Path

import click

from safeops.cli._options import OnceEach
from safeops.cli._printing import printable

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(cls=OnceEach)
@click.argument("a", type=_FOLDER)
@click.argument("b", type=_FOLDER)
@click.option("--metric", help="[default: each that both runs have]")
@click.option("--bootstrap", type=click.IntRange(1, 10**6), default=1000, show_default=True, help="Resamples.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=12345, show_default=True)
@click.option("--other-inputs", is_flag=True, help="The runs word their prompts differently.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare(a: Path, b: Path, metric: str | None, bootstrap: int, seed: int, other_inputs: bool, as_json: bool) -> None:
    """Test whether the scores in two --output-dir folders differ by more than chance."""
    from safeops.evaluation.internal import compare_all, finite

    results = compare_all(a, b, metric, bootstrap, seed, same_inputs=not other_inputs)
    if as_json:
        report = {
            result.metric: {name: finite(getattr(result, name)) for name in ("a", "b", "difference", "p_value")}
            | {"interval": list(map(finite, result.interval))}
            for result in results
        }
        click.echo(json.dumps(report, indent=2))
        return
    width = max(12, *(len(result.metric) for result in results))
    click.echo(f"{'':{width}}{'A':>10}{'B':>10}{'A - B':>10}  {'95% interval':22}p")
    for result in results:
        numbers = f"{result.a:10.4f}{result.b:10.4f}{result.difference:+10.4f}"
        interval = "[{:+.4f}, {:+.4f}]".format(*result.interval)
        click.echo(f"{printable(result.metric):{width}}{numbers}  {interval:22}{result.p_value:.4f}")
