"""Holding values to their ranges, and the facts about those that are outside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import INTEGERS, Array, fetch, first
from safeops._core.torch_private import has_own_dispatch
from safeops.guard._rules import Range, unexpanded

# torch refuses every other dtype on the host, or has no assert for it.
_READABLE = (*INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Violation:
    range: Range
    value: float
    """The first bad one."""
    at: tuple[int, ...]
    count: int
    distinct: Array
    """The values that count, in increasing order."""
    distinct_bad: Array
    steps: int
    """How many valid values count up by 1 to the first bad one, as positions do."""


def can_read(x: Tensor) -> bool:
    """Whether the host may read it now. One that wraps others is checked where its operator reaches those."""
    if not (x.is_cpu or x.is_cuda) or x.layout != torch.strided or x.is_nested or has_own_dispatch(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())  # A sync would end the capture.


def _counted(limits: Range) -> Tensor:
    values = limits.values.detach()
    return unexpanded(values) if limits.skipped is None else values.masked_fill(limits.skipped, 0)


def first_violation(ranges: Sequence[Range]) -> Violation | None:
    """If there is none, this costs one transfer of two numbers for each range."""
    ranges = [each for each in ranges if each.values.numel() and each.values.dtype in _READABLE]
    ends = fetch({f"{n} {end}": x for n, each in enumerate(ranges) for end, x in enumerate(_counted(each).aminmax())})
    for n, limits in enumerate(ranges):
        is_inside = limits.low <= ends[f"{n} 0"].item() and ends[f"{n} 1"].item() <= limits.high  # False for NaN.
        if not is_inside and all(mask.any() for mask in limits.masks):
            return _violation(limits)
    return None


def _violation(limits: Range) -> Violation:
    host = fetch({"values": _counted(limits), "skipped": limits.skipped})
    values = host["values"]
    bad = ~((values >= limits.low) & (values <= limits.high))
    at = first(bad)
    return Violation(
        range=limits,
        # Through str, so that a float32 shows no more digits than it has.
        value=float(str(values[at])) if limits.values.is_floating_point() else int(values[at]),
        at=at,
        count=int(bad.sum()) * (limits.values.numel() // values.size),
        distinct=np.unique(values[~host["skipped"]] if "skipped" in host else values),
        distinct_bad=np.unique(values[bad]),
        steps=_steps(values.reshape(-1)[: int(bad.argmax()) + 1]),
    )


def _steps(values: Array) -> int:
    if values.dtype.kind == "f":
        return 0
    gaps = np.diff(values.astype(np.int64))[::-1]
    steps = int(np.append(gaps != 1, True).argmax())
    return max(steps - int(steps < len(gaps) and gaps[steps] == 0), 0)  # A start that repeats may be padding.
