"""The fused loss: computed inside the output projection's own call, while a sharded weight is gathered."""

from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from safeops._checks import on_host
from safeops.errors import UnsupportedError
from safeops.llama import _compat
from safeops.llama._state import State
from safeops.loss._linear import tiled_loss


def why_unfused(state: State, projection: Any, x: Tensor) -> str | None:
    """Nothing here depends on a batch's contents, so all ranks decide alike."""
    outer, batch = state.flight.outer, state.flight.last
    if outer is None or not outer.is_stock or outer.vocabulary is None:
        return "the call did not go through the stock causal-LM forward and loss"
    if not outer.is_training or batch is None or batch.targets is None:
        return "it needs labels, in training mode"
    weight, hooks = projection.weight, projection._forward_hooks.values()
    is_plain = type(projection).forward is nn.Linear.forward and _compat.has_stock_forward(projection)
    if not is_plain or outer.projection is not projection or type(weight) not in (nn.Parameter, Tensor):
        return "the head is not a plain nn.Linear"
    if weight.is_meta or type(x) is not Tensor:
        return "the head is offloaded or tensor-parallel"
    if not all(_compat.comes_from(hook, "safeops", "torch.distributed.fsdp", "deepspeed") for hook in hooks):
        return "a hook on the head needs the logits"
    return None


@on_host
def after_projection(state: State, projection: nn.Linear, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    """In place of the logits, return a 0 that carries the summed loss's gradient past any sharding hooks.

    A head's soft cap leaves both that value and that gradient as they are.
    """
    flight = state.flight
    x, flight.fused_input = flight.fused_input, None
    if x is None or flight.outer is None or flight.last is None or flight.last.targets is None:
        return None
    targets, ignore = flight.last.targets, flight.outer.arguments.get("ignore_index", -100)
    x, weight, cap = x.to(projection.weight.device), projection.weight, flight.outer.logit_cap
    total = tiled_loss(x, weight, projection.bias, targets, reduction="sum", ignore_index=ignore, softcap=cap)
    flight.fused = total.detach(), int(np.count_nonzero(targets != ignore))
    return total - total.detach()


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


def without_logits(output: Any) -> Any:
    if isinstance(output, dict):
        output["logits"] = NoLogits()
        return output
    return (output[0], NoLogits(), *output[2:])
