"""Index checks for any model: a typed error that names the module, in place of a device-side assert."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safeops._core import checks
from safeops._core.calls import cache_of, cached_tokens, parameter_names
from safeops._core.checks import as_index, check_token_ids, fetch, in_range, require_integers, require_tensor
from safeops._core.torch_private import never_compiled
from safeops.errors import InputError, PositionError
from safeops.padding.internal import require_position_ids
from safeops.rope.internal import OnInvalid, PositionCheck

__all__ = ["Guard", "guard_indices"]

_POSITION_TABLES = (
    "wpe",
    "position_embeddings",
    "position_embedding",
    "embed_positions",
    "positions_embed",
    "pos_encoding",
)


def guard_indices(model: nn.Module, *, on_invalid_position: OnInvalid = "raise") -> "Guard":
    """Check ids before every `nn.Embedding` and position table of `model`.

    Valid input gives bit-identical output. `on_invalid_position="clamp"` moves a bad position id into its
    table and warns once; a bad token id always raises.

    Examples:
        >>> table = nn.Embedding(4, 2)
        >>> with guard_indices(table):
        ...     table(torch.tensor([1, 3])).shape
        torch.Size([2, 2])
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    return Guard(model, PositionCheck(on_invalid_position))


class _Lookups(threading.local):
    """The modes that this thread has entered and not yet left."""

    def __init__(self) -> None:
        self.modes: dict[int, TorchFunctionMode] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lookups, ()


class Guard:
    """The hooks that `guard_indices` added. Call `remove()`, or use it as a context manager."""

    def __init__(self, model: nn.Module, positions: PositionCheck) -> None:
        self._positions = positions
        self._lookups = _Lookups()
        self._copies_verified = False
        self._model = model
        self._handles: list[Any] = []
        self._before(model, _verify_copies)
        for name, module in model.named_modules():
            label = name or type(module).__name__
            if isinstance(module, nn.Embedding):
                is_positions = name.rpartition(".")[2] in _POSITION_TABLES
                if type(module).forward is nn.Embedding.forward:
                    self._before(module, _check_lookup, label, is_positions)
                else:  # It computes the ids that it looks up, as OPT's and BART's position tables do.
                    self._before(module, _watch_lookups, label, is_positions)
                    stop = functools.partial(_stop_watching, self)
                    self._handles.append(module.register_forward_hook(stop, prepend=True, always_call=True))
        for owner, table in _position_owners(model).items():
            self._before(owner, _check_positions, table)

    def _before(self, module: nn.Module, hook: Callable[..., Any], *bound: object) -> None:
        self._handles.append(module.register_forward_pre_hook(functools.partial(hook, self, *bound), with_kwargs=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copies_verified": False}  # A copy may run on other devices.

    def _checked(self, label: str, is_positions: bool, ids: object, rows: int) -> Tensor:
        if not self._copies_verified:  # generate() calls an encoder without calling the model.
            _verify_copies(self)
        if is_positions:
            ids = as_index(require_integers(f"The input of {label}", ids, PositionError))
            return self._positions(ids, rows, table=label)
        ids = require_integers(f"The input of {label}", ids)
        if not in_range(ids, rows):
            check_token_ids("The input", np.atleast_1d(fetch({"ids": ids})["ids"]), rows, label)
        return as_index(ids)


@never_compiled
def _verify_copies(guard: Guard, *_: object) -> None:
    if not guard._copies_verified:
        checks.verify_copies(checks.devices_of(guard._model))
        guard._copies_verified = True


@never_compiled
def _check_lookup(
    guard: Guard,
    label: str,
    is_positions: bool,
    table: nn.Embedding,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = args[0] if args else kwargs.get("input")
    checked = guard._checked(label, is_positions, ids, table.num_embeddings)
    return ((checked, *args[1:]), kwargs) if args else (args, {**kwargs, "input": checked})


class _CheckEmbeddings(TorchFunctionMode):
    def __init__(self, check: Callable[[object, int], Tensor]) -> None:
        super().__init__()
        self.check = check

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            args = (self.check(args[0], len(args[1])), *args[1:])
        return func(*args, **(kwargs or {}))


@never_compiled
def _watch_lookups(guard: Guard, label: str, is_positions: bool, table: nn.Module, *_: object) -> None:
    mode = _CheckEmbeddings(functools.partial(guard._checked, label, is_positions))
    guard._lookups.modes[id(table)] = mode.__enter__()


@never_compiled
def _stop_watching(guard: Guard, table: nn.Module, *_: object) -> None:
    if mode := guard._lookups.modes.pop(id(table), None):
        mode.__exit__(None, None, None)


@dataclass(frozen=True)
class _Table:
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


def _position_owners(model: nn.Module) -> dict[nn.Module, _Table]:
    """For each position table, the nearest model above it that takes tokens, mask and position ids.

    Only there is it known which tokens are padding.
    """
    owners: dict[nn.Module, _Table] = {}
    for path, holder in model.named_modules():
        parts = path.split(".") if path else []
        for name in _POSITION_TABLES:
            table = _Table(".".join([*parts, name]), holder, name)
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


@never_compiled
def _check_positions(
    guard: Guard, place: _Table, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    named = dict(zip(parameter_names(type(owner).forward), args, strict=False))
    arguments = {**named, **kwargs}
    embeds, table = arguments.get("inputs_embeds"), place.get()
    tokens = embeds[..., 0] if isinstance(embeds, Tensor) else arguments.get("input_ids")
    if table is None or tokens is None or require_tensor("input_ids", tokens).ndim != 2:
        return None
    rows, length = tokens.shape
    module = getattr(place.holder, place.name)
    offset = int(getattr(module, "offset", 0))
    limit = (len(table) if isinstance(table, Tensor) else table.num_embeddings) - offset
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
    checked = guard._positions(ids, limit, mask, place.label)
    if offset and mask is not None:
        # OPT itself marks padding with -1, for which its offset keeps a row.
        own_mark = (mask[:, -length:] == 0).to(ids.device) & (ids < 0) & (ids >= -offset)
        checked = torch.where(own_mark, ids, checked)
    arguments["position_ids"] = checked
    return tuple(arguments.pop(name) for name in named), arguments


def _default_positions(place: _Table, tokens: Tensor, past: int, limit: int) -> Tensor | None:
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
