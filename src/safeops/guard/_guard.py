"""`guard_indices`, and the hooks that it puts on a model's tables. Pickles of guarded models name the hooks."""

import functools
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from safeops._core import checks
from safeops._core.checks import as_index, require_integers
from safeops._core.torch_private import is_transformed, never_compiled, tensors_in
from safeops.errors import InputError, PositionError, UnsupportedError
from safeops.guard._advice import POSITION_TABLES
from safeops.guard._operators import called_by_torch, skip_next_lookup
from safeops.guard._positions import Table, checked_call, checked_ids, position_owners, rows_of
from safeops.guard._rules import table_rows
from safeops.guard._scope import Scope
from safeops.guard._violations import can_read, first_violation
from safeops.rope.internal import OnInvalid, PositionCheck


def guard_indices(model: nn.Module | None = None, *, on_invalid_position: OnInvalid = "raise") -> "Guard":
    """Raise an InputError that names the cause before any operation that would assert on a CUDA device.

    Valid input gives bit-identical output, at one host sync for each such operation.

    Args:
        model: Its forward, its loss and its `generate()` are checked. With no model, all code in the process is,
            in every thread.
        on_invalid_position: "clamp" moves a bad position id into the model's table and warns once. Any other bad
            value always raises.

    Examples:
        >>> import torch
        >>> with guard_indices():
        ...     torch.arange(4)[torch.tensor([-1, 2])]
        tensor([3, 2])
    """
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    positions = PositionCheck(on_invalid_position)
    if model is None and on_invalid_position == "clamp":
        raise InputError('on_invalid_position="clamp" needs to know the position tables. Pass the model too.')
    return Guard(model, positions)


class _Lookups(threading.local):
    """The modes that this thread has entered and not yet left."""

    def __init__(self) -> None:
        self.modes: dict[int, TorchFunctionMode] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lookups, ()


class Guard:
    """What `guard_indices` added. Call `remove()`, or use it as a context manager."""

    _scope: Scope | None = None  # What release 0.2.0 pickled has none until its first call.

    def __init__(self, model: nn.Module | None, positions: PositionCheck) -> None:
        self._positions = positions
        self._lookups = _Lookups()
        self._copies_verified = False
        self._model = model
        self._handles: list[Any] = []
        self._scope = Scope.of(model)
        if model is not None:
            self._add_hooks(model)

    def _add_hooks(self, model: nn.Module) -> None:
        """These know a table's name and which tokens are padding, and they still run under `torch.compile`."""
        self._before(model, _verify_copies)
        for name, module in model.named_modules():
            label = name or type(module).__name__
            if isinstance(module, nn.Embedding):
                is_positions = name.rpartition(".")[2] in POSITION_TABLES
                if type(module).forward is nn.Embedding.forward:
                    self._before(module, _check_lookup, label, is_positions)
                else:  # It computes the ids that it looks up, as OPT's and BART's position tables do.
                    self._before(module, _watch_lookups, label, is_positions)
                    stop = functools.partial(_stop_watching, self)
                    self._handles.append(module.register_forward_hook(stop, prepend=True, always_call=True))
        for owner, table in position_owners(model).items():
            self._before(owner, _check_positions, table)

    def _before(self, module: nn.Module, hook: Callable[..., Any], *bound: object) -> None:
        self._handles.append(module.register_forward_pre_hook(functools.partial(hook, self, *bound), with_kwargs=True))

    def remove(self) -> None:
        if self._scope is not None:
            self._scope.close(self._model)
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

    def _leaves_to_operators(self, is_positions: bool, *arguments: object) -> bool:
        """Whether a hook cannot read the ids among these. The operators' rules see what values there are."""
        if is_transformed():
            return True
        ids = (x for x in tensors_in(arguments) if not x.is_floating_point())
        if all(can_read(x) for x in ids if x.layout == torch.strided or x.is_nested):  # A hook refuses sparse ones.
            return False
        if is_positions and self._positions.on_invalid == "clamp":
            raise UnsupportedError(
                'on_invalid_position="clamp" must read the ids, and these are being exported or captured, or are '
                "no plain tensor.\nRemove the guard first, or use the default."
            )
        return True

    def _checked(self, label: str, is_positions: bool, ids: object, rows: int) -> Tensor:
        if isinstance(ids, Tensor) and self._leaves_to_operators(is_positions, ids):
            return ids
        if not self._copies_verified:  # generate() calls an encoder without calling the model.
            _verify_copies(self)
        checked = as_index(
            require_integers(f"The input of {label}", ids, PositionError if is_positions else InputError)
        )
        if is_positions:
            checked = checked_ids(self._positions, checked, rows, None, label)
        elif violation := first_violation([table_rows(checked, rows, label)]):
            raise violation.error("embedding")
        skip_next_lookup(checked, rows)
        return checked


@called_by_torch
def _verify_copies(guard: Guard, *_: object) -> None:
    if not guard._copies_verified and guard._model is not None:
        guard._scope = guard._scope or Scope.of(guard._model)
        checks.verify_copies(checks.devices_of(guard._model))
        guard._copies_verified = True


@called_by_torch
def _check_lookup(
    guard: Guard,
    label: str,
    is_positions: bool,
    table: nn.Embedding,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = args[0] if args else kwargs.get("input")
    checked = guard._checked(label, is_positions, ids, rows_of(table))
    return ((checked, *args[1:]), kwargs) if args else (args, {**kwargs, "input": checked})


class _CheckEmbeddings(TorchFunctionMode):
    def __init__(self, check: Callable[[object, int], Tensor]) -> None:
        super().__init__()
        self.check = check

    @called_by_torch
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


@called_by_torch
def _check_positions(
    guard: Guard, table: Table, owner: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if guard._leaves_to_operators(True, *args, *kwargs.values()):
        return None
    return checked_call(guard._positions, table, owner, args, kwargs)
