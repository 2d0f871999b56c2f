"""`safeops memory`."""

import json
from typing import Any

import click

from safeops.cli._options import COUNT, DTYPE
from safeops.cli._printing import printable


@click.command()
@click.option("--model", help="A transformers model: its name, its folder or its config.json.")
@click.option("--vocab", type=COUNT, help="Instead of --model: the vocabulary of an encoder-decoder Transformer.")
@click.option("--width", type=click.IntRange(1, 2**20), help="Its model width.")
@click.option("--layers", type=click.IntRange(1, 1000), help="Its layers on each side.")
@click.option("--ffn", type=COUNT, help="Its feed-forward width.  [default: 4 x width]")
@click.option("--tied", is_flag=True, help="Its two embeddings and its output share one table.")
@click.option("--tokens", type=click.IntRange(0), default=0, help="Tokens in one device's batch.")
@click.option("--optimizer", default="adam", show_default=True, help="sgd, sgd_momentum, adam, adamw or adafactor.")
@click.option("--ema", is_flag=True, help="A moving average of the weights is kept.")
@click.option("--shards", type=COUNT, default=1, help="Devices over which the model is fully sharded.")
@DTYPE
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
        click.echo(printable(str(report)))
