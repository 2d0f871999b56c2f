"""The `safeops` command: argument parsing and printing. Each command imports torch only when it runs."""

import json
from typing import Any

import click

import safeops

_COUNT = click.IntRange(1, 2**31)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except safeops.SafeOpsError as error:
            raise click.ClickException(_printable(str(error))) from error


def _printable(text: str) -> str:
    """Names from users' files must not act as terminal commands."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


@click.group(cls=_Commands)
@click.version_option(safeops.__version__)
def main() -> None:
    """Checks to run before and after a CUDA error."""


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
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32", show_default=True)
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

    from safeops.diagnostics import _models, estimate_memory

    if vocab and width and layers:
        module = _models.translation_model(vocab, width, layers, ffn, tied, getattr(torch, dtype))
    else:
        module = _models.from_config(str(model), getattr(torch, dtype))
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
    from safeops.diagnostics import _doctor

    findings = _doctor.examine()
    click.echo(json.dumps(findings, indent=2) if as_json else _printable("\n".join(_describe(findings))))
    if not findings["ok"]:
        raise SystemExit(1)


def _describe(findings: dict[str, Any]) -> list[str]:
    from safeops.diagnostics._memory import readable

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
