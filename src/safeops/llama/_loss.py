"""The loss rule: no token is predicted from padding or from another document."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safeops._checks import Array, fetch, first, on_host, place, require_integers, require_tensor, upload
from safeops.errors import InputError
from safeops.llama import _compat
from safeops.llama._state import Batch, Outer, Seen, State
from safeops.loss._logits import summed_cross_entropy

LABELS = ("labels", "shift_labels")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a tensor of logits came from."""

    batch: Batch
    positions: Array
    """The flat position in the batch of each row of logits."""
    unpadded: Tensor | None = None
    """The rows at real tokens, from which the logits were padded."""
    seen: Seen | None = None


ORIGINS = WeakIdKeyDictionary()
"""Logits to their `Origin`, for as long as they live."""


def wanted(outer: Outer | None) -> dict[str, Tensor]:
    """The head's arguments that can share the base model's host sync."""
    if outer is None:
        return {}
    found = {name: outer.arguments.get(name) for name in (*LABELS, "logits_to_keep")}
    return {name: require_tensor(name, value) for name, value in found.items() if isinstance(value, Tensor)}


def kept_positions(outer: Outer | None, host: dict[str, Array], real: Array) -> Array | None:
    """The flat positions that a stock head computes logits for."""
    if outer is None or not outer.is_stock:
        return None
    flat = np.arange(real.size).reshape(real.shape)
    keep = host.get("logits_to_keep", outer.arguments.get("logits_to_keep", 0))
    if isinstance(keep, int):
        return flat[:, -keep:]
    if not isinstance(keep, np.ndarray):
        return None
    try:
        if keep.ndim != 2:
            return flat[:, keep]
        return flat[keep] if keep.dtype == bool else np.take_along_axis(flat, keep, 1)
    except IndexError as error:
        raise InputError(
            f"logits_to_keep does not fit {real.shape[0]} rows of {real.shape[1]} tokens: {error}.\n"
            "Pass a count, or the columns to keep."
        ) from error


def early_targets(outer: Outer | None, batch: Batch, host: dict[str, Array]) -> Array | None:
    """A stock head's targets, so that bad labels are refused before the layers run and fill a cache."""
    if outer is None or outer.vocabulary is None or batch.kept is None or "labels" not in host:
        return None
    name = "shift_labels" if "shift_labels" in host else "labels"
    require_integers(name, outer.arguments[name])
    origin = Origin(batch=batch, positions=batch.kept)
    return _targets(
        name,
        host[name],
        batch.kept.shape,
        origin,
        outer.vocabulary,
        outer.arguments.get("ignore_index", -100),
    )


def _targets(
    name: str, labels: Array, shape: tuple[int, ...], origin: Origin | None, vocabulary: int, ignore: int
) -> Array:
    """For each row of logits, the id that it should predict, or `ignore`."""
    shift = int(name == "labels")
    if labels.shape != shape and (shift or labels.size != np.prod(shape)):
        raise InputError(
            f"{name} has shape {labels.shape} but there are logits for {shape} positions.\n"
            "Pass one label for each; with logits_to_keep, cut the labels to the kept positions."
        )
    labels = labels.astype(np.int64).reshape(shape)
    targets = np.full(shape, ignore)
    targets[..., : shape[-1] - shift] = labels[..., shift:]

    def refuse(bad: Array, problem: str) -> None:
        if bad.any():
            *rows, column = first(bad)
            at = (*rows, column + shift)
            raise InputError(f"{name} has {labels[at]} at {place(at)}, {problem}")

    if origin is not None:
        real = origin.batch.real
        outer_padding = ~(np.logical_or.accumulate(real, 1) & np.logical_or.accumulate(real[:, ::-1], 1)[:, ::-1])
        refuse(
            (targets != ignore) & (~real & _next(outer_padding, True)).ravel()[origin.positions],
            "which is inside the padding, as labels=input_ids gives.\n"
            f"Ignore the padding: labels = input_ids.masked_fill(attention_mask == 0, {ignore}).",
        )
        targets[~(real & ~_next(origin.batch.splits, False)).ravel()[origin.positions]] = ignore
    refuse(
        (targets != ignore) & ((targets < 0) | (targets >= vocabulary)),
        f"but the vocabulary has {vocabulary} entries.\nMark positions to skip with {ignore}; if tokens were "
        "added to the tokenizer, call model.resize_token_embeddings(len(tokenizer)).",
    )
    return targets


def _next(flags: Array, last: bool) -> Array:
    """Each column's right neighbour."""
    return np.concatenate((flags[:, 1:], np.full((len(flags), 1), last)), axis=1)


class CausalLoss:
    """A head's `loss_function`. Unlike a hook, it still runs when PEFT or a subclass calls `forward` itself."""

    def __init__(self, state: State, own: Callable[..., Tensor] | None, head_is_stock: bool) -> None:
        self.state, self.own, self.head_is_stock = state, own, head_is_stock

    def _origin(self, logits: Tensor) -> Origin | None:
        flight = self.state.flight
        origin: Origin | None = ORIGINS.get(logits)
        last = flight.last
        if last is not None and (origin is None or origin.batch is last):
            # A head may compute several losses before its own hook ends the call.
            flight.last = None if flight.outer is None else replace(last, hidden=None)
        if origin is not None:
            ORIGINS[logits] = replace(origin, unpadded=None)
            return origin
        # The head was replaced or its output was transformed, so go by the base model's last call.
        if last is None or (last.has_rival and not self.head_is_stock):
            return None
        positions = np.arange(last.real.size).reshape(last.real.shape) if last.kept is None else last.kept
        return Origin(batch=last, positions=positions) if positions.shape == logits.shape[:-1] else None

    @on_host
    def __call__(
        self,
        logits: Tensor,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if self.state.flight.fused is not None:
            total, count = self.state.flight.fused
            return _mean(logits + total, count, num_items_in_batch)
        origin = self._origin(logits)
        name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
        given = require_integers(name, given)
        fetched = [host for seen, host in origin.batch.labels if seen.matches(given)] if origin else []
        values = fetched[0] if fetched else fetch({name: given})[name]
        targets = _targets(name, values, tuple(logits.shape[:-1]), origin, logits.shape[-1], ignore_index)

        if self.own is not None and self.own is not _compat.stock_causal_loss():
            if shift_labels is None:
                labels = upload(np.concatenate((values[..., :1], targets[..., :-1]), -1), given.device)
            else:
                kwargs["shift_labels"] = upload(targets, given.device).view_as(given)
            if num_items_in_batch is not None:
                kwargs["num_items_in_batch"] = num_items_in_batch
            if ignore_index != -100:
                kwargs["ignore_index"] = ignore_index
            return self.own(logits=logits, labels=labels, vocab_size=vocab_size, **kwargs)

        # A hook on the padded logits, such as the one with which FSDP gathers a head, must get its gradient.
        # In inference mode nothing records an edit to them.
        untouched = origin and origin.seen and origin.seen.matches(logits) and not logits._backward_hooks
        if origin and untouched and origin.unpadded is not None and not (logits.retains_grad or logits.is_inference()):
            logits, targets = origin.unpadded, targets[origin.batch.real.ravel()[origin.positions]]
        total = summed_cross_entropy(logits.flatten(0, -2), targets.ravel(), ignore_index)
        return _mean(total, int((targets != ignore_index).sum()), num_items_in_batch)


def _mean(total: Tensor, count: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    """0, and not NaN, when nothing counts."""
    items = count if num_items_in_batch is None else num_items_in_batch
    if isinstance(items, Tensor):
        items = items.to(total.device)
        return total / torch.where(items == 0, 1, items)
    return total / (items or 1)
