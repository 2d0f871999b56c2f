"""Running a base model's layers as its `Fit` says."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from safeops._core.backends import is_compiling
from safeops._core.checks import upload
from safeops._core.torch_private import compile_only_callees, never_compiled
from safeops._hf import ERA, checkpointing
from safeops.llama._state import Arguments
from safeops.llama.budget.choose import Fit
from safeops.llama.call.values import CURRENT, BaseCall, ModelPlan, layers_of


def _recompute(module: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
    """A compiled graph recomputes what it traced, whatever has changed since."""
    return checkpoint(
        function if is_compiling() else checkpointing.as_now(module, function), *args, use_reentrant=False
    )


_as_now = never_compiled(checkpointing.as_now)


@compile_only_callees
def run(call: BaseCall, forward: Callable[..., Any], arguments: Arguments) -> Any:
    """Each part keeps only its input, and runs again in the backward."""
    assert call.fit is not None
    if not call.fit.parts:
        return _run_once(call, forward, arguments, arguments["inputs_embeds"])
    outputs = []
    for part, part_arguments, embeds, tokens in _parts(call, arguments):
        once = _as_now(call.module, functools.partial(_run_once, part, forward, part_arguments))
        outputs.append((checkpoint(once, embeds, use_reentrant=False), tokens))
    return _joined(*zip(*outputs, strict=True))


@compile_only_callees
def _run_once(call: BaseCall, forward: Callable[..., Any], arguments: Arguments, embeds: Tensor) -> Any:
    token = CURRENT.set(call)
    try:
        with _switched(call):
            return forward(call.module, **{**arguments, "inputs_embeds": embeds})
    finally:
        CURRENT.reset(token)


@never_compiled
def _switched(call: BaseCall) -> Any:
    """The first layers are recomputed, whose activations would wait longest."""
    layers, fit = checkpointing.switchable(layers_of(call)), call.fit
    assert layers is not None
    assert fit is not None
    chosen = [_users_function(call, fit, x) or functools.partial(_recompute, x) for x in layers[: fit.recomputed]]
    return checkpointing.switched(layers, [*chosen, *[None] * (len(layers) - fit.recomputed)])


def _users_function(call: BaseCall, fit: Fit, layer: nn.Module) -> Callable[..., Any] | None:
    """The layer's own checkpointing, unless that may not run in a part, or may lose a gradient."""
    assert call.plan is not None
    assert call.batch is not None
    if fit.parts or (function := checkpointing.function_of(layer)) is None:
        return None
    has_other_outputs = call.plan.needs_one_graph or call.batch.wanted.router_logits
    return None if has_other_outputs and checkpointing.may_be_reentrant(function) else function


@never_compiled
def _parts(call: BaseCall, arguments: Arguments) -> list[tuple[BaseCall, Arguments, Tensor, int]]:
    plan, fit, embeds = call.plan, call.fit, arguments["inputs_embeds"]
    assert plan is not None
    assert plan.positions is not None
    assert fit is not None
    ends = np.cumsum([0, *filter(None, plan.lengths)])[np.cumsum(fit.parts)].tolist()
    starts, number = [0, *ends[:-1]], plan.real.cumsum().reshape(plan.real.shape) - 1
    pieces = embeds[:, : ends[-1]].split([end - start for start, end in zip(starts, ends, strict=True)], 1)
    parts = []
    for start, end, piece in zip(starts, ends, pieces, strict=True):
        real = plan.real & (start <= number) & (number < end)
        splits = plan.splits & real & (real.cumsum(1) > 1)
        part = ModelPlan(replace(plan.mask, keys=real), splits, plan.device, is_unpadded=True)
        tokens = slice(start, end) if end > start else slice(1)  # A stand-in keeps this rank in step with the others.
        part.positions = plan.positions[..., tokens]
        part.document_lengths = None if plan.document_lengths is None else plan.document_lengths[..., tokens]
        ids = upload(part.positions, plan.device)
        part_arguments = {**arguments, "inputs_embeds": None, "position_ids": ids, **ERA.in_place_of_mask(part)}
        stand_in = embeds[:, :1] if end == start else piece
        parts.append((replace(call, plan=part, position_ids=ids), part_arguments, stand_in, end - start))
    # A batch with no token has a stand-in of its own, which its caller expects back.
    return parts if plan.real.any() else [(*parts[0][:3], 1), *parts[1:]]


@never_compiled
def _joined(outputs: Sequence[Any], tokens: Sequence[int]) -> Any:
    """Every output of unpadded layers has its tokens on the last axis but one."""
    first = outputs[0]
    if isinstance(first, Tensor):
        return torch.cat([x[..., :count, :] for x, count in zip(outputs, tokens, strict=True)], -2)
    if isinstance(first, dict):
        for name in list(first):
            first[name] = _joined([output[name] for output in outputs], tokens)
    elif isinstance(first, tuple | list):
        return type(first)(_joined(items, tokens) for items in zip(*outputs, strict=True))
    return first
