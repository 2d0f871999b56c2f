"""The balancing loss of a mixture of experts, over real tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from safeops._core.checks import upload
from safeops._core.torch_private import never_compiled
from safeops._hf import installer
from safeops.llama.call.values import HeadCall, current_causal_head
from safeops.llama.families.family import Family


def install(family: Family) -> None:
    installer.wrap(family.module, "load_balancing_loss_func", _over_real_tokens)


@never_compiled
def _over_real_tokens(stock: Callable[..., Any], gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock weighs each token by the head's mask, which is right only for the plain 0/1 spelling."""
    if (call := current_causal_head()) is None:
        return stock(gate_logits, *args, **kwargs)
    real = call.results.rules[-1].batch.real if call.results.rules else None
    if (
        real is None
        or not (isinstance(gate_logits, tuple) and gate_logits)
        or gate_logits[0].shape[:-1].numel() != real.size
    ):
        loss = stock(gate_logits, *args, **kwargs)
    elif real.any():
        mask = upload(real.astype(np.int64), gate_logits[0].device)
        loss = stock(gate_logits, *args[:2], **{**kwargs, "attention_mask": mask})
    else:  # 0, and not NaN.
        loss = gate_logits[0].sum() * 0
    call.results.balancing_loss = loss
    return loss


def with_balancing_loss(call: HeadCall, loss: Tensor) -> Tensor:
    """What a stock head would have made of its loss, had it been given the labels."""
    if not isinstance(call.results.balancing_loss, Tensor):
        return loss
    head, name = call.module, call.patch.family.balancing_weight
    weight: float = getattr(head if hasattr(head, name) else head.config.get_text_config(), name)
    return loss + weight * call.results.balancing_loss.to(loss.device)
