"""A run on a batch of text, as `safeops memory` is told of it, and the search for runs that fit."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from safeops.diagnostics import MemoryReport, estimate_memory
from safeops.diagnostics.internal import LORA_RANK, model_from_config, readable
from safeops.errors import InputError, UnsupportedError

_MOST_TOKENS = 2**20
"""In a batch. A trace keeps the values of ids and masks up to this size."""
_LENGTH_STEP = 64


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: str
    batch_size: int
    length: int
    dtype: torch.dtype
    checkpointing: bool
    patch: bool
    fused_loss: bool
    optimizer: str
    lora_rank: int | None
    others: tuple[tuple[str, Any], ...]
    """The arguments of `estimate_memory` that no search changes."""

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def report(self) -> MemoryReport:
        if (tokens := self.batch_size * self.length) > _MOST_TOKENS:
            raise InputError(f"The batch has {tokens:,} tokens. At most {_MOST_TOKENS:,} on one device can be traced.")
        model: Any = model_from_config(self.model, self.dtype)
        name = type(model).__name__
        if model.main_input_name != "input_ids":
            raise UnsupportedError(f"{name} reads {model.main_input_name}, not text.\nGive estimate_memory a batch.")
        if self.checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UnsupportedError(f"{name} has no gradient checkpointing.\nLeave --checkpointing out.")
            _enable_checkpointing(model)
        if self.patch or self.fused_loss:
            from safeops.llama import patch_flash_attn

            patch_flash_attn(model, fused_loss=self.fused_loss)
        # Random, since the patch would compute equal rows once.
        words, shape = model.get_input_embeddings().num_embeddings, (self.batch_size, self.length)
        ids = torch.randint(words, shape, generator=torch.Generator().manual_seed(0))
        batch, has_head = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, model.get_output_embeddings()
        return estimate_memory(
            model,
            batch=batch if has_head is None else batch | {"labels": ids},
            loss=(lambda output: output[0].sum()) if has_head is None else None,
            optimizer=self.optimizer,
            lora_rank=self.lora_rank,
            **dict(self.others),
        )

    def peak(self) -> int:
        return self.report().total_bytes


def _enable_checkpointing(model: Any) -> None:
    model.config.use_cache = False  # As transformers would, with a warning.
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()  # Or reentrant checkpointing gives adapters no gradient.


@dataclass(frozen=True, kw_only=True)
class Fit:
    gpu_memory: int
    fits: bool
    changes: dict[str, int]
    """The peak with each change that lowers it, and with the first combination that fits. Empty if it fits as it is."""
    largest_batch_size: int
    """At the given length, and 0 if none fits."""
    largest_length: int
    """At the given batch size, and 0 if none fits."""

    def describe(self, plan: Plan) -> str:
        lines = [f"It {'fits' if self.fits else 'does not fit'} in {readable(self.gpu_memory)}."]
        if self.changes:
            width = max(map(len, self.changes))
            lines[0] += " The peak with a change:"
            lines += [
                f"  {name:{width}} {readable(peak):>11}{'  fits' * (peak <= self.gpu_memory)}"
                for name, peak in self.changes.items()
            ]
        lines.append(f"Largest batch size at length {plan.length:,}: {self.largest_batch_size or 'none'}")
        lines.append(f"Largest length at batch size {plan.batch_size:,}: {self.largest_length or 'none'}")
        return "\n".join(lines)


def fit(plan: Plan, gpu_memory: int) -> Fit:
    config = model_from_config(plan.model, plan.dtype).config
    longest = min(getattr(config, "max_position_embeddings", None) or _MOST_TOKENS, _MOST_TOKENS // plan.batch_size)
    step = _LENGTH_STEP if min(plan.length, longest) >= _LENGTH_STEP else 1

    def rows(count: int) -> int:
        return replace(plan, batch_size=count).peak()

    def steps(count: int) -> int:
        return replace(plan, length=count * step).peak()

    fits = plan.peak() <= gpu_memory
    return Fit(
        gpu_memory=gpu_memory,
        fits=fits,
        changes={} if fits else _peaks_with_changes(plan, gpu_memory),
        largest_batch_size=_largest(rows, gpu_memory, plan.batch_size, _MOST_TOKENS // plan.length),
        largest_length=step * _largest(steps, gpu_memory, plan.length // step, longest // step),
    )


def _changes(plan: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
    """By their flags. Those that leave the update as it is come first."""
    if plan.optimizer.lower() in ("adam", "adamw"):
        yield "--optimizer adamw_fused", {"optimizer": "adamw_fused"}
    if not plan.fused_loss:
        yield "--fused-loss", {"fused_loss": True}
    if not plan.checkpointing:
        yield "--checkpointing", {"checkpointing": True}
    if plan.optimizer.lower() in ("adam", "adamw", "adamw_fused"):
        yield "--optimizer adamw_8bit", {"optimizer": "adamw_8bit"}
    if plan.dtype == torch.float32:
        yield "--dtype bfloat16", {"dtype": torch.bfloat16}
    if plan.lora_rank is None:
        yield f"--lora-rank {LORA_RANK}", {"lora_rank": LORA_RANK}


def _peaks_with_changes(plan: Plan, room: int) -> dict[str, int]:
    changes, peaks = dict(_changes(plan)), {}

    def peak(names: list[str]) -> int:
        return replace(plan, **{key: value for name in names for key, value in changes[name].items()}).peak()

    for name in changes:
        with contextlib.suppress(InputError, UnsupportedError):  # A change that is not open to this model.
            peaks[name] = peak([name])
    chosen = list(peaks)
    for name in reversed(peaks):  # A change may raise the peak beside others, so fewer can fit where all do not.
        if peak(fewer := [each for each in chosen if each != name]) <= max(room, peak(chosen)):
            chosen = fewer
    helpful = {name: size for name, size in peaks.items() if size <= max(room, 0.99 * plan.peak())}
    return helpful | ({" ".join(chosen): peak(chosen)} if chosen else {})


def _largest(peak: Callable[[int], int], room: int, start: int, most: int) -> int:
    """The highest count up to `most` whose peak fits, or 0. A peak is near to linear, so secants need few traces."""
    low, high, tried = 0, max(most, 1) + 1, []
    count = start
    while high - low > 1:
        count = min(max(count, low + 1), high - 1)
        tried.append((count, size := peak(count)))
        low, high = (count, high) if size <= room else (low, count)
        if len(tried) == 1:
            count = 2 * count if size <= room else 1
            continue
        before, size_before = tried[-2]
        slope = (size - size_before) / (count - before)
        guess = count + int((room - size) // slope) if slope > 0 else high
        count = guess if low <= guess < high and len(tried) < 8 else min((low + high) // 2, 4 * max(low, start))
    return low
