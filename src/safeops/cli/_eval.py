"""`safeops eval`."""

import json
import os
from pathlib import Path
from typing import Any

import click

import safeops
from safeops.cli._options import COUNT, DTYPE, FILE
from safeops.cli._printing import printable


@click.command("eval")
@click.option("--model", required=True, help="A transformers model: its name or its folder.")
@click.option("--tokenizer", help="A name or a folder, if the model has no tokenizer of its own.")
@click.option("--data", type=FILE, help="A CSV, TSV, JSON, JSON Lines or Parquet file.")
@click.option("--input-column", help="The column of --data that holds the inputs.")
@click.option("--reference-column", multiple=True, help="A column of references. May be repeated.")
@click.option("--inputs", type=FILE, help="Instead of --data: a file with an input on each line.")
@click.option("--references", type=FILE, multiple=True, help="Files with a reference on each line.")
@click.argument("more_references", type=FILE, nargs=-1, metavar="")
@click.option("--prefix", default="", help="Put before each input.")
@click.option("--metrics", help="Names, separated by commas.  [default: bleu,chrf]")
@click.option("--output-dir", type=click.Path(path_type=Path), help="Record rows here; the same command resumes.")
@click.option("--limit", type=COUNT, help="Use only the first rows.")
@click.option("--bootstrap", type=click.IntRange(0, 10**6), default=0, help="Resamples for 95% intervals.")
@click.option("--truncation", "--truncate", is_flag=True, help="Cut inputs that are too long for the model.")
@click.option("--max-input-tokens", type=COUNT, help="What is too long, in place of the model's own limit.")
@click.option("--token-budget", type=COUNT, help="Tokens in a batch; changes speed and memory only.")
@click.option("--max-new-tokens", type=COUNT)
@click.option("--min-new-tokens", type=click.IntRange(0))
@click.option("--num-beams", type=COUNT)
@click.option("--length-penalty", type=float)
@click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True))
@click.option("--no-repeat-ngram-size", type=click.IntRange(0))
@click.option("--do-sample/--no-sample", default=None)
@click.option("--temperature", type=click.FloatRange(0, min_open=True))
@click.option("--top-k", type=click.IntRange(0))
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")
@DTYPE
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
def evaluate(
    model: str,
    tokenizer: str | None,
    data: Path | None,
    input_column: str | None,
    reference_column: tuple[str, ...],
    inputs: Path | None,
    references: tuple[Path, ...],
    more_references: tuple[Path, ...],
    limit: int | None,
    device: str | None,
    dtype: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate for each row of a file, and score the text. With no references, print the predictions."""
    from_table = data and input_column and not (inputs or references)
    from_lines = inputs and not (data or input_column or reference_column)
    if not (from_table or from_lines) or (more_references and not references):
        raise click.UsageError(
            "Pass either --data with --input-column and --reference-column, or --inputs and --references."
        )
    from safeops import evaluation
    from safeops.cli._files import read_aligned, read_table
    from safeops.cli._load import load as load_model
    from safeops.evaluation.internal import resolve_metrics

    if options["metrics"] is not None and resolve_metrics(options["metrics"]) and not (references or reference_column):
        raise safeops.InputError("--metrics needs references. Pass --reference-column or --references.")
    if data and input_column:
        rows = read_table(data, [input_column, *reference_column], limit)
    else:
        rows = read_aligned([path for path in (inputs, *references, *more_references) if path], limit)
    answers = [[text for cell in cells for text in (cell if isinstance(cell, list) else [cell])] for _, *cells in rows]
    given = {name: value for name, value in options.items() if value is not None}
    loaded = load_model(model, tokenizer, device, dtype)
    result = evaluation.evaluate(*loaded, [row[0] for row in rows], answers if answers[0] else None, **given)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        click.echo(json.dumps(result.summary() | ({} if answers[0] else {"predictions": result.predictions}), indent=2))
        return
    for line in () if answers[0] else result.predictions:
        click.echo(printable(line).replace("\n", "\\n"))
    for name, value in result.scores.items():
        interval = "[{:.4f}, {:.4f}]  ".format(*result.intervals[name]) if result.intervals else ""
        click.echo(f"{name:12}{value:10.4f}  {interval}{result.signatures[name]}")
    counts = (
        f"{len(rows)} rows; {result.num_hit_limit} reached the output limit; {result.num_truncated} inputs were cut"
    )
    click.echo(counts, err=not answers[0])
