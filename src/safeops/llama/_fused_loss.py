"""The fused loss: computed inside the output projection's own call, while a sharded weight is gathered."""

import threading
from typing import Any, NoReturn

from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.torch_private import never_compiled
from safeops._hf import origin
from safeops.errors import UnsupportedError
from safeops.llama import _projection
from safeops.llama._families import projection_of
from safeops.llama._loss_rule import ignore_index_of
from safeops.llama._record import CURRENT, Call
from safeops.loss.internal import tiled_loss

_ATTACHING = threading.Lock()


def why_not(call: Call) -> str | None:
    """Nothing here depends on a batch's contents, so all ranks decide alike."""
    head, projection = call.module, projection_of(call.module)
    if call.outer is not None or not origin.has_stock_forward(head):
        return "the call did not go through the stock causal-LM forward"
    if not (head.training and call.held_back):
        return "it needs labels, in training mode"
    if _projection.linear_map(projection) is None:
        return f"the head, a {type(projection).__module__}.{type(projection).__name__}, is not one plain linear map"
    if call.targets is None:
        return "the model has a loss function of its own"
    hooks = [hook for module in projection.modules() for hook in torch_private.forward_hooks(module)]
    if not all(origin.comes_from(hook, "safeops", "torch.distributed.fsdp", "deepspeed") for hook in hooks):
        return "a hook on the head needs the logits"
    return None


def attach(call: Call) -> None:
    """At the first fused call, since resizing the vocabulary makes a new module. Replicas share their hooks."""
    linear = call.fused_linear = _projection.linear_map(projection_of(call.module))
    with _ATTACHING:
        if linear is not None and compute_loss not in torch_private.forward_hooks(linear):
            linear.register_forward_pre_hook(take_input)
            linear.register_forward_hook(compute_loss, prepend=True)  # Before a sharded weight is released.


def detach(module: nn.Module) -> None:
    torch_private.remove_hooks(module, take_input, compute_loss)


def _fused_call(linear: nn.Module) -> Call | None:
    call = CURRENT.get()
    return call if call is not None and call.strategy == "fused" and call.fused_linear is linear else None


@never_compiled
def take_input(linear: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
    """Leave the projection no rows to compute."""
    if (call := _fused_call(linear)) is None:
        return None
    # Only now has FSDP or Accelerate put the weight in place.
    weight = _projection.stored_weight(linear)
    if type(weight) not in (nn.Parameter, Tensor) or type(args[0]) is not Tensor or weight.is_meta:
        call.patch.report.why_unfused = "the head is quantised, offloaded or tensor-parallel"
        return None
    call.fused_input = args[0]
    return (args[0][:0],)


@never_compiled
def compute_loss(linear: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    """In place of the logits, return a 0 that carries the summed loss's gradient past any sharding hooks.

    A head's soft cap leaves both that value and that gradient as they are, and its scale is divided out here.
    """
    call = _fused_call(linear)
    if call is None or call.fused_input is None or call.targets is None or call.head is None:
        return None
    (weight, bias), scale = _projection.weight_and_bias(linear), call.head.scale(call.module)
    x = call.fused_input.to(weight.device)
    if scale != 1:
        x, bias = x * scale, None if bias is None else bias * scale
    total = tiled_loss(
        x,
        weight,
        bias,
        call.targets[call.batches[-1].real.ravel()[call.kept]],
        reduction="sum",
        ignore_index=ignore_index_of(call.arguments),
        softcap=call.head.cap(call.module),
    )
    call.fused_total = total.detach()
    return (total - total.detach()) / scale


class _NoLogitsError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that code which merely probes an output with `hasattr` goes on."""


class NoLogits:
    """Stands where the logits would be, and says why they are not."""

    def __init__(self, gathered: object = None) -> None:
        """DataParallel joins outputs as `type(part)(map(join, zip(*parts)))`, which reads nothing until asked."""

    def __iter__(self) -> "NoLogits":
        return self

    def _refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _NoLogitsError(
            "There are no logits: the model was patched with fused_loss=True and given labels in training.\n"
            "To get them, call it without labels or in eval mode, or patch it with fused_loss=False."
        )

    __getattr__ = __getitem__ = __len__ = __next__ = __array__ = __neg__ = __matmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __pow__ = _refuse
    __torch_function__: Any = classmethod(_refuse)

    def __repr__(self) -> str:
        return "<no logits: fused_loss=True>"
