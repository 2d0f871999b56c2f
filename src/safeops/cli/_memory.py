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
@click.option(
    "--optimizer",
    default="adam",
    show_default=True,
    help="sgd, sgd_momentum, adam, adamw, adafactor, bitsandbytes' adamw8bit or the Trainer's adamw_8bit.",
)
@click.option("--master-weights", is_flag=True, help="Half-precision weights are stepped through a float32 copy.")
@click.option("--lora-rank", type=COUNT, help="Only LoRA adapters of this rank are trained.")
@click.option("--lora-targets", default="", help="Their layers, such as q_proj,v_proj.  [default: all linear ones]")
@click.option(
    "--quantize",
    type=click.Choice(["4bit", "4bit_double", "8bit", "none"]),
    help="How bitsandbytes holds the frozen layers.  [default: as the checkpoint is]",
)
@click.option("--from-scratch", is_flag=True, help="The model is not pretrained, so the advice may change its shape.")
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
    lora_targets: str,
    quantize: str | None,
    from_scratch: bool,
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
    from safeops.diagnostics.internal import model_from_config, stored_quantization, translation_model

    if vocab and width and layers:
        module = translation_model(vocab, width, layers, ffn, tied, getattr(torch, dtype))
    else:
        module = model_from_config(str(model), getattr(torch, dtype))
    report = estimate_memory(
        module,
        lora_targets=lora_targets.replace(",", " ").split(),
        quantize=None if quantize == "none" else quantize or stored_quantization(module),
        pretrained=False if from_scratch else None,
        **training,
    )
    if as_json:
        fields = ("total_bytes", "parameters", "parts", "largest", "savings")
        click.echo(json.dumps({name: getattr(report, name) for name in fields}, indent=2))
    if device:
        report.require(device)  # Its error holds the table.
    if not as_json:
        click.echo(printable(str(report)))
