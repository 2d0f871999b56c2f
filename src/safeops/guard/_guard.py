"""`guard_indices`, and the handle that it returns."""

from types import TracebackType
from typing import Any

from torch import nn

from safeops._core.torch_private import never_compiled
from safeops.errors import InputError
from safeops.guard import _hooks
from safeops.guard._scope import Scope, close_scopes, open_scopes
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


class Guard:
    """What `guard_indices` added. Call `remove()`, or use it as a context manager."""

    def __init__(self, model: nn.Module | None, positions: PositionCheck) -> None:
        self._model = model
        self._policy = _hooks.Policy(positions)
        self._scopes = open_scopes(model)
        self._handles = [] if model is None else _hooks.add_hooks(model, self._policy)

    def remove(self) -> None:
        self._policy.is_on = False
        close_scopes(self._scopes, self._model)
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.remove()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_policy" not in state:  # In older pickles the hooks take the guard itself for their policy.
            scopes = [state.get("_scope") or Scope(())]
            vars(self).update(positions=state["_positions"], is_on=True, _policy=self, _scopes=scopes)


# The names in older pickles.
_Lookups, _check_lookup, _check_positions = _hooks.Lookups, _hooks.check_lookup, _hooks.check_positions
_watch_lookups, _stop_watching = _hooks.watch_lookups, _hooks.stop_watching


@never_compiled
def _verify_copies(guard: Guard, *_: object) -> None:
    """Their hook on the whole model. Release 0.2.0 marked no modules, and they are not yet built in `__setstate__`."""
    if len(guard._scopes) == 1:
        guard._scopes += open_scopes(guard._model)
