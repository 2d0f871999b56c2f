"""The `safeops` command: argument parsing and printing. Each command imports torch only when it runs."""

import json
import os
from pathlib import Path
from typing import Any

import click

import safeops

_COUNT = click.IntRange(1, 2**31)
_DTYPE = click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (safeops.SafeOpsError, OSError) as error:
            # One line, unless the message holds a table.
            message = str(error) if "\n\n" in str(error) else str(error).replace("\n", " ")
            raise click.ClickException(_printable(message)) from error


def _printable(text: str) -> str:
    """Names from users' files must not act as terminal commands."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


@click.group(cls=_Commands)
@click.version_option(safeops.__version__)
def main() -> None:
    """Evaluation in flat memory, and checks to run before and after a CUDA error."""


@main.command("eval")
@click.option("--model", required=True, help="A transformers model: its name or its folder.")
@click.option("--tokenizer", help="A name or a folder, if the model has no tokenizer of its own.")
@click.option("--data", type=_FILE, help="A CSV, TSV, JSON, JSON Lines or Parquet file.")
@click.option("--input-column", help="The column of --data that holds the inputs.")
@click.option("--reference-column", multiple=True, help="A column of references. May be repeated.")
@click.option("--inputs", type=_FILE, help="Instead of --data: a file with an input on each line.")
@click.option("--references", type=_FILE, multiple=True, help="Files with a reference on each line.")
@click.argument("more_references", type=_FILE, nargs=-1, metavar="")
@click.option("--prefix", default="", help="Put before each input.")
@click.option("--metrics", help="Names, separated by commas.  [default: bleu,chrf]")
@click.option("--output-dir", type=click.Path(path_type=Path), help="Record rows here; the same command resumes.")
@click.option("--limit", type=_COUNT, help="Use only the first rows.")
@click.option("--bootstrap", type=click.IntRange(0, 10**6), default=0, help="Resamples for 95% intervals.")
@click.option("--truncation", "--truncate", is_flag=True, help="Cut inputs that are too long for the model.")
@click.option("--max-input-tokens", type=_COUNT, help="What is too long, in place of the model's own limit.")
@click.option("--token-budget", type=_COUNT, help="Tokens in a batch; changes speed and memory only.")
@click.option("--max-new-tokens", type=_COUNT)
@click.option("--min-new-tokens", type=click.IntRange(0))
@click.option("--num-beams", type=_COUNT)
@click.option("--length-penalty", type=float)
@click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True))
@click.option("--no-repeat-ngram-size", type=click.IntRange(0))
@click.option("--do-sample/--no-sample", default=None)
@click.option("--temperature", type=click.FloatRange(0, min_open=True))
@click.option("--top-k", type=click.IntRange(0))
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")
@_DTYPE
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
    from safeops.evaluation.internal import load_model, read_aligned, read_table, resolve_metrics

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
        click.echo(_printable(line).replace("\n", "\\n"))
    for name, value in result.scores.items():
        interval = "[{:.4f}, {:.4f}]  ".format(*result.intervals[name]) if result.intervals else ""
        click.echo(f"{name:12}{value:10.4f}  {interval}{result.signatures[name]}")
    counts = (
        f"{len(rows)} rows; {result.num_hit_limit} reached the output limit; {result.num_truncated} inputs were cut"
    )
    click.echo(counts, err=not answers[0])


@main.command()
@click.option("--model", help="A transformers model: its name, its folder or its config.json.")
@click.option("--vocab", type=_COUNT, help="Instead of --model: the vocabulary of an encoder-decoder Transformer.")
@click.option("--width", type=click.IntRange(1, 2**20), help="Its model width.")
@click.option("--layers", type=click.IntRange(1, 1000), help="Its layers on each side.")
@click.option("--ffn", type=_COUNT, help="Its feed-forward width.  [default: 4 x width]")
@click.option("--tied", is_flag=True, help="Its two embeddings and its output share one table.")
@click.option("--tokens", type=click.IntRange(0), default=0, help="Tokens in one device's batch.")
@click.option("--optimizer", default="adam", show_default=True, help="sgd, sgd_momentum, adam, adamw or adafactor.")
@click.option("--ema", is_flag=True, help="A moving average of the weights is kept.")
@click.option("--shards", type=_COUNT, default=1, help="Devices over which the model is fully sharded.")
@_DTYPE
@click.option("--device", help="Fail unless the floor fits in what is free there now, such as cuda:0.")
@click.option("--json", "as_json", is_flag=True, help="Print bytes as JSON.")
def memory(
    model: str | None,
    vocab: int | None,
    width: int | None,
    layers: int | None,
    ffn: int | None,
    tied: bool,
    dtype: str,
    device: str | None,
    as_json: bool,
    **training: Any,
) -> None:
    """Print the least memory that training a model takes."""
    if any((vocab, width, layers, ffn, tied)) if model else not (vocab and width and layers):
        raise click.UsageError("Pass either --model, or --vocab, --width and --layers.")
    import torch

    from safeops.diagnostics import estimate_memory
    from safeops.diagnostics.internal import model_from_config, translation_model

    if vocab and width and layers:
        module = translation_model(vocab, width, layers, ffn, tied, getattr(torch, dtype))
    else:
        module = model_from_config(str(model), getattr(torch, dtype))
    report = estimate_memory(module, **training)
    if as_json:
        fields = ("total_bytes", "parameters", "parts", "largest", "savings")
        click.echo(json.dumps({name: getattr(report, name) for name in fields}, indent=2))
    if device:
        report.require(device)  # Its error holds the table.
    if not as_json:
        click.echo(_printable(str(report)))


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Check this machine's back ends, kernels and GPUs. Exits with 1 if a check fails."""
    from safeops.diagnostics.internal import examine

    findings = examine()
    click.echo(json.dumps(findings, indent=2) if as_json else _printable("\n".join(_describe(findings))))
    if not findings["ok"]:
        raise SystemExit(1)


def _describe(findings: dict[str, Any]) -> list[str]:
    from safeops.diagnostics.internal import readable

    lines = ["Versions", *(f"  {name:14}{version or 'absent'}" for name, version in findings["versions"].items())]
    for device, operations in findings["backends"].items():
        lines += ["", f"Back ends on {device}"]
        for operation, choice in operations.items():
            lines.append(f"  {operation:23}{choice['backend']}")
            lines += [f"    not {name}: {why}" for name, why in choice["passed_over"].items()]
    lines += ["", "GPUs" if findings["gpus"] else "GPUs: none"]
    for device, gpu in findings["gpus"].items():
        lines.append(
            f"  {device}  {gpu['name']}: {readable(gpu['free'])} of {readable(gpu['total'])} free; "
            f"other processes hold {readable(gpu['others'])} ({gpu['others'] / gpu['total']:.0%})"
        )
    lines += ["", "Checks"]
    for check in findings["checks"]:
        lines.append(f"  {check['status']:9}{check['name']}" + (f": {check['detail']}" if check["detail"] else ""))
    return lines
