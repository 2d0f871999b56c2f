"""Which `RotaryEmbedding` computes what one of transformers' rotary modules does."""

import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.calls import parameter_names
from safeops._core.torch_private import TensorWatch
from safeops._core.torch_private_fakes import lacks_values
from safeops._hf import origin
from safeops.errors import SafeOpsError
from safeops.rope import RotaryEmbedding

_SCALINGS = {"LinearScalingRotaryEmbedding": "linear", "DynamicNTKScalingRotaryEmbedding": "dynamic"}
"""Before 4.43 the class's name says how it scales."""
_VERIFIED: weakref.WeakKeyDictionary[nn.Module, tuple[TensorWatch, RotaryEmbedding | None]] = (
    weakref.WeakKeyDictionary()
)


def equivalent_rope(module: Any, *, shared: bool = True) -> RotaryEmbedding | None:
    """None if the class or the values are the user's own. Unless `shared`, the result is new and may be edited."""
    if not (type(module).__module__.startswith("transformers.models.") and origin.has_stock_forward(module)):
        return None
    is_table = _is_table(module)
    values = module.sin_cached if is_table else module.inv_freq
    if shared and module in _VERIFIED and _VERIFIED[module][0].is_unchanged(values):
        return _VERIFIED[module][1]
    try:
        if hasattr(module, "config"):  # Its class says how it pairs channels, whatever type a subclass's config names.
            rope = RotaryEmbedding.from_config(module.config, interleaved=False)
        else:
            rope = _from_attributes(module)
    except SafeOpsError:
        return None
    matches = _has_table if is_table else _has_frequencies
    verified = rope if lacks_values(values) or matches(module, rope) else None
    if shared:
        _VERIFIED[module] = TensorWatch(values), verified
    return verified


def scaled_from(module: Any) -> int | None:
    """The length from which a stock module's frequencies may follow the highest id of a call, if they ever do."""
    kinds, config = getattr(module, "rope_type", None), getattr(module, "config", None)
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    if not (origin.has_stock_forward(module) and any(kind in ("dynamic", "longrope") for kind in kinds)):
        return None
    scaling = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    name = "original_max_position_embeddings"
    lengths = [each.get(name) for each in (scaling, *scaling.values()) if isinstance(each, dict)]
    return int(min(filter(None, (*lengths, getattr(config, name, None), module.config.max_position_embeddings))))


def _is_table(module: nn.Module) -> bool:
    return "position_ids" not in parameter_names(type(module).forward)


def call_rotary(module: nn.Module, x: Tensor, position_ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines from any rotary module. A table is asked for `rows` of them."""
    if _is_table(module):
        cos, sin = (part.flatten(0, -2)[position_ids] for part in module(x, seq_len=rows))
    else:
        cos, sin = module(x, position_ids)
    return cos, sin


def _from_attributes(module: Any) -> RotaryEmbedding:
    kind = next((kind for name, kind in _SCALINGS.items() if type(module).__name__.endswith(name)), "default")
    return _rope(module.dim, module.base, kind, getattr(module, "scaling_factor", 1.0), module.max_position_embeddings)


@functools.lru_cache(maxsize=64)
def _rope(dim: int, base: float, kind: str, factor: float, longest: int) -> RotaryEmbedding:
    """Layers with equal settings get one object, and so share their angles."""
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": longest}
    return RotaryEmbedding(dim, base=base, scaling=scaling)


def _has_frequencies(module: Any, rope: RotaryEmbedding) -> bool:
    theirs, ours = module.inv_freq, rope.inv_freq
    if hasattr(module, "config"):
        theirs = module.original_inv_freq if rope.depends_on_length else theirs
        if abs(module.attention_scaling - rope.attention_scaling) > 1e-6:
            return False
    elif rope.depends_on_length:  # It keeps only the frequencies of its longest call.
        return True
    else:  # It scales the positions instead.
        ours = RotaryEmbedding(module.dim, base=module.base).inv_freq
    # A model that was ever cast to half precision has rounded its frequencies.
    return theirs.shape == ours.shape and torch.allclose(theirs.float().cpu(), ours, rtol=2**-8, atol=2**-24)


def _has_table(module: Any, rope: RotaryEmbedding) -> bool:
    """Judged on rows from all over the table, to the precision of one that was ever cast to half."""
    if rope.depends_on_length and module.max_seq_len_cached > module.max_position_embeddings:
        return True
    cos, sin = module.cos_cached.flatten(0, -2), module.sin_cached.flatten(0, -2)
    rows = torch.from_numpy(np.unique(np.geomspace(1, len(sin), 32).round().astype(np.int64) - 1))
    ours = torch.stack(rope._angles(rows, None, torch.float32))
    theirs = torch.stack((cos[rows], sin[rows])).float().cpu()
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=2**-7, atol=2**-22 * len(sin))
