"""A model's position tables, whose ids are checked where it is known which tokens are padding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.calls import cache_of, cached_tokens, parameter_names
from safeops._core.checks import in_range, require_tensor
from safeops.errors import PositionError
from safeops.guard._advice import POSITION_TABLES, too_long
from safeops.guard._site import Site
from safeops.padding.internal import MAX_POSITION, require_position_ids
from safeops.rope.internal import PositionCheck


@dataclass(frozen=True)
class Table:
    """A position table, looked up by name at each call because it may be moved, resized or replaced."""

    label: str
    holder: nn.Module
    name: str

    def get(self) -> nn.Embedding | Tensor | None:
        table = getattr(self.holder, self.name, None)
        # GPT-J, CodeGen and CTRL keep sines and cosines in a plain tensor, and XGLM in a module's `weights`.
        table = getattr(table, "weights", table)
        is_angles = self.name in ("embed_positions", "pos_encoding") and isinstance(table, Tensor) and table.ndim == 2
        return table if is_angles or isinstance(table, nn.Embedding) else None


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
                takes = set(parameter_names(type(owner).forward))
                if {"input_ids", "attention_mask", "position_ids"} <= takes:
                    owners.setdefault(owner, table)
                    break
                # A tower with inputs of its own: the ids of the model around it are not for this table.
                if takes & {"pixel_values", "pixel_values_videos", "input_features", "input_values"}:
                    break
    return owners


def checked_ids(policy: PositionCheck, ids: Tensor, limit: int, mask: Tensor | None, label: str) -> Tensor:
    """What `policy` makes of the ids, with advice that suits a model's own table."""
    try:
        return policy(ids, limit, mask, label)
    except PositionError as error:
        if in_range(ids if mask is None else ids * (mask[:, -ids.shape[1] :] != 0).to(ids.device), MAX_POSITION):
            found = str(error).partition("\n")[0]
            error.args = (f"{found}\n{too_long(limit, Site.of_caller())}",)
        raise


def checked_call(
    policy: PositionCheck, place: Table, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments for `owner` with safe position ids, or None if they need no change."""
    named = dict(zip(parameter_names(type(owner).forward), args, strict=False))
    arguments = {**named, **kwargs}
    embeds, table = arguments.get("inputs_embeds"), place.get()
    tokens = embeds[..., 0] if isinstance(embeds, Tensor) else arguments.get("input_ids")
    if table is None or tokens is None or require_tensor("input_ids", tokens).ndim != 2:
        return None
    rows, length = tokens.shape
    module = getattr(place.holder, place.name)
    offset = int(getattr(module, "offset", 0))
    limit = (len(table) if isinstance(table, Tensor) else rows_of(table)) - offset
    if hasattr(module, "make_weights"):  # It grows to fit the input.
        limit = max(limit, cached_tokens(cache_of(arguments)) + length)
    ids = arguments.get("position_ids")
    if ids is None:
        ids = _default_positions(place, tokens, cached_tokens(cache_of(arguments)), limit)
        if ids is None:
            return None
    elif isinstance(ids, Tensor) and ids.ndim == 1:
        ids = ids[None]  # These models broadcast it.
    if in_range(require_position_ids(ids, rows, length), limit):
        return None

    mask = arguments.get("attention_mask")
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == rows and mask.shape[1] >= length):
        mask = None
    checked = checked_ids(policy, ids, limit, mask, place.label)
    if offset and mask is not None:
        # OPT itself marks padding with -1, for which its offset keeps a row.
        own_mark = (mask[:, -length:] == 0).to(ids.device) & (ids < 0) & (ids >= -offset)
        checked = torch.where(own_mark, ids, checked)
    arguments["position_ids"] = checked
    return tuple(arguments.pop(name) for name in named), arguments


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
