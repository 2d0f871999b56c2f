"""Catching a `compute_metrics` that was written for logits. On ids, its argmax would give a wrong score.

The ids are an array that knows what is made from it, and torch calls are watched in the same way. A
conversion such as `np.asarray` loses the trail, which is why the function is also tried beforehand, in `_probe.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safeops._core.checks import Array
from safeops.errors import InputError

_RANKING = {"argmax", "nanargmax", "argsort", "argpartition", "topk", "softmax", "log_softmax"}


def refuse(what: str = "compute_metrics takes an argmax, or the like, of the predictions") -> NoReturn:
    raise InputError(
        f"{what}, but GenerationTrainer gives generated token ids and keeps no logits.\n"
        'Name the metrics instead, as in compute_metrics=["bleu", "chrf"], or decode the ids as they are:\n'
        "    texts = tokenizer.batch_decode(eval_pred.predictions, skip_special_tokens=True)\n"
        "If the function is meant for ids, pass allow_argmax=True."
    )


@dataclass
class _Watch:
    ids: Array
    is_on: bool = True

    def note(self, name: str, is_of_ids: bool) -> None:
        if name in _RANKING and self.is_on and is_of_ids:
            refuse()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, list | tuple | np.ndarray | Tensor):
                yield from _leaves(item)
    else:
        yield value


def _refuse_third_axis(ids: Any, index: Any) -> None:
    if ids.ndim == 2 and isinstance(index, tuple) and sum(axis is not None and axis is not ... for axis in index) > 2:
        refuse("compute_metrics indexes the predictions by a third axis")


class _Watched(np.ndarray):
    """The ids, or something made from them. After a comparison it holds no ids, and an argmax is welcome."""

    watch: _Watch | None = None
    has_ids = False

    def __array_finalize__(self, source: Any) -> None:
        self.watch = getattr(source, "watch", None)
        self.has_ids = getattr(source, "has_ids", False) and self.dtype != bool

    def __getitem__(self, index: Any) -> Any:
        if self.has_ids and self.watch and self.watch.is_on:
            _refuse_third_axis(self, index)
        return super().__getitem__(index)

    def _call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value.view(np.ndarray) if isinstance(value, _Watched) else value

        has_ids = any(getattr(argument, "has_ids", False) for argument in _leaves(args))
        if self.watch:
            self.watch.note(name, has_ids)
        result: Any = function(*plain(args), **{key: plain(argument) for key, argument in kwargs.items()})
        if type(result) is not np.ndarray or not result.ndim:
            return result
        watched = result.view(_Watched)
        is_count = name in ("count_nonzero", "nonzero", "flatnonzero", "bincount")
        watched.watch, watched.has_ids = self.watch, has_ids and result.dtype != bool and not is_count
        return watched

    def __array_ufunc__(self, ufunc: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(ufunc, method), "", args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(func, func.__name__, args, kwargs)

    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        return np.argmax(self, *args, **kwargs)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        return np.argsort(self, *args, **kwargs)

    def argpartition(self, *args: Any, **kwargs: Any) -> Any:
        return np.argpartition(self, *args, **kwargs)


class _Torch(TorchFunctionMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self.watch = watch

    def _has_ids(self, x: Any) -> bool:
        if getattr(x, "has_ids", False):
            return True
        if type(x) is Tensor and x.is_cpu and x.layout == torch.strided and x.dtype == torch.int64:
            x = x.numpy()  # torch.from_numpy is not seen.
        ids = self.watch.ids
        return isinstance(x, np.ndarray) and (np.may_share_memory(x, ids) or np.array_equal(x, ids))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        has_ids = any(map(self._has_ids, _leaves((*args, *kwargs.values()))))
        along_axis = "dim" in kwargs or "axis" in kwargs or (len(args) > 1 and isinstance(args[1], int))
        if has_ids and name == "__getitem__":
            _refuse_third_axis(*args)
        self.watch.note("argmax" if name == "max" and along_axis else name, has_ids)
        result = func(*args, **kwargs)
        # Embeddings of the ids have a third axis, and a metric's own model may do with them as it likes.
        if has_ids and isinstance(result, Tensor) and result.dtype != torch.bool and result.ndim <= 2:
            result.has_ids = True  # type: ignore[attr-defined]
        return result


def call_refusing_argmax(call: Callable[[Array], Any], ids: Array) -> Any:
    watch, watched = _Watch(ids), ids.view(_Watched)
    watched.watch, watched.has_ids = watch, True
    try:
        with _Torch(watch):
            return call(watched)
    finally:
        watch.is_on = False
