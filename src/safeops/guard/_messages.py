"""What the guard says: first the facts, and then the causes that fit them."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from safeops._core.calls import parameter_names
from safeops._core.checks import Array, place
from safeops._core.torch_private import tensors_in
from safeops.errors import InputError
from safeops.guard._advice import causes
from safeops.guard._site import Site, running
from safeops.guard._violations import Violation

_FEW = 8
_TWO_DEVICES = re.compile(
    r"same device|expected device|^Input type (?=.*\((torch\.cuda\.|CUDA))(?=.*\((torch\.[A-Z]|CPU))"
)
"""Torch's error has no type of its own. A convolution's names a CUDA and a CPU tensor type."""


class HostInputError(InputError, IndexError, RuntimeError):
    """Stands in for an error that torch raises on the host, so a program that catches that one keeps working."""


def refusal(found: Violation, operation: str, table: str = "") -> InputError:
    limits = found.range
    value = f"has {found.value} at {place(found.at)}" if found.at else f"is {found.value}"
    # Older versions of torch check the input of multinomial on the host, for CUDA tensors too.
    error = HostInputError if limits.values.is_cpu or limits.kind == "sample" else InputError
    return error(f"In {operation}, {limits.name} {value}, but {limits.needed}.\n{details(found, table)}")


def details(found: Violation, table: str = "") -> str:
    """All that follows the first bad value and its bound."""
    site, total = Site.of_caller(table=table), found.range.values.numel()
    lines = [f"Out of range: {found.count} of {total} values.{_distinct(found)}"] if total > 1 else []
    lines.append(site.describe(found.range.values.device))
    fitting = causes(found, site)
    lines += ["Causes that fit, the likeliest first:", *(f"- {each}" for each in fitting)] if fitting[1:] else fitting
    return "\n".join(lines)


def _distinct(found: Violation) -> str:
    if len(found.distinct) <= _FEW and found.range.source is None:
        return f" The distinct {'values are' if len(found.distinct) > 1 else 'value is'} {_listed(found.distinct)}."
    bad = found.distinct_bad
    return f" Those are {_listed(bad)}." if len(bad) <= _FEW else f" Those run from {bad[0]!s} to {bad[-1]!s}."


def _listed(values: Array | Iterable[str]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} and {last}" if others else last


def explain_devices(error: RuntimeError, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """To torch's error about two devices, add where the innermost module's arguments and own tensors are."""
    if not _TWO_DEVICES.search(str(error)) or "\nThis is in " in str(error):
        return
    module = running.modules[-1]
    forward = inspect.getattr_static(type(module), "forward")  # TorchScript's is no function.
    names = parameter_names(forward) if inspect.isfunction(forward) else ()
    named = {names[n] if n < len(names) else f"number {n + 1}": x for n, x in enumerate(args)} | kwargs
    groups = {
        "argument": _devices(named),
        "parameter": _devices(dict(module.named_parameters(recurse=False))),
        "buffer": _devices(dict(module.named_buffers(recurse=False))),
        "attribute": _devices({name: x for name, x in vars(module).items() if isinstance(x, Tensor)}),
    }
    devices = {device for group in groups.values() for device in group}
    facts = [
        f"Its {kind}{'s' * (len(on_device) > 1)} {_listed(on_device)} {'are' if on_device[1:] else 'is'} on {device}."
        for kind, group in groups.items()
        for device, on_device in group.items()
    ]
    if len(devices) < 2:
        fix = "The other tensor was made or fetched inside its forward. Give it device=, or move it with .to()."
    elif groups["attribute"].keys() - groups["argument"].keys():
        fix = "model.to() does not move a plain attribute. Register it with register_buffer."
    else:
        fix = "Move the arguments, or the module, with .to()."
    where = Site.of_caller(trace=error.__traceback__).describe()
    error.args = ("\n".join([str(error), where, *facts, fix]),)


def _devices(named: Mapping[str, object]) -> dict[str, list[str]]:
    """The names that have a tensor on each device."""
    found: dict[str, list[str]] = {}
    for name, value in named.items():
        parts = {f"{name}[{key!r}]": x for key, x in value.items()} if isinstance(value, Mapping) else {name: value}
        for label, part in parts.items():
            # A number on the host goes with any device.
            for device in {str(x.device) for x in tensors_in([part]) if x.ndim or not x.is_cpu}:
                found.setdefault(device, []).append(label)
    return found
