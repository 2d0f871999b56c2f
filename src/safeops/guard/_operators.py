"""Puts the rules in front of torch's kernels.

Only the operators in the table are touched. A `TorchFunctionMode` or `TorchDispatchMode` would slow every other one,
miss other threads, and change results: torch leaves its fused paths while a mode is active.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from safeops._core import torch_private
from safeops._core.torch_private import Overload, TensorWatch, never_compiled, skip_frames, tensors_in
from safeops.errors import SafeOpsError
from safeops.guard import _wrappers
from safeops.guard._messages import refusal
from safeops.guard._rules import FUNCTION_RULES, RULES, STRICTER_BACKWARDS, Range, Rule
from safeops.guard._violations import can_read, first_violation

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Progress(threading.local):
    in_operator = False
    """An operator that has been checked may call others."""
    lookup: tuple[TensorWatch, int] | None = None
    """Ids that a hook has just checked, and the rows that it checked them against."""


_progress = _Progress()


def skip_next_lookup(ids: Tensor, rows: int) -> None:
    _progress.lookup = TensorWatch(ids), rows


def called_by_torch(function: _Function) -> _Function:
    """Keep `function` out of compiled graphs, and its frames out of the traceback of a refusal."""
    plain = never_compiled(function)

    @skip_frames
    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            return plain(*args, **kwargs)
        except SafeOpsError as error:
            error.__traceback__ = None
            raise  # A bare raise does not add this frame again.

    return cast(_Function, entry)


def install(is_wanted: Callable[[], bool]) -> torch.library.Library:
    """Check each call for which `is_wanted()`, for as long as the result is registered."""
    torch_private.protect_tensors_from_collection()
    library = torch.library.Library("aten", "IMPL")
    for name, rule in RULES.items():
        for overload in Overload.all_of(name):
            overload.register(library, functools.partial(_kernel, is_wanted, rule, overload))
    return library


def wrap_functions(is_wanted: Callable[[], bool]) -> None:
    """The same for operations that reach no kernel of their own, for as long as the wrappers stay."""
    for name, (owner, attribute) in torch_private.functions_without_kernels().items():
        _wrappers.wrap(owner, attribute, functools.partial(_function, is_wanted, FUNCTION_RULES[name]))


@never_compiled
def _function(
    is_wanted: Callable[[], bool], rule: Rule, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    result = stock(*args, **kwargs)  # It indexes nothing yet, and has torch's own checks.
    if is_wanted() and torch_private.runs_on_values() and all(map(can_read, tensors_in(args[:2]))):
        with torch_private.without_torch_function():
            if violation := first_violation(list(rule.ranges(*args, **kwargs))):
                raise refusal(violation, rule.title)
    return result


@called_by_torch
def _kernel(
    is_wanted: Callable[[], bool], rule: Rule, overload: Overload, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with torch_private.without_torch_function():
        proceed = overload.proceed(keys, args, kwargs)
        if _progress.in_operator or not is_wanted() or not _needs_check(rule, overload, (*args, *kwargs.values())):
            return proceed()
        _progress.in_operator = True
        try:
            _check(rule, overload, keys, {**dict(zip(overload.parameters, args, strict=False)), **kwargs})
            return proceed()
        finally:
            _progress.in_operator = False


def _needs_check(rule: Rule, overload: Overload, arguments: tuple[Any, ...]) -> bool:
    if torch_private.builtin_backward() not in ("", *STRICTER_BACKWARDS) or not overload.has_plain_arguments():
        return False
    tensors = tensors_in(arguments)
    return all(map(can_read, tensors[1:] if rule.takes_sparse and tensors[0].is_sparse else tensors))


def _check(rule: Rule, overload: Overload, keys: Any, arguments: dict[str, Any]) -> None:
    with torch.no_grad():
        try:
            ranges = list(rule.ranges(**{"input" if name == "self" else name: x for name, x in arguments.items()}))
        except IndexError:  # A dimension that does not exist, which torch will refuse in its own words.
            return
        lookup, _progress.lookup = _progress.lookup, None
        if lookup is not None:
            ranges = [
                each for each in ranges if not (lookup[0].is_unchanged(each.values) and each.high + 1 == lookup[1])
            ]
        if violation := first_violation(ranges):
            if all(each.valid is not None for each in ranges):
                with contextlib.suppress(torch.cuda.OutOfMemoryError):
                    overload.proceed(keys, (), _harmless(overload, arguments, ranges))()
            raise refusal(violation, rule.title)


def _harmless(overload: Overload, arguments: dict[str, Any], ranges: list[Range]) -> dict[str, Any]:
    """The same call with valid values and no side effects.

    If torch refuses it all the same, for a dtype, shape or device, then the real call would not have reached the
    device either, and torch's error is the one to raise.
    """
    fills = {id(each.values if each.source is None else each.source): each.valid or 0 for each in ranges}

    def valid(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [valid(part) for part in x]
        return torch.full_like(x, fills[id(x)]) if id(x) in fills else x

    harmless = {name: x.clone() if name in overload.written else valid(x) for name, x in arguments.items()}
    if "generator" in overload.parameters:
        harmless["generator"] = torch.Generator(arguments[overload.parameters[0]].device)
    return harmless
