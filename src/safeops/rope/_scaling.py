"""Rotary frequencies under each kind of context scaling.

They are computed in float32, as the checkpoints were trained: at position 131,072 one rounding of a
frequency already moves its angle by 0.01.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.backends import is_compiling
from safeops._core.checks import Array, upload
from safeops._core.transforms import for_each_sample
from safeops.errors import InputError, UnsupportedError


def _floats(values: Any) -> Tensor:
    """Through NumPy, since DeepSpeed's `zero.Init` rounds what torch's own factories make to half precision."""
    return torch.from_numpy(np.array(values, dtype=np.float32))


def _on_host(sample: dict[str, Tensor]) -> Array:
    return np.from_dlpack(sample["x"].detach().to("cpu", torch.float32))


class Frequencies:
    """Plain attributes with a copy for each device, so that no cast or `to_empty()` can reach them."""

    def __init__(self, dim: int, base: float, scaling: Mapping[str, Any] | None) -> None:
        self.dim, self.base = dim, base
        self.options = {name: value for name, value in (scaling or {}).items() if value is not None}
        kind = self.options.get("rope_type", self.options.get("type", "default"))
        self.kind = "longrope" if kind == "su" else kind
        if self.kind not in _KINDS:
            raise UnsupportedError(f"The rope type {kind!r} is not supported. Use one of {', '.join(_KINDS)}.")
        self.depends_on_length = self.kind in ("dynamic", "longrope")
        with torch.device("cpu"), torch.inference_mode(False):
            exponents = _floats(range(0, dim, 2)) / dim
            frequencies, self.amplitude = _KINDS[self.kind](self, base**exponents)
            table = torch.cat((exponents[None], frequencies.view(-1, dim // 2)))
        # Numbers, not tensors: torch.load(map_location=...) would move a tensor away from its key.
        self._values = table.tolist()
        self._tables: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tables": {}}

    def number(self, name: str, default: float | None = None) -> float:
        value = self.options.get(name, default)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{self.kind} rope scaling has {name}={value!r}. Give it a number above 0.")
        return value

    @property
    def trained_length(self) -> float:
        return self.number("original_max_position_embeddings")

    def adopt(self, frequencies: Tensor, amplitude: float) -> None:
        """Take these in place of the computed ones. Frequencies on the CPU cost no host sync."""
        self.amplitude = amplitude
        values = for_each_sample(_on_host, {"x": frequencies})[0]
        if values.tolist() == self._values[1] and not frequencies.requires_grad:
            return
        if self.depends_on_length or frequencies.requires_grad or values.shape != (self.dim // 2,):
            raise UnsupportedError(
                "The edited inv_freq is learned, has another shape, or is one that the scaling recomputes.\n"
                "Give the model a rotary module of your own class, which the patch leaves in place."
            )
        self._values[1], self._tables = values.tolist(), {}

    def _table(self, device: torch.device) -> Tensor:
        if is_compiling():
            return torch.tensor(self._values, dtype=torch.float32, device=device)
        if device not in self._tables:
            self._tables[device] = upload(np.array(self._values, dtype=np.float32), device)
        return self._tables[device]

    def __call__(self, device: torch.device, lengths: Tensor | None = None) -> Tensor:
        """[dim / 2] frequencies; [..., dim / 2] for sequences of the given `lengths`, where that matters."""
        table = self._table(device)
        if lengths is None or not self.depends_on_length:
            return table[1]
        lengths = lengths[..., None]
        if self.kind == "longrope":
            extended = table[2]
        else:
            factor = self.number("factor")
            stretch = (factor * lengths.float() / self.trained_length - (factor - 1)).clamp(min=1)
            extended = 1 / (self.base * stretch ** (self.dim / (self.dim - 2))) ** table[0]
        return torch.where(lengths > self.trained_length, extended, table[1])


# Each kind maps the unscaled periods, in positions a radian, to frequencies and an amplitude.


def _default(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    return 1 / periods, 1.0


def _linear(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    return 1 / periods / rope.number("factor"), 1.0


def _dynamic(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    for name in ("factor", "original_max_position_embeddings"):
        rope.number(name)
    if rope.dim == 2:
        raise InputError("dynamic rope scaling is undefined for dim=2. Pass a dim of at least 4.")
    return 1 / periods, 1.0


def _yarn(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    factor = rope.number("factor")

    def pair_that_turns(times: float) -> float:
        """The pair that makes this many turns over the trained length."""
        return rope.dim / 2 * math.log(rope.trained_length / (math.tau * times), rope.base)

    low = pair_that_turns(rope.options.get("beta_fast") or 32)
    high = pair_that_turns(rope.options.get("beta_slow") or 1)
    if rope.options.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dim - 1)
    kept = 1 - ((_floats(range(len(periods))) - low) / (high - low or 0.001)).clamp(0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.options.get("mscale"), rope.options.get("mscale_all_dim")
    amplitude = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, rope.number("attention_factor", amplitude)


def _llama3(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    frequencies = 1 / periods
    turns = rope.trained_length / (math.tau / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return (1 - kept) * frequencies / rope.number("factor") + kept * frequencies, 1.0


def _longrope(rope: Frequencies, periods: Tensor) -> tuple[Tensor, float]:
    factors = [rope.options.get(name, ()) for name in ("short_factor", "long_factor")]
    if any(len(row) != len(periods) or min(row) <= 0 for row in factors):
        raise InputError(f"longrope scaling needs short_factor and long_factor, each {len(periods)} numbers above 0.")
    amplitude = math.sqrt(1 + math.log(max(rope.number("factor", 1), 1), rope.trained_length))
    return 1 / (_floats(factors) * periods), rope.number("attention_factor", amplitude)


_KINDS: dict[str, Callable[[Frequencies, Tensor], tuple[Tensor, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
