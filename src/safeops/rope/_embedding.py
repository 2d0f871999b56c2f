"""The module that turns position ids into angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.checks import require_count, require_tensor
from safeops.errors import InputError
from safeops.padding.internal import require_position_ids
from safeops.rope._config import read_config, rotates_a_separate_part
from safeops.rope._positions import OnInvalid, PositionCheck, require_id_rows
from safeops.rope._rotation import PAIRINGS_IN_USE, note_channels
from safeops.rope._scaling import Frequencies


class RotaryEmbedding(nn.Module):
    """Cosines and sines computed from checked position ids, with no table to overrun.

    It has no parameters or buffers, and no call changes a later one.

    Args:
        dim: The channels of a head that rotate: the head size, or fewer for partial rotation.
        base: The `rope_theta` of a config.
        max_positions: The first invalid id. By default only 2**24 is.
        on_invalid_position: "clamp" moves a bad id into range and warns once.
        scaling: A config's `rope_scaling`, with `original_max_position_embeddings` where the kind needs it.
        interleaved: Whether pairs are neighbouring channels, and not a channel from each half.

    Examples:
        >>> cos, sin = RotaryEmbedding(8)(torch.zeros(1, 3, 32), torch.tensor([[0, 1, 70_000]]))
        >>> cos.shape
        torch.Size([1, 3, 8])
    """

    _is_for_separate_part = False
    """As in DeepSeek, whose rotating channels are not a head's first."""

    def __init__(
        self,
        dim: int,
        *,
        base: float = 10000.0,
        max_positions: int | None = None,
        on_invalid_position: OnInvalid = "raise",
        scaling: Mapping[str, Any] | None = None,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        if require_count("dim", dim, 2) % 2:
            raise InputError(f"dim is {dim}. Channels rotate in pairs, so pass an even number.")
        if not (isinstance(base, int | float) and 1 < base < math.inf):
            raise InputError(f"base is {base!r}. Pass a finite number above 1, such as 10000.")
        self.max_positions = None if max_positions is None else require_count("max_positions", max_positions, 1)
        self.interleaved = interleaved
        self._check = PositionCheck(on_invalid_position)
        self._frequencies = Frequencies(dim, base, scaling)
        PAIRINGS_IN_USE.add(interleaved)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        PAIRINGS_IN_USE.add(self.interleaved)

    @classmethod
    def from_config(cls, config: object, *, layer_type: str | None = None, **overrides: Any) -> "RotaryEmbedding":
        """Build from a transformers config or its dict. `overrides` are the constructor's arguments.

        `max_position_embeddings` sets no limit: the angles past it are well defined.
        """
        rope = cls(**read_config(config, layer_type, overrides))
        rope._is_for_separate_part = rotates_a_separate_part(config)
        return rope

    @property
    def inv_freq(self) -> Tensor:
        """A float32 copy of the frequencies within the trained length."""
        return self._frequencies(torch.device("cpu")).clone()

    @property
    def attention_scaling(self) -> float:
        """The factor on both outputs."""
        return self._frequencies.amplitude

    @property
    def depends_on_length(self) -> bool:
        """Whether the frequencies follow a sequence's length, as under dynamic and LongRoPE scaling."""
        return self._frequencies.depends_on_length

    def forward(self, x: Tensor, position_ids: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[B or 1, S, dim] cosines and sines, with the dtype and device of `x`.

        With the 2-D attention `mask`, only the ids of real tokens are checked. Dynamic and LongRoPE scaling
        follow each row's own highest id.
        """
        ids = require_id_rows(position_ids)
        if not require_tensor("x", x).is_floating_point():
            raise InputError(f"x has dtype {x.dtype}. Pass the hidden states, whose dtype the angles take.")
        # `x` may be a mere carrier of dtype and device, or have heads before or after its tokens.
        if x.ndim in (3, 4) and x.shape[:-1].numel() > 1:
            require_position_ids(ids, len(x), ids.shape[1] if ids.shape[1] in x.shape[1:-1] else x.shape[-2])
        ids = self._check(ids, self.max_positions, mask).to(x.device)
        lengths = None
        if self._frequencies.depends_on_length and ids.numel():
            counted = ids.long() if mask is None else ids.long() * _real(mask.to(x.device))[:, -ids.shape[1] :]
            lengths = counted.amax(1, keepdim=True) + 1
        cos, sin = self._angles(ids, lengths, x.dtype)
        note_channels(cos, self.interleaved, self._is_for_separate_part)
        return cos, sin

    def _angles(self, ids: Tensor, lengths: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # A product and not a matmul, which autocast and TF32 would round.
        angles = ids[..., None].float() * self._frequencies(ids.device, lengths)
        return self._widen(angles.cos(), dtype), self._widen(angles.sin(), dtype)

    def _widen(self, half: Tensor, dtype: torch.dtype) -> Tensor:
        if self.attention_scaling != 1:
            half = half * self.attention_scaling
        half = half.to(dtype)
        return torch.stack((half, half), -1 if self.interleaved else -2).flatten(-2)

    def extra_repr(self) -> str:
        return f"{self._frequencies.dim}, base={self._frequencies.base}, scaling={self._frequencies.kind}"


def _real(mask: Tensor) -> Tensor:
    """The real tokens of a checked 2-D mask, without leaving its device."""
    return torch.where((mask < 0).any(), mask == 0, mask != 0)
