"""`safeops memory`."""

import json
from typing import Any

import click

from safeops.cli._options import COUNT
from safeops.cli._printing import printable

_OF_A_STEP = ("gpu_memory", "checkpointing", "autocast", "accumulation", "patch", "fused_loss", "batch_size", "length")


@click.command()
@click.option("--model", help="A transformers model: its name, its folder or its config.json.")
@click.option("--vocab", type=COUNT, help="Instead of --model: the vocabulary of an encoder-decoder Transformer.")
@click.option("--width", type=click.IntRange(1, 2**20), help="Its model width.")
@click.option("--layers", type=click.IntRange(1, 1000), help="Its layers on each side.")
@click.option("--ffn", type=COUNT, help="Its feed-forward width.  [default: 4 x width]")
@click.option("--tied", is_flag=True, help="Its two embeddings and its output share one table.")
@click.option("--batch-size", type=COUNT, help="With --length: trace the true peak for so many rows on one device.")
@click.option("--length", type=COUNT, help="The tokens in each row.")
@click.option("--checkpointing", is_flag=True, help="Gradient checkpointing is on.")
@click.option("--autocast", type=click.Choice(["bfloat16", "float16"]), help="The forward runs under autocast.")
@click.option("--accumulation", is_flag=True, help="Gradients are accumulated over batches.")
@click.option("--patch", is_flag=True, help="The model has patch_flash_attn.")
@click.option("--fused-loss", is_flag=True, help="It has the patch, with the fused loss.")
@click.option("--gpu-memory", help="Show what would fit in a GPU of this size, such as 24GiB.")
@click.option("--tokens", type=click.IntRange(0), default=0, help="For the floor: tokens in one device's batch.")
@click.option(
    "--optimizer",
    default="adam",
    show_default=True,
    help="sgd, sgd_momentum, adam, adamw, adamw_fused, adafactor, bitsandbytes' adamw8bit or the Trainer's adamw_8bit.",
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
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Of the weights.  [default: as from_pretrained loads them]",
)
@click.option("--device", help="Fail unless the job fits in what is free there now, such as cuda:0.")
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
    dtype: str | None,
    device: str | None,
    as_json: bool,
    **training: Any,
) -> None:
    """Print the peak memory of training on a batch or, without a batch, the least that training takes."""
    if any((vocab, width, layers, ffn, tied)) if model else not (vocab and width and layers):
        raise click.UsageError("Pass either --model, or --vocab, --width and --layers.")
    step = {name: training.pop(name) for name in _OF_A_STEP}
    if any(step.values()) and not (model and step["batch_size"] and step["length"]):
        flag = next(name for name, value in step.items() if value).replace("_", "-")
        raise click.UsageError(f"--{flag} is for the traced peak, which needs --model, --batch-size and --length.")
    import torch

    from safeops._core.checks import require_size
    from safeops.cli._memory_plan import Plan, fit
    from safeops.diagnostics import estimate_memory
    from safeops.diagnostics.internal import model_from_config, stored_quantization, translation_model

    room = None if step["gpu_memory"] is None else require_size("--gpu-memory", step["gpu_memory"])
    if vocab and width and layers:
        module = translation_model(vocab, width, layers, ffn, tied, getattr(torch, dtype or "float32"))
    else:
        module = model_from_config(str(model), getattr(torch, dtype) if dtype else None)
    training["lora_targets"] = tuple(lora_targets.replace(",", " ").split())
    training["quantize"] = None if quantize == "none" else quantize or stored_quantization(module)
    training["pretrained"] = False if from_scratch else None
    fitting = None
    if step["batch_size"]:
        autocast = step["autocast"] and getattr(torch, step["autocast"])
        training |= {"device": device, "autocast": autocast, "accumulation": step["accumulation"]}
        training["gpu_memory"] = None if device == "cpu" else room
        plan = Plan(
            model=str(model),
            dtype=next(module.parameters()).dtype,
            optimizer=training.pop("optimizer"),
            lora_rank=training.pop("lora_rank"),
            others=tuple(training.items()),
            **{name: step[name] for name in ("batch_size", "length", "checkpointing", "patch", "fused_loss")},
        )
        report, fitting = plan.report(), fit(plan, room) if room else None
    else:
        report = estimate_memory(module, **training)
    if as_json:
        fields = ("total_bytes", "peak_bytes", "parameters", "parts", "largest", "savings")
        found = {name: getattr(report, name) for name in fields}
        click.echo(json.dumps(found | (vars(fitting) if fitting else {}), indent=2))
    if device:
        report.require(device)  # Its error holds the table.
    if not as_json:
        click.echo(printable(f"{report}\n\n{fitting.describe(plan)}" if fitting else str(report)))
