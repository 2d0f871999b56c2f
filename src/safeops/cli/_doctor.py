"""`safeops doctor`."""

import json
from typing import TYPE_CHECKING, Any

import click

from safeops.cli._options import DTYPE
from safeops.cli._printing import printable

if TYPE_CHECKING:
    import torch


@click.command()
@click.option("--model", help="A name or a folder: also compare the patch with stock transformers on this model.")
@click.option("--device", help="Check only this, and run --model on it: cpu, cuda or cuda:1.  [default: any GPU]")
@DTYPE
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(model: str | None, device: str | None, dtype: str, as_json: bool) -> None:
    """Check this machine's back ends, kernels and GPUs. Exits with 1 if a check fails."""
    if model is None and dtype != "float32":
        raise click.UsageError("--dtype is for --model. Without it, all dtypes are checked.")
    from safeops.diagnostics.internal import examine, survey_machine

    machine, model_checks = survey_machine(_named(device, model is not None)), []
    if model is not None and any(check["status"] == "failed" for check in machine.checks):
        model_checks = [{"name": f"the patch serves {model}", "status": "skipped", "detail": "a GPU cannot be used"}]
    elif model is not None:
        from safeops.cli._model_check import check_model

        model_checks = check_model(model, device, dtype)
    findings = examine(machine, model_checks)
    click.echo(json.dumps(findings, indent=2) if as_json else printable("\n".join(_describe(findings))))
    if not findings["ok"]:
        raise SystemExit(1)


def _named(device: str | None, is_for_model: bool) -> "torch.device | None":
    """The machine's own checks know CPUs and CUDA. A model may also run on another kind of device, such as mps."""
    import torch

    if device is None:
        return None
    try:
        named = torch.device(device)
    except RuntimeError as error:
        raise click.UsageError(f"--device is {device!r}. Pass a device such as cpu, cuda or cuda:1.") from error
    if named.type in ("cpu", "cuda"):
        return named
    if not is_for_model:
        raise click.UsageError(f"--device is {device!r}, which only --model can use. Pass cpu or cuda.")
    return None


def _describe(findings: dict[str, Any]) -> list[str]:
    from safeops.diagnostics.internal import readable

    lines = ["Versions", *(f"  {name:14}{version or 'absent'}" for name, version in findings["versions"].items())]
    for device, operations in findings["backends"].items():
        lines += ["", f"Back ends on {device}"]
        for operation, choice in operations.items():
            lines.append(f"  {operation:23}{choice['backend']}")
            lines += [f"    not {name}: {why}" for name, why in choice["passed_over"].items()]
    lines += ["", "GPUs" if findings["gpus"] else "GPUs: none checked"]
    for device, gpu in findings["gpus"].items():
        lines.append(
            f"  {device}  {gpu['name']}: {readable(gpu['free'])} of {readable(gpu['total'])} free; "
            f"other processes hold {readable(gpu['others'])} ({gpu['others'] / gpu['total']:.0%})"
        )
    lines += ["", "Checks"]
    for check in findings["checks"]:
        lines.append(f"  {check['status']:9}{check['name']}" + (f": {check['detail']}" if check["detail"] else ""))
    return lines
