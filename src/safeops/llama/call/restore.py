"""A base model's outputs: back in their stock shapes, with a constant at padding."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.backends import is_compiling
from safeops._core.checks import Array, upload
from safeops._core.torch_private import compile_only_callees
from safeops._hf import ERA, caches, installer, lazy_cache
from safeops.attention.internal import Plan
from safeops.llama.call.check import is_generating
from safeops.llama.call.values import CURRENT, BaseCall, layers_of

HIDDEN_AT_PADDING = 2**-10
"""Not 0, which retrievers would divide by. Every dtype holds it exactly."""

_NOT_A_TENSOR = object()
_PER_TOKEN = ("last_hidden_state", "hidden_states", "router_logits")


def _items(output: Any) -> list[tuple[Any, Any]]:
    return list(
        output.items() if isinstance(output, dict) else enumerate(output if type(output) is tuple else [output])
    )


def first(output: Any) -> Any:
    return _items(output)[0][1]


def with_item(output: Any, at: Any, value: Any) -> Any:
    if isinstance(output, dict):
        output[at] = value
        return output
    return (*output[:at], value, *output[at + 1 :]) if type(output) is tuple else value


def with_loss(output: Any, loss: Tensor) -> Any:
    if isinstance(output, tuple):
        return (loss, *output)
    joined = type(output)(loss=loss)
    for name, value in output.items():  # Some were added later, and are no fields of its class.
        joined[name] = value
    return joined


def fill_padding(x: Tensor, real: Array, value: float) -> Tensor:
    return x.masked_fill(upload(~real, x.device)[..., None], value)


def unpad(plan: Plan, x: Tensor) -> Tensor:
    """[B, S, ...] to [1, T, ...]."""
    x = plan.unpad(x)
    if plan.tokens_computed == 0:
        # One stand-in token, so that this rank runs the same modules and collectives as the others.
        x = torch.cat((x, x.new_zeros(1, *x.shape[1:])))
    return x[None]


def _pad(plan: Plan, x: Tensor) -> Tensor:
    return plan.pad(x.squeeze(0) if plan.tokens_computed else x[0, :0])


def _for_caller(plan: Plan, x: Tensor, value: float = HIDDEN_AT_PADDING) -> Tensor:
    """[B, S, C], from what the layers see."""
    x = _pad(plan, x) if plan.is_unpadded else x
    is_done = x.shape[:2] != plan.real.shape or plan.real.all() or (plan.is_unpadded and value == 0)
    return x if is_done else fill_padding(x, plan.real, value)  # A hook may have pruned tokens.


def caches_of(call: BaseCall, output: Any) -> Any:
    """Note on each cache what a later call must know of this batch."""
    batch, plan = call.batch, call.plan
    assert batch is not None
    assert plan is not None
    # After the blocks of a 4-D mask, the next mask says what its tokens see. Recurrent layers would not heed it.
    bars_continuing = batch.mask.blocks is None or call.patch.family.recurrent is not None
    for at, value in _items(output):
        if isinstance(value, lazy_cache.Recorder):
            pad = None if plan.shifts_positions else functools.partial(_pad, plan)
            value = value.finish(call.module.config, pad, is_read=call.route.fills_cache == "at once")
            output = with_item(output, at, value)
        caches.add_note(value, batch.past, ~batch.real, batch.splits & bars_continuing)
    return output


def watch_layers(call: BaseCall) -> None:
    """Send each layer's input through its padded form, which then lies on the way to the loss."""
    is_recomputed = getattr(call.module, "gradient_checkpointing", False) and not ERA.checkpoints_inside_layer_call
    if call.route.watches_hidden_states and not is_recomputed:
        for cls in set(map(type, layers_of(call))):
            installer.replace(cls, "__call__", functools.partial(_wrap_layer_call, cls))


def _wrap_layer_call(owner: Any, stock: Callable[..., Any] | None) -> Callable[..., Any]:
    @compile_only_callees
    def __call__(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if args and not is_compiling():
            call = CURRENT.get()
            if isinstance(call, BaseCall) and call.route.watches_hidden_states and layer in layers_of(call):
                args = _watched(call, args[0]), *args[1:]
        return stock(layer, *args, **kwargs) if stock else super(owner, layer).__call__(*args, **kwargs)

    return __call__


def _watched(call: BaseCall, x: Any) -> Any:
    if call.plan is None or not (isinstance(x, Tensor) and x.ndim == 3 and x.requires_grad) or id(x) in call.watched:
        return x
    padded = _for_caller(call.plan, x)
    # The layers get zeros at padding, which leave a recurrent state empty.
    again = unpad(call.plan, padded) if call.plan.is_unpadded else _for_caller(call.plan, padded, 0)
    call.watched.update({id(x): (x, padded), id(again): (again, padded)})
    return again


def last_hidden_state(call: BaseCall, output: Any) -> Any:
    """As the layers left it, for a head to go on with."""
    return _watched(call, first(output)) if call.route.watches_hidden_states else first(output)


def with_stock_shapes(call: BaseCall, output: Any, for_head: Tensor | None) -> Any:
    """`for_head` replaces the first output."""
    plan = call.plan
    assert plan is not None
    if plan.is_unpadded or not plan.real.all():
        at = _items(output)[0][0]
        output = _restored(call, output if for_head is None else with_item(output, at, _NOT_A_TENSOR))
    return output if for_head is None else with_item(output, _items(output)[0][0], for_head)


def _restored(call: BaseCall, value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim in (2, 3) and value.is_floating_point():
        if id(value) not in call.watched:  # The last hidden state appears twice.
            call.watched[id(value)] = value, _restored_tensor(call, value)
        return call.watched[id(value)][1]
    if isinstance(value, dict):
        for name in value.keys() & _PER_TOKEN:
            value[name] = _restored(call, value[name])
    return type(value)(_restored(call, x) for x in value) if type(value) in (tuple, list) else value


def _restored_tensor(call: BaseCall, x: Tensor) -> Tensor:
    plan = call.plan
    assert plan is not None
    real = plan.real
    if x.ndim == 2:  # A router's logits have one axis for all tokens.
        shape = (1, max(plan.tokens_computed, 1)) if plan.is_unpadded else real.shape
        return _for_caller(plan, x.unflatten(0, shape), 0).flatten(0, 1) if len(x) == shape[0] * shape[1] else x
    x = _for_caller(plan, x)
    if x.shape[:2] == real.shape and call.arguments.get("output_hidden_states") and is_generating(call):
        # Contrastive search takes cosines with every column. A row's first token changes no maximum.
        columns = np.where(real, np.arange(real.shape[1]), real.argmax(1)[:, None])
        return torch.take_along_dim(x, upload(columns, x.device)[..., None], 1)
    return x
