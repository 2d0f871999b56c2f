"""The hooks on a model's tables. They know a table's name and which tokens are padding, and reach compiled graphs.

Pickles of guarded models name them. Quantisation moves hooks to a new module, and calls them there without `kwargs`.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safeops._core import backends
from safeops._core.checks import as_index, require_integers
from safeops._core.torch_private import (
    is_tracing,
    is_transformed,
    never_compiled,
    skip_frames,
    tensors_in,
    traces_outermost_graph,
)
from safeops.errors import InputError, PositionError, UnsupportedError
from safeops.guard._operators import called_by_torch, skip_next_lookup
from safeops.guard._positions import (
    ANY_TABLE,
    POSITION_TABLES,
    Table,
    checked_call,
    checked_ids,
    position_owners,
    rows_of,
)
from safeops.guard._violations import can_read
from safeops.rope.internal import PositionCheck

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any] | None


@dataclass
class Policy:
    """All that one guard's hooks share. It holds no module, so that a copy of one layer is not a copy of them all."""

    positions: PositionCheck
    is_on: bool = True
    """A hook that was moved to another module cannot be taken off."""


def add_hooks(model: nn.Module, policy: Policy) -> list[Any]:
    """Returns their handles."""
    handles = []

    def before(module: nn.Module, hook: Callable[..., Any], *bound: object) -> None:
        handles.append(module.register_forward_pre_hook(functools.partial(hook, policy, *bound), with_kwargs=True))

    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            label, is_positions = name or type(module).__name__, name.rpartition(".")[2] in POSITION_TABLES
            if type(module).forward is nn.Embedding.forward:
                before(module, check_lookup, label, is_positions)
            else:  # It computes the ids that it looks up, as OPT's and BART's position tables do.
                before(module, watch_lookups, label, is_positions)
                stop = functools.partial(stop_watching, policy)
                handles.append(module.register_forward_hook(stop, prepend=True, always_call=True))
    for owner, table in position_owners(model).items():
        before(owner, check_positions, table)
    return handles


def _leaves_to_operators(policy: Policy, is_positions: bool, *arguments: object) -> bool:
    """Whether a hook cannot read the ids among these. The operators' rules see what values there are."""
    if not policy.is_on or (backends.is_transformed() if is_tracing() else is_transformed()):
        return True
    ids = [x for x in tensors_in(arguments) if not x.is_floating_point()]
    if is_tracing():
        # Our operator has no place in an exported graph, or in a function that flex_attention or cond takes.
        can_check = traces_outermost_graph() and all(type(x) is Tensor and not x.is_meta for x in ids)
    else:
        can_check = all(can_read(x) for x in ids if x.layout == torch.strided or x.is_nested)  # Sparse are refused.
    if not can_check and is_positions and policy.positions.on_invalid == "clamp":
        raise UnsupportedError(
            'on_invalid_position="clamp" must read the ids, and these are being exported or captured, or are '
            "no plain tensor.\nRemove the guard first, or use the default."
        )
    return not can_check


def _checked(policy: Policy, label: str, is_positions: bool, ids: Any, rows: int) -> Any:
    if not policy.is_on or (isinstance(ids, Tensor) and _leaves_to_operators(policy, is_positions, ids)):
        return ids
    label = ANY_TABLE if is_tracing() else label  # Layers that differ only in their path must share one graph.
    ids = as_index(require_integers(f"The input of {label}", ids, PositionError if is_positions else InputError))
    checked = checked_ids(ids, rows, label, policy.positions if is_positions else None)
    if not is_tracing():
        skip_next_lookup(checked, rows)
    return checked


def _traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` joins a graph that is being traced, without a break, and starts none of its own."""
    plain = called_by_torch(function)

    @functools.wraps(function)
    @skip_frames
    def hook(*args: Any) -> Any:
        return function(*args) if backends.HAS_CUSTOM_OPS and is_tracing() else plain(*args)

    return hook


@_traceable
def check_lookup(
    policy: Policy, label: str, is_positions: bool, table: nn.Embedding, args: _Arguments, kwargs: _Keywords = None
) -> Any:
    if args:
        args = (_checked(policy, label, is_positions, args[0], rows_of(table)), *args[1:])
    elif kwargs and "input" in kwargs:
        kwargs = {**kwargs, "input": _checked(policy, label, is_positions, kwargs["input"], rows_of(table))}
    return args if kwargs is None else (args, kwargs)


@_traceable
def check_positions(policy: Policy, table: Table, owner: nn.Module, args: _Arguments, kwargs: _Keywords = None) -> Any:
    if kwargs is None or _leaves_to_operators(policy, True, *args, *kwargs.values()):
        return None
    return checked_call(policy.positions, table, owner, args, kwargs)


class _CheckEmbeddings(TorchFunctionMode):
    def __init__(self, check: Callable[[object, int], Tensor]) -> None:
        super().__init__()
        self.check = check

    @called_by_torch
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            args = (self.check(args[0], len(args[1])), *args[1:])
        return func(*args, **(kwargs or {}))


class Lookups(threading.local):
    """The modes that this thread has entered and not yet left."""

    def __init__(self) -> None:
        self.modes: dict[tuple[int, int], TorchFunctionMode] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookups, ()


_lookups = Lookups()


@skip_frames
def watch_lookups(policy: Policy, label: str, is_positions: bool, table: nn.Module, *_: object) -> None:
    """This breaks a graph, which only clamping is worth."""
    if not is_tracing() or policy.positions.on_invalid == "clamp":
        _enter_mode(policy, label, is_positions, table)


@skip_frames
def stop_watching(policy: Policy, table: nn.Module, *_: object) -> None:
    if not is_tracing() or policy.positions.on_invalid == "clamp":
        _leave_mode(policy, table)


@never_compiled
def _enter_mode(policy: Policy, label: str, is_positions: bool, table: nn.Module) -> None:
    mode = _CheckEmbeddings(functools.partial(_checked, policy, label, is_positions))
    _lookups.modes[id(policy), id(table)] = mode.__enter__()


@never_compiled
def _leave_mode(policy: Policy, table: nn.Module) -> None:
    if mode := _lookups.modes.pop((id(policy), id(table)), None):
        mode.__exit__(None, None, None)
