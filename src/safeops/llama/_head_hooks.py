"""Hooks around the base model: on its head, on the output projection and on a wrapper."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._calls import parameter_names
from safeops._checks import on_host, upload
from safeops.llama import _compat, _fused, _hooks
from safeops.llama._loss import ORIGINS, CausalLoss, Origin
from safeops.llama._state import Outer, Seen, State
from safeops.padding import SequenceLayout


def attach_projection(state: State, projection: nn.Module | None) -> None:
    if isinstance(projection, nn.Linear) and not _hooks.has_any(projection):
        _hooks.add(projection, state, before_projection, after_projection)
        # First, before FSDP or DeepSpeed releases the weight.
        _hooks.add(projection, state, after=_fused.after_projection, first=True)


@on_host
def before_head(state: State, head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Leave the labels where the base model can fetch them along with the mask."""
    arguments = {**dict(zip(parameter_names(type(head).forward), args, strict=False)), **kwargs}
    loss = head.__dict__.get("_loss_function")
    is_stock = type(head).forward is state.family.cls("ForCausalLM").forward and _compat.has_stock_forward(head)
    config: Any = getattr(head, "config", None)
    vocabulary = config.vocab_size if is_stock and isinstance(loss, CausalLoss) and loss.own is None else None
    if isinstance(loss, CausalLoss):
        attach_projection(state, head._modules.get("lm_head"))  # resize_token_embeddings makes a new one.
    state.flight.outer = Outer(
        arguments=arguments,
        is_stock=is_stock,
        vocabulary=vocabulary,
        projection=head._modules.get("lm_head"),
        is_training=head.training,
        logit_cap=getattr(config, state.family.logit_cap, None) if state.family.logit_cap else None,
    )
    state.flight.last = state.flight.fused = None


@on_host
def after_head(state: State, head: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    flight = state.flight
    was_fused = flight.fused is not None
    flight.outer = flight.last = flight.fused_input = flight.fused = None
    if was_fused and output is not None:
        return _fused.without_logits(output)
    if isinstance(output, dict) and isinstance(logits := output.get("logits"), Tensor):
        ORIGINS.pop(logits, None)  # Frees the unpadded copy when no loss has.
    return None


def _first_column(x: Tensor, hidden: Tensor) -> int | None:
    """Where `x` starts if it is `hidden[:, start:stop]`."""
    if type(x) is not Tensor or x.ndim != 3 or x.shape[::2] != hidden.shape[::2] or x.numel() == 0:
        return None
    strides = zip(x.shape, x.stride(), hidden.stride(), strict=True)
    if (x.dtype, x.device) != (hidden.dtype, hidden.device) or any(n > 1 and a != b for n, a, b in strides):
        return None
    start, rest = divmod(x.data_ptr() - hidden.data_ptr(), hidden.stride(1) * hidden.element_size())
    return start if rest == 0 and 0 <= start <= hidden.shape[1] - x.shape[1] else None


@on_host
def before_projection(state: State, projection: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Run the output projection on real tokens if its input is the base model's output, untouched."""
    flight = state.flight
    flight.head_input, batch = None, flight.last
    if state.fused_loss and len(args) == 1:
        state.why_unfused = _fused.why_unfused(state, projection, args[0])
        if state.why_unfused is None:
            state.was_fused, flight.fused_input = True, args[0]
            return (args[0][:0],)
    hidden = batch.hidden.get() if batch and batch.hidden else None
    start = _first_column(args[0], hidden) if hidden is not None and len(args) == 1 else None
    if batch is None or start is None:
        return None
    columns = slice(start, start + args[0].shape[1])
    real = batch.real[:, columns]
    layout = None if real.all() else SequenceLayout._from_host(real, None, args[0].device)
    flight.head_input = batch, np.arange(batch.real.size).reshape(batch.real.shape)[:, columns], layout
    return None if layout is None else (layout.unpad(args[0]),)


@on_host
def after_projection(state: State, projection: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    if state.flight.head_input is None:
        return None
    batch, positions, layout = state.flight.head_input
    state.flight.head_input = None
    logits: Tensor = output if layout is None else layout.pad(output)
    unpadded = None if layout is None else output
    ORIGINS[logits] = Origin(batch=batch, positions=positions, unpadded=unpadded, seen=Seen(logits))
    return logits


@on_host
def after_sequence_scores(state: State, score: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    """Repeat each real token's scores over the padding after it, where a classifier may pool them."""
    batch = state.flight.last
    if batch is None or batch.real.all() or output.shape[:-1] != batch.real.shape:
        return None
    source = np.maximum.accumulate(np.where(batch.real, np.arange(batch.real.shape[1]), 0), axis=1)
    if _compat.VERSION < (4, 32):  # It takes the number of real tokens for the last one's column.
        source = np.broadcast_to(source[:, -1:], source.shape)
    return torch.take_along_dim(output, upload(source, output.device)[..., None], 1)
