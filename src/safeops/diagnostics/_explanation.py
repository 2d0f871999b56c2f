"""The note on an out-of-memory error. Each cause is a function that gives its finding and the fix, or None."""

import contextlib
import math
from collections.abc import Callable

import torch

from safeops._core.memory import readable
from safeops.diagnostics._failure import Failure, examine
from safeops.diagnostics._holdings import ACTIVATIONS, EARLIER, GRADIENTS, LOGITS, STATE, WEIGHTS
from safeops.diagnostics._memory import estimate_memory
from safeops.errors import SafeOpsError

_LARGE_SHARE = 0.2
"""Of the GPU. What holds less is listed, and is not named as a cause."""
_UNSEEN = "in use, holder not found"
_OPTIMIZERS: dict[type, str] = {torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}


def explain(error: BaseException) -> str:
    failure = examine(error)
    lines = [f"safeops: {failure.device} has {readable(failure.total)}."]
    if rows := {name: size for name, size in _parts(failure).items() if 100 * size >= failure.total}:
        lines[0] += " What holds it:"
        lines += [f"  {name:{max(map(len, rows))}} {readable(size):>11}" for name, size in rows.items()]
    asked = f"The request for {readable(failure.requested)}" if failure.requested else "The request"
    lines += [f"{asked} came {failure.place}."] * bool(failure.place)
    for causes in _CAUSES:
        if findings := [finding for cause in causes if (finding := cause(failure))]:
            return "\n".join(lines + findings[:2])
    return "\n".join(lines)


def _parts(failure: Failure) -> dict[str, int]:
    parts = {
        **failure.held.parts,
        _UNSEEN: failure.allocated - failure.held.parts.total(),
        "reserved but unused": failure.cached,
        "other processes and the CUDA context": failure.others,
    }
    return dict(sorted(parts.items(), key=lambda item: -item[1]))


def _is_large(failure: Failure, size: int) -> bool:
    return size >= _LARGE_SHARE * failure.total


def _fixed_state(failure: Failure) -> str | None:
    model, optimizer = failure.model, failure.optimizer
    if model is None or failure.steps > 1 or any(x.is_cuda and x.device != failure.device for x in model.parameters()):
        return None  # It has fitted before, or this GPU has only a part of it.
    stepped = {x for group in optimizer.param_groups for x in group["params"]} if optimizer else set()
    with contextlib.suppress(SafeOpsError):  # A model whose weights cannot be counted.
        report = estimate_memory(model, optimizer=_OPTIMIZERS.get(type(optimizer), "sgd"))
        room = failure.total - failure.others * (not _is_large(failure, failure.others))
        if (weights := report.parts[WEIGHTS]) > room and failure.phase == "elsewhere":
            return (
                f"The weights alone take {readable(weights)}, so no batch can fit. "
                "Load them in fewer bits, or spread them over several GPUs."
            )
        is_whole = failure.held.parts[WEIGHTS] >= weights  # Not sharded, and not offloaded.
        if is_whole and report.total_bytes > room and all(x in stepped for x in model.parameters() if x.requires_grad):
            enough = [name for name, size in report.savings.items() if report.total_bytes - size < 0.8 * room]
            change = enough[-1] if enough else next(iter(report.savings), None)
            fix = f" Use {change}, which saves {readable(report.savings[change])}." if change else ""
            return (
                f"The weights, gradients and optimizer state alone take {readable(report.total_bytes)}, "
                f"so a smaller batch cannot help.{fix}"
            )
    return None


def _other_process(failure: Failure) -> str | None:
    if not _is_large(failure, failure.others):
        return None
    return (
        f"{readable(failure.others)} is held outside this process's tensors. "
        "Find the other process with nvidia-smi and stop it, or pick a free GPU with CUDA_VISIBLE_DEVICES."
    )


def _kept_graphs(failure: Failure) -> str | None:
    if not _is_large(failure, size := failure.held.parts[EARLIER]):
        return None
    return (
        f"The graphs of {failure.held.passes} forward passes are alive, and the earlier ones hold {readable(size)}. "
        "What you keep from a step keeps its graph: "
        "use total += loss.item() and outputs.append(out.detach()), and evaluate under torch.no_grad()."
    )


def _kept_tensors(failure: Failure) -> str | None:
    size, count, shape = failure.held.largest_group
    fewest = {"elsewhere": 1, "step": math.inf}.get(failure.phase, 8)  # A pass has a few such tensors of its own.
    if count < fewest or not _is_large(failure, size):
        return None
    return (
        f"Tensors like one of shape {shape}, {count} in all, hold {readable(size)} outside the model and autograd. "
        "If they are collected outputs, reduce each as it comes or move it with .cpu()."
    )


def _fragmentation(failure: Failure) -> str | None:
    if not (failure.cached >= failure.requested > 0 and _is_large(failure, 2 * failure.cached)):
        return None
    return (
        f"The memory is fragmented: {readable(failure.cached)} is reserved but unused, in pieces that cannot serve "
        "the request. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )


def _optimizer_step(failure: Failure) -> str | None:
    if failure.phase != "step":
        return None
    fixed = sum(failure.held.parts[part] for part in (WEIGHTS, GRADIENTS, STATE))
    can_fuse = type(failure.optimizer) in _OPTIMIZERS and not getattr(failure.optimizer, "defaults", {}).get("fused")
    fix = "Pass it fused=True, which makes no temporary copies." if can_fuse else "Use one with less state, or LoRA."
    return f"The optimizer needs more than the {readable(fixed)} of weights, gradients and state so far. {fix}"


def _gradients_in_evaluation(failure: Failure) -> str | None:
    size = failure.held.parts[ACTIVATIONS] + failure.held.parts[LOGITS]
    if not failure.batch or failure.model is None or failure.model.training or not _is_large(failure, size):
        return None
    return (
        f"The model is in eval mode with gradients on, and its graph holds {readable(size)}. "
        "Unless a backward follows, run it under torch.no_grad()."
    )


def _long_batch(failure: Failure) -> str | None:
    """Nothing is recorded before the error, so the evidence is the steps that did fit, and the batch's mask."""
    mask, found = failure.batch.get("attention_mask"), []
    if failure.steps > 1:  # The first ran without the optimizer's state.
        shapes = [f" ({name} {tuple(x.shape)})" for name, x in failure.batch.items()]
        found.append(f"{failure.steps} steps fitted before this batch{''.join(shapes[:1])}.")
    if mask is not None and mask.ndim == 2 and mask.numel() and not mask.is_meta:
        lengths = mask.cpu().count_nonzero(1)
        if (longest := int(lengths.max())) >= 2 * (median := int(lengths.median())):
            found.append(f"The batch's longest row has {longest:,} tokens, and its median row {median:,}.")
    if not found or not _is_large(failure, _for_the_batch(failure)):
        return None
    return f"{' '.join(found)} If it is unusually long, cap the length, or make batches by their number of tokens."


def _for_the_batch(failure: Failure) -> int:
    """A backward that fails lets go of the gradients on their way, so that they cannot be found."""
    unseen = _parts(failure)[_UNSEEN] * (failure.phase == "backward")
    return failure.held.parts[ACTIVATIONS] + failure.held.parts[LOGITS] + unseen + failure.requested


def _logits(failure: Failure) -> str | None:
    held = failure.held
    copies = [width * math.prod(shape) for shape in held.logit_shapes for width in (2, 4)]
    is_request = failure.is_in_head or any(math.isclose(size, failure.requested, rel_tol=0.01) for size in copies)
    size = held.parts[LOGITS] + failure.requested * is_request
    if not _is_large(failure, size) or size < held.parts[ACTIVATIONS] / 2:
        return None
    shape = f" of shape {max(held.logit_shapes, key=lambda each: (math.prod(each), len(each)))}" if copies else ""
    return (
        f"The logits{shape} take {readable(size)}{', with this request' * is_request}. The fused loss never holds "
        "them: pass --fused-loss to safeops run, or use safeops.loss.linear_cross_entropy."
    )


def _activations(failure: Failure) -> str | None:
    if not failure.held.parts[ACTIVATIONS] or not _is_large(failure, _for_the_batch(failure)):
        return None
    if failure.requested > failure.total:  # No saving would make room for it.
        return None
    names = ("is_activation_checkpointing", "is_gradient_checkpointing")  # The second is deprecated in 5.x.
    is_on = next((getattr(failure.model, name) for name in names if hasattr(failure.model, name)), False)
    return (
        f"One pass has saved {readable(failure.held.parts[ACTIVATIONS])} for its backward. "
        f"{'Lower' if is_on else 'Turn on gradient checkpointing, or lower'} the batch size and accumulate gradients."
    )


def _unseen(failure: Failure) -> str | None:
    if not _is_large(failure, size := _parts(failure)[_UNSEEN]):
        return None
    return (
        f"No Python object now holds {readable(size)} of what was in use. A C++ library has it, or the error freed it, "
        "as it does the results of a list comprehension. If those were outputs, detach them."
    )


def _one_request(failure: Failure) -> str | None:
    if failure.requested <= failure.total:
        return None
    return "That one tensor is larger than the GPU. Check the shapes at that call, where a broadcast may be unmeant."


_CAUSES: tuple[tuple[Callable[[Failure], str | None], ...], ...] = (
    (_fixed_state,),
    (_other_process, _kept_graphs, _kept_tensors, _fragmentation),
    (_optimizer_step,),
    (_gradients_in_evaluation, _long_batch, _logits),
    (_one_request, _activations),
    (_unseen,),
)
"""The first row with a finding is told. Mending a later one would not help for long."""
