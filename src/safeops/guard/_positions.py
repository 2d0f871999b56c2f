"""A model's position tables, whose ids are checked where it is known which tokens are padding."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core import backends
from safeops._core.calls import cache_length, cache_of, parameter_names
from safeops._core.checks import in_range, require_tensor
from safeops._core.torch_private import is_tracing
from safeops.errors import PositionError
from safeops.guard._messages import details, refusal
from safeops.guard._rules import table_rows
from safeops.guard._site import running
from safeops.guard._violations import can_read, first_violation
from safeops.padding.internal import require_position_ids
from safeops.rope.internal import PositionCheck

POSITION_TABLES = (
    "wpe",
    "position_embeddings",
    "position_embedding",
    "embed_positions",
    "positions_embed",
    "pos_encoding",
)
"""Where transformers' models keep them."""
ANY_TABLE = "the table"


@dataclass(frozen=True)
class Table:
    """A position table, looked up by name at each call because it may be moved, resized or replaced."""

    label: str
    holder: nn.Module
    name: str

    def get(self) -> nn.Embedding | Tensor | None:
        table: Any = getattr(self.holder, self.name, None)
        # GPT-J, CodeGen and CTRL keep sines and cosines in a plain tensor, and XGLM in a module's `weights`.
        table = getattr(table, "weights", table) if isinstance(table, nn.Module) else table
        if isinstance(table, Tensor):
            return table if self.name in ("embed_positions", "pos_encoding") and table.ndim == 2 else None
        return table if isinstance(table, nn.Embedding) else None


def rows_of(table: nn.Embedding) -> int:
    """A larger weight may have been assigned to it. One that FSDP or ZeRO has sharded is smaller until it is used."""
    sizes = (len(weight) for weight in table.parameters(recurse=False) if weight.shape[1:] == (table.embedding_dim,))
    return max([table.num_embeddings, *sizes])


def position_owners(model: nn.Module) -> dict[nn.Module, Table]:
    """For each position table, the nearest model above it that takes tokens, mask and position ids.

    Only there is it known which tokens are padding.
    """
    owners: dict[nn.Module, Table] = {}
    for path, holder in model.named_modules():
        parts = path.split(".") if path else []
        for name in POSITION_TABLES:
            table = Table(".".join([*parts, name]), holder, name)
            if table.get() is None:
                continue
            above = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
            for owner in above:
                takes = set(_parameters(type(owner)))
                if {"input_ids", "attention_mask", "position_ids"} <= takes:
                    owners.setdefault(owner, table)
                    break
                # A tower with inputs of its own: the ids of the model around it are not for this table.
                if takes & {"pixel_values", "pixel_values_videos", "input_features", "input_values"}:
                    break
    return owners


def checked_ids(
    ids: Tensor, rows: int, label: str, policy: PositionCheck | None, mask: Tensor | None = None, is_given: bool = False
) -> Tensor:
    """Ids that are safe to look up. Position ids have a `policy`, and `is_given` if a model takes them as such."""
    if is_tracing():
        checked: Tensor = torch.ops.safeops.check_ids(ids, rows, label, policy and policy.on_invalid, mask, is_given)
        return checked
    limits = table_rows(ids, rows, label)
    if policy is None:
        if found := first_violation([limits]):
            raise refusal(found, "embedding", label)
        return ids
    try:
        return policy(ids, rows, mask, label)
    except PositionError as error:
        if mask is not None:
            padding = (mask[:, -ids.shape[1] :] == 0).to(ids.device)
            limits = replace(limits, skipped=padding if len(ids) > 1 else padding.all(0, keepdim=True))
        if found := first_violation([replace(limits, kind="position") if is_given else limits]):
            error.args = (f"{str(error).splitlines()[0]}\n{details(found, label)}",)
        raise


def _running_table(rows: int) -> str:
    """The path of the table that a compiled module is reading, if only one of its tables has that many rows."""
    fitting: list[nn.Embedding] = []
    for module in reversed(running.modules):  # The innermost may be the graph itself.
        fitting = fitting or [x for x in module.modules() if isinstance(x, nn.Embedding) and rows_of(x) == rows]
    if len({id(table.weight) for table in fitting}) != 1:
        return ANY_TABLE
    return next((path for path, part in running.modules[0].named_modules() if part is fitting[0]), "") or ANY_TABLE


if backends.HAS_CUSTOM_OPS:
    # As an operator whose result is used, the check stays in a compiled graph without breaking it.
    @torch.library.custom_op("safeops::check_ids", mutates_args=(), **backends.READS_ON_HOST)
    def _check_ids(
        ids: Tensor, rows: int, label: str, on_invalid: str | None, mask: Tensor | None, is_given: bool
    ) -> Tensor:
        if can_read(ids) and not in_range(ids, rows):
            label = _running_table(rows) if label == ANY_TABLE else label
            ids = checked_ids(ids, rows, label, PositionCheck(on_invalid) if on_invalid else None, mask, is_given)
        return ids.clone(memory_format=torch.contiguous_format)

    _check_ids.register_fake(lambda ids, *_: ids.new_empty(ids.shape))


@backends.while_tracing
def _parameters(kind: type[nn.Module]) -> tuple[str, ...]:
    return parameter_names(kind.forward)


def checked_call(
    policy: PositionCheck, place: Table, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments for `owner` with safe position ids, or None if they need no change."""
    named = {name: args[n] for n, name in enumerate(_parameters(type(owner))[: len(args)])}
    arguments = {**named, **kwargs}
    embeds, table = arguments.get("inputs_embeds"), place.get()
    tokens = embeds[..., 0] if isinstance(embeds, Tensor) else arguments.get("input_ids")
    if table is None or tokens is None or require_tensor("input_ids", tokens).ndim != 2:
        return None
    rows, length = tokens.shape
    held = getattr(place.holder, place.name)
    module = held if isinstance(held, nn.Module) else None
    offset = int(getattr(module, "offset", 0))
    limit = (len(table) if isinstance(table, Tensor) else rows_of(table)) - offset
    if hasattr(module, "make_weights"):  # It grows to fit the input.
        limit = max(limit, _cached_tokens(arguments) + length)
    ids = arguments.get("position_ids")
    if ids is None:
        ids = _default_positions(place, tokens, _cached_tokens(arguments), limit)
        if ids is None:
            return None
    elif isinstance(ids, Tensor) and ids.ndim == 1:
        ids = ids[None]  # These models broadcast it.
    ids = require_position_ids(ids, rows, length)
    if not is_tracing() and in_range(ids, limit):
        return None

    mask = arguments.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows and mask.shape[1] >= length):
        mask = None
    checked = checked_ids(ids, limit, place.label, policy, mask, is_given=True)
    if offset and mask is not None:
        # OPT itself marks padding with -1, for which its offset keeps a row.
        marks_padding = (mask[:, -length:] == 0).to(ids.device) & (ids < 0) & (ids >= -offset)
        checked = torch.where(marks_padding, ids, checked)
    arguments["position_ids"] = checked
    return tuple(arguments.pop(name) for name in named), arguments


def _cached_tokens(arguments: dict[str, Any]) -> int:
    """A graph must not be tied to one length, and cannot read a static cache's, which is a tensor."""
    length: int | Tensor = cache_length(cache_of(arguments))
    if isinstance(length, Tensor):
        return 0 if is_tracing() else int(length)
    return length


def _default_positions(place: Table, tokens: Tensor, past: int, limit: int) -> Tensor | None:
    """The ids that the model will make, if they may overrun something before a lookup that is checked.

    GPT-J gathers from a plain tensor, and BERT first indexes buffers as long as its table.
    """
    table, length = place.get(), tokens.shape[1]
    pad = getattr(table, "padding_idx", None)
    start = past if pad is None else past + pad + 1  # RoBERTa counts real tokens on from its pad id.
    if start + length <= limit or not (isinstance(table, Tensor) or "position_ids" in place.holder._buffers):
        return None
    if pad is None or tokens.is_floating_point():
        return torch.arange(start, start + length, device=tokens.device)[None]
    real = tokens != pad
    return torch.where(real, real.cumsum(1) + start - 1, pad)
