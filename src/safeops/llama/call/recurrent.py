"""Packed documents in recurrent and convolutional layers: each gets a row of its own there, so no state crosses.

Those rows are padded on the right, which a causal layer never looks at. The layer's own code and kernels still run.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.checks import Array
from safeops._core.torch_private import child, compile_only_callees, has_hooks, never_compiled
from safeops._hf import caches, installer, origin
from safeops.errors import UnsupportedError
from safeops.llama.call.values import Batch, Call, Route, layers_of
from safeops.llama.families import parts
from safeops.padding.internal import RepeatedRows

_SHORT = 64
"""Documents up to this length go together. The gated delta rule pads to chunks of that size anyway."""


class Documents:
    """Travels to the recurrent layers in their mask's place. A plain class, which FSDP leaves alone there."""

    def __init__(self, real: Array, splits: Array, *, is_one_call: bool) -> None:
        tokens = np.flatnonzero(real)
        numbers = (splits.cumsum(1) + np.arange(len(real))[:, None] * real.shape[1])[real]
        _, starts, lengths = np.unique(numbers, return_index=True, return_counts=True)
        # Within a group no document is twice as long as another, which bounds the padding.
        sizes = np.zeros(len(lengths)) if is_one_call else np.ceil(np.log2(lengths.clip(min=_SHORT)))
        places, done = np.full(real.size, -1), 0
        self._groups: list[tuple[RepeatedRows, tuple[int, ...]]] = []
        for group in (sizes == size for size in np.unique(sizes)):
            columns = np.arange(lengths[group].max())
            is_token = columns < lengths[group, None]
            rows = np.where(is_token, tokens.take(starts[group, None] + columns, mode="clip"), -1)
            places[rows[is_token]] = done + np.flatnonzero(is_token)
            self._groups.append((RepeatedRows(rows.ravel(), real.size), rows.shape))
            done += rows.size
        self._places = RepeatedRows(places, done)

    def each_alone(self, mix: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`mix` of every document in [B, S, C], with zeros at padding."""
        flat = x.flatten(0, 1)
        mixed = [mix(rows.gather(flat).unflatten(0, shape)).flatten(0, 1) for rows, shape in self._groups]
        out: Tensor = self._places.gather(torch.cat(mixed)).unflatten(0, x.shape[:2])
        return out


def _mixers(call: Call) -> list[nn.Module]:
    name = call.patch.family.recurrent or ""
    found = (child(module, name) for layer in layers_of(call) for module in layer.modules())
    return [module for module in found if module is not None and not isinstance(module, nn.Conv1d)]


def _parts(mixers: list[nn.Module]) -> Iterator[nn.Module]:
    return (module for mixer in mixers for module in mixer.modules())


def _may_rely_on_rows(module: nn.Module) -> str | None:
    is_mixers_part = isinstance(module, nn.Conv1d) or origin.comes_from(type(module).forward, "fla")
    return origin.unknown_hook(module) if is_mixers_part else parts.why_unknown(module)


def require_separable(call: Call, batch: Batch, route: Route) -> None:
    """Refuse packed documents unless they will reach those layers, and nothing in them relies on the batch's rows."""
    if not (call.patch.family.recurrent and batch.splits.any()):
        return
    unknown = origin.unknown_hook(None) or next(filter(None, map(_may_rely_on_rows, _parts(_mixers(call)))), None)
    if route.keeps_mask or unknown:
        reason = route.reason if route.keeps_mask else f"a module in them has {unknown}"
        raise UnsupportedError(
            f"The batch holds packed documents, which the recurrent layers of {type(call.module).__name__} cannot "
            f"keep apart in this call: {reason}.\nGive each document a row of its own."
        )


def separate(call: Call, batch: Batch) -> Documents:
    """What to send the recurrent layers for a mask."""
    mixers = _mixers(call)
    for cls in set(map(type, mixers)):
        installer.replace(cls, "__call__", functools.partial(_wrap_call, cls))
    # A part that is sharded by itself gathers its weights at each call, and all ranks must make as many.
    is_sharded = any(has_hooks(x) or origin.comes_from(type(x).forward, "torch.distributed") for x in _parts(mixers))
    return Documents(batch.real, batch.splits, is_one_call=is_sharded)


def _wrap_call(owner: Any, stock: Callable[..., Any] | None) -> Callable[..., Any]:
    @compile_only_callees
    def __call__(mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        inherited = functools.partial(stock, mixer) if stock else super(owner, mixer).__call__
        if isinstance(kwargs.get("attention_mask"), Documents):
            return _call_for_documents(inherited, *args, **kwargs)
        return inherited(*args, **kwargs)

    return __call__


@never_compiled
def _call_for_documents(mixer: Callable[..., Tensor], hidden_states: Tensor, **kwargs: Any) -> Tensor:
    """A cache gets no state, since that of a packed batch cannot be continued. `seq_idx` marks the packed rows."""
    documents: Documents = kwargs.pop("attention_mask")
    others = {name: value for name, value in kwargs.items() if name != "seq_idx" and not caches.is_object(value)}
    return documents.each_alone(lambda rows: mixer(rows, **others), hidden_states)
