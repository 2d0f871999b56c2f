"""The fused loss: computed inside the output projection's own call, while a sharded weight is gathered."""

from typing import Any, NoReturn

from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.torch_private import never_compiled
from safeops._core.torch_private_fakes import Fake
from safeops._hf import origin
from safeops.errors import UnsupportedError
from safeops.llama.call.values import HeadCall, Route, current_causal_head
from safeops.llama.families.declared import projection_of
from safeops.llama.heads import projection, rule
from safeops.loss.internal import tiled_loss


def why_not(call: HeadCall) -> str | None:
    head, module = call.module, projection_of(call.module)
    if call.outer is not None or not origin.has_stock_forward(head):
        return Route.why_unfused
    if not (head.training and call.held_back):
        return "it needs labels, in training mode"
    if projection.linear_map(module) is None:
        return f"the head, a {type(module).__module__}.{type(module).__name__}, is not one plain linear map"
    if rule.users_loss(head) is not None:
        return "the model has a loss function of its own"
    hooks = [hook for part in module.modules() for hook in torch_private.forward_hooks(part)]
    if not all(origin.comes_from(hook, "safeops", "torch.distributed.fsdp", "deepspeed") for hook in hooks):
        return "a hook on the head needs the logits"
    return None


def attach(head: nn.Module) -> None:
    if (linear := projection.linear_map(projection_of(head))) is not None:
        projection.add_hook(linear, compute_loss, take_input, is_first=True)  # Before a sharded weight is released.


def _fused_call(linear: nn.Module) -> HeadCall | None:
    call = current_causal_head()
    is_fused = call is not None and call.results.rules and call.results.rules[-1].strategy == "fused"
    return call if call and is_fused and projection.linear_map(projection_of(call.module)) is linear else None


@never_compiled
def take_input(linear: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
    """Leave the projection no rows to compute."""
    if (call := _fused_call(linear)) is None:
        return None
    # Only now has FSDP or Accelerate put the weight in place.
    weight = projection.stored_weight(linear)
    if type(weight) not in (nn.Parameter, Tensor, Fake) or type(args[0]) not in (Tensor, Fake) or weight.is_meta:
        call.patch.report.why_unfused = "the head is quantised, offloaded or tensor-parallel"
        return None
    call.results.fused_input = args[0]
    return (args[0][:0],)


@never_compiled
def compute_loss(linear: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    """In place of the logits, return a 0 that carries the summed loss's gradient past any sharding hooks.

    A head's soft cap leaves both that value and that gradient as they are, and its scale is divided out here.
    """
    call = _fused_call(linear)
    if call is None or call.results.fused_input is None or call.head is None:
        return None
    head_rule = call.results.rules[-1]
    assert head_rule.targets is not None
    (weight, bias), scale = projection.weight_and_bias(linear), call.head.scale(call.module)
    x = call.results.fused_input.to(weight.device)
    if scale != 1:
        x, bias = x * scale, None if bias is None else bias * scale
    total = tiled_loss(
        x,
        weight,
        bias,
        head_rule.targets[head_rule.batch.real.ravel()[head_rule.kept]],
        reduction="sum",
        ignore_index=rule.ignore_index_of(call.arguments),
        softcap=call.head.cap(call.module),
    )
    call.results.fused_total = total.detach()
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
