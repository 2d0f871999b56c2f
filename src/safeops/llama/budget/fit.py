"""One call's budget: the facts that `choose` needs, and the ranks' agreement on its answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safeops._core.backends import compute_dtype, is_transformed, kind_of
from safeops._core.memory import free_on_gpu, readable
from safeops._hf import checkpointing, trainer
from safeops.errors import InsufficientMemoryError, UnsupportedError
from safeops.llama.budget.choose import Fit, Needs, choose
from safeops.llama.budget.measure import layer_costs
from safeops.llama.call.values import Batch, Call, ModelPlan, Route, Survey, layers_of
from safeops.loss.internal import STRIP_ROWS

_MARGIN = 0.1
"""The share of the free memory that "auto" leaves for fragmentation and kernels' workspaces."""


def applies(call: Call, survey: Survey, batch: Batch) -> bool:
    return call.patch.settings.activation_budget is not None and survey.is_training and batch.wanted.gradients


def without_cache(call: Call, batch: Batch) -> Batch:
    if batch.wanted.cache != "by default":
        return batch
    message = "With an activation_budget, a training call makes no cache. If you need one, pass use_cache=True."
    call.patch.report.warn_once("no cache", message)
    call.arguments["use_cache"] = False
    return replace(batch, wanted=replace(batch.wanted, cache="none"))


def for_call(
    call: Call, survey: Survey, batch: Batch, route: Route, plan: ModelPlan, forward: Callable[..., Any]
) -> Fit | None:
    """None if the user's own checkpointing stands. "auto" refuses nothing, since the call may fit all the same."""
    wanted, report = call.patch.settings.activation_budget, call.patch.report
    layers = checkpointing.switchable(layers_of(call))
    if why_not := _why_not(survey, batch, layers, plan.device if wanted == "auto" else None):
        _go_without(call, why_not)
        return None
    assert layers is not None
    weights = list((call.outer or call).module.parameters())  # Nothing tells us when one is frozen or gets a gradient.
    try:
        costs = layer_costs(call, survey, layers, weights, forward)
    except (MemoryError, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # A hook may hold tensors of this batch's shape.
        _go_without(call, "its layers cannot be measured on a few tokens", error)
        return None
    needs = _needs(call, batch, route, plan, costs)
    groups, why_whole = _sharding_groups(layers[0]), _why_whole(call, route)
    if isinstance(wanted, int):
        fit = choose(needs, wanted, why_whole)
    else:
        fit = _within_free_memory(call, layers, weights, needs, why_whole, _room(layers, plan.device, bool(groups)))
    fit = _agreed(fit, len(needs.lengths), why_whole, groups, plan.device) if groups else fit
    report.recomputed, report.parts, report.why_recomputed = fit.recomputed, len(fit.parts) or 1, fit.reason
    report.has_trained = True
    if fit.is_over:
        advice = "Shorten the longest sequence, or use a smaller batch."
        if needs.logits > fit.peak / 4 and route.strategy != "fused":
            advice = f"Up to {readable(needs.logits)} of that is for logits, which fused_loss=True does not hold."
        if wanted != "auto":
            raise InsufficientMemoryError(f"This batch does not fit: {fit.reason}.\n{advice}")
        report.warn_once("over", f"This batch may not fit: {fit.reason}. {advice}")
    return fit


def _go_without(call: Call, reason: str, error: Exception | None = None) -> None:
    report, why_not = call.patch.report, reason if error is None else f"{reason} ({type(error).__name__}: {error})"
    if call.patch.settings.activation_budget != "auto":
        raise UnsupportedError(f'activation_budget cannot be kept: {why_not}.\nPass None or "auto".') from error
    report.recomputed, report.parts, report.why_recomputed = None, 1, f"your own checkpointing stands: {why_not}"
    report.warn_once(reason, f'activation_budget="auto" has no effect on this call: {why_not}.')


def _why_not(
    survey: Survey, batch: Batch, layers: Sequence[nn.Module] | None, auto_on: torch.device | None
) -> str | None:
    if auto_on is not None and kind_of(auto_on) != "cuda":
        return f"the free memory of {auto_on} is not known"
    if layers is None:
        return "its layers cannot be checkpointed one by one, as they can from transformers 4.53"
    if getattr(layers[0], "_is_replica", False):
        return "the replicas of DataParallel list no weights"
    if not survey.has_stock_loop:
        return "the model has its own layer loop"
    if batch.wanted.cache == "passed" or (batch.wanted.cache != "none" and not survey.is_checkpointed):
        return "a recomputed layer fills no cache, and this call has one"
    return "torch.func cannot recompute" if is_transformed() else None


def _why_whole(call: Call, route: Route) -> str | None:
    if route.path != "whole_stack":
        return route.reason
    if route.watches_hidden_states:
        return "its hidden states are asked for"
    family = call.patch.family
    has_others = any(call.arguments.get(name) is not None for name in family.per_token_inputs)
    return "its layers have inputs of their own" if has_others or family.from_ids else None


def _needs(call: Call, batch: Batch, route: Route, plan: ModelPlan, costs: Sequence[tuple[int, int]]) -> Needs:
    base, real = call.module, int(batch.real.sum())
    size = compute_dtype(plan.device, base.dtype).itemsize
    vocabulary = base.config.vocab_size if call.patch.head_classes else 0
    if route.strategy == "fused":
        logits = min(real, STRIP_ROWS) * size
    elif call.outer and (tile := trainer.logits_tile(call.outer.arguments)):
        logits, vocabulary = min(batch.real.size, tile[0]) * (size + 12), min(vocabulary, tile[1])
    elif route.checks_labels_early:  # Padded for the caller; for the loss, and their gradient.
        logits = (batch.real.size + 2 * real) * size
    else:  # Someone else makes the loss, most often from a float32 copy, its log-softmax and their gradient.
        logits = batch.real.size * (size + 12)
    return Needs(
        layers=costs,
        hidden=base.config.hidden_size * base.dtype.itemsize,
        logits=logits * vocabulary,
        positions=batch.real.size,
        tokens=plan.tokens_computed if plan.is_unpadded else batch.real.size,
        lengths=[length for length in plan.lengths if length],
    )


def _local(weight: Any) -> Tensor:
    part: Tensor = weight.to_local() if hasattr(weight, "to_local") else weight
    return part


def _room(layers: Sequence[nn.Module], device: torch.device, is_sharded: bool) -> float:
    firsts = (next(layer.parameters(), None) for layer in layers)
    # Offloaded weights are not where they will be used.
    devices = {device, *(_local(weight).device for weight in firsts if weight is not None)}
    room = (1 - _MARGIN) * min(free_on_gpu(each) for each in devices if kind_of(each) == "cuda")
    if is_sharded:  # A layer is gathered whole, with the next one and its gradients.
        room -= 3 * sum(getattr(w, "ds_numel", w.numel()) * w.element_size() for w in layers[0].parameters())
    return room


def _within_free_memory(
    call: Call, layers: Sequence[nn.Module], weights: Sequence[Tensor], needs: Needs, why_whole: str | None, room: float
) -> Fit:
    """What earlier forwards hold is in use already. What is still to come is taken off first."""
    trained = [(_local(weight).nbytes, weight.grad is None) for weight in weights if weight.requires_grad]
    gradients, missing = sum(size for size, _ in trained), sum(size for size, is_missing in trained if is_missing)
    checkpointed = sum(checkpointing.function_of(layer) is not None for layer in layers)
    if checkpointed:
        # Half at most goes to speed, since another forward may come before this one's backward.
        state = 0 if call.patch.report.has_trained else 2 * gradients  # The optimizer has made none yet.
        spare = choose(needs, max(int(room - missing - state) // 2, 0))
        if spare.recomputed < checkpointed:
            return spare
    fit = choose(needs, max(int(room - missing), 0), why_whole)
    if fit.parts:  # Their gradients are summed apart from those of earlier batches.
        parted = choose(needs, max(int(room - gradients), 0))
        if not parted.is_over or parted.peak + gradients < needs.peak(len(layers)):
            return parted
        return choose(needs, max(int(room - missing), 0), "their gradients would take more than that saves")
    return replace(fit, recomputed=max(fit.recomputed, checkpointed))


def _sharding_groups(layer: nn.Module) -> list[Any]:
    """The process groups whose ranks gather this layer's weights together, under FSDP or ZeRO-3."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    for weight in layer.parameters():
        if hasattr(weight, "device_mesh"):
            return list(weight.device_mesh.get_all_groups())
        if hasattr(weight, "ds_process_group"):
            return [weight.ds_process_group]
        if getattr(weight, "_fsdp_flattened", False):
            return [None]
    return []


def _agreed(fit: Fit, documents: int, why_whole: str | None, groups: Sequence[Any], device: torch.device) -> Fit:
    """Each part and each recomputed layer gathers weights, so all ranks take the most that any needs."""
    most = torch.tensor([fit.recomputed, len(fit.parts), fit.is_over, why_whole is not None], device=device)
    for group in groups:
        dist.all_reduce(most, dist.ReduceOp.MAX, group)
    recomputed, count, is_over, must_be_whole = most.tolist()
    parts = [] if must_be_whole or not count else list(fit.parts or [documents])
    parts += [0] * (count - len(parts)) if parts else []
    is_over = bool(is_over or (must_be_whole and count))
    is_ours = (recomputed, len(parts), is_over) == (fit.recomputed, len(fit.parts), fit.is_over)
    reason = fit.reason if is_ours else f"another rank needs more than this one, where {fit.reason}"
    return replace(fit, recomputed=recomputed, parts=parts, reason=reason, is_over=is_over)
