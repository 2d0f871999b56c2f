"""A base model's outputs: back in their stock shapes, with nothing left at padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._core.checks import Array, upload
from safeops._hf import caches
from safeops.attention.internal import Plan
from safeops.llama._family import Family
from safeops.llama._record import Batch

DOCUMENTS_FROM = "_safeops_packed_from"
"""On a cache: the first column at which a row has a second document."""


def _values(output: Any) -> list[Any]:
    return list(output.values()) if isinstance(output, dict) else list(output) if type(output) is tuple else [output]


def first(output: Any) -> Any:
    return _values(output)[0]


def with_item(output: Any, at: Any, value: Any) -> Any:
    if isinstance(output, dict):
        output[at] = value
        return output
    return (*output[:at], value, *output[at + 1 :]) if type(output) is tuple else value


def with_first(output: Any, value: Any) -> Any:
    return with_item(output, next(iter(output)) if isinstance(output, dict) else 0, value)


def with_loss(output: Any, loss: Tensor) -> Any:
    if isinstance(output, tuple):
        return (loss, *output)
    joined = type(output)(loss=loss)
    for name, value in output.items():  # Some were added later, and are no fields of its class.
        joined[name] = value
    return joined


def zero_padding(x: Tensor, real: Array) -> Tensor:
    return x.masked_fill(upload(~real, x.device)[..., None], 0)


def take_columns(x: Tensor, columns: Array) -> Tensor:
    return torch.take_along_dim(x, upload(columns, x.device)[..., None], 1)


def with_stock_shapes(output: Any, family: Family, plan: Plan, for_head: Tensor | None, repeats: bool) -> Any:
    """Padding gets zeros or, with `repeats`, its row's first real token. `for_head` replaces the first output."""
    real, layout = plan.real, plan.queries if plan.is_unpadded else None

    def restore(x: Tensor) -> Tensor:
        if x.ndim == 2:  # A router's logits have one axis for all tokens.
            shape = real.shape if layout is None else (1, max(layout.num_tokens, 1))
            return restore(x.unflatten(0, shape)).flatten(0, 1) if len(x) == shape[0] * shape[1] else x
        if layout is not None:
            x = plan.pad(x.squeeze(0) if layout.num_tokens else x[0, :0])
        if x.shape[:2] != real.shape or real.all():  # A hook may have pruned tokens.
            return x
        if repeats:
            return take_columns(x, np.where(real, np.arange(real.shape[1]), real.argmax(1)[:, None]))
        return x if layout is not None else zero_padding(x, real)

    if for_head is not None:
        output = with_first(output, _NOT_A_TENSOR)
    output = _map_per_token(output, family, restore)
    return output if for_head is None else with_first(output, for_head)


_NOT_A_TENSOR = object()


def _map_per_token(output: Any, family: Family, function: Callable[[Tensor], Tensor]) -> Any:
    done: dict[int, Tensor] = {}  # The last hidden state appears twice.

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim in (2, 3) and value.is_floating_point():
            if id(value) not in done:
                done[id(value)] = function(value)
            return done[id(value)]
        if isinstance(value, dict):
            for name in value.keys() & family.per_token_outputs:
                value[name] = visit(value[name])
        return type(value)(map(visit, value)) if type(value) in (tuple, list) else value

    return visit(output)


def note_documents_on_caches(output: Any, batch: Batch) -> None:
    for cache in map(caches.note_holder, _values(output)):
        if cache is None:
            continue
        if batch.splits.any():
            setattr(cache, DOCUMENTS_FROM, int(batch.splits.any(0).argmax()))
        elif getattr(cache, DOCUMENTS_FROM, -1) >= batch.past:  # It has been reset or cropped since.
            delattr(cache, DOCUMENTS_FROM)
