"""Holding values to their ranges, and the error for the first one that is outside."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from safeops._core.checks import INTEGERS, fetch, first, place
from safeops._core.torch_private import has_own_dispatch
from safeops.errors import InputError
from safeops.guard._advice import advise
from safeops.guard._rules import Range, unexpanded
from safeops.guard._site import Site

# torch refuses every other dtype on the host, or has no assert for it.
_READABLE = (*INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HostInputError(InputError, IndexError, RuntimeError):
    """Stands in for an error that torch raises on the host, so a program that catches that one keeps working."""


@dataclass(frozen=True)
class Violation:
    range: Range
    value: float
    at: tuple[int, ...]

    def error(self, operation: str) -> InputError:
        site, limits = Site.of_caller(), self.range
        found = f"has {self.value} at {place(self.at)}" if self.at else f"is {self.value}"
        # Older versions of torch check the input of multinomial on the host, for CUDA tensors too.
        error = HostInputError if limits.values.is_cpu or limits.kind == "sample" else InputError
        return error(
            f"In {operation}, {limits.name} {found}, but {limits.needed}.\n"
            f"{site.describe(limits.values.device)}\n{advise(limits, self.value, site)}"
        )


def can_read(x: Tensor) -> bool:
    """Whether the host may read it now. One that wraps others is checked where its operator reaches those."""
    if not (x.is_cpu or x.is_cuda) or x.layout != torch.strided or x.is_nested or has_own_dispatch(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())  # A sync would end the capture.


def _counted(limits: Range) -> Tensor:
    values = unexpanded(limits.values.detach())
    if limits.ignored is None:
        return values
    values = values.long()  # In uint8, -100 would compare as 156.
    return values.masked_fill(values == limits.ignored, 0)


def first_violation(ranges: Sequence[Range]) -> Violation | None:
    """If there is none, this costs one transfer of two numbers for each range."""
    ranges = [each for each in ranges if each.values.numel() and each.values.dtype in _READABLE]
    counted = [_counted(each) for each in ranges]
    ends = fetch({f"{n} {end}": x for n, values in enumerate(counted) for end, x in enumerate(torch.aminmax(values))})
    for n, (limits, values) in enumerate(zip(ranges, counted, strict=True)):
        if limits.low <= ends[f"{n} 0"].item() and ends[f"{n} 1"].item() <= limits.high:  # False for NaN.
            continue
        if all(mask.any() for mask in limits.masks):
            host = fetch({"values": values})["values"]
            at = first(~((host >= limits.low) & (host <= limits.high)))
            # Through str, so that a float32 shows no more digits than it has.
            return Violation(limits, float(str(host[at])) if values.is_floating_point() else int(host[at]), at)
    return None
