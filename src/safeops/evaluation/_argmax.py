"""Catching a `compute_metrics` that was written for logits. On ids, its argmax would give a wrong score."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from safeops._core.checks import Array
from safeops.errors import InputError


def refuse(what: str = "compute_metrics takes an argmax of the predictions") -> NoReturn:
    raise InputError(
        f"{what}, but GenerationTrainer gives generated token ids and keeps no logits.\n"
        'Name the metrics instead, as in compute_metrics=["bleu", "chrf"], or decode the ids as they are:\n'
        "    texts = tokenizer.batch_decode(eval_pred.predictions, skip_special_tokens=True)"
    )


def _stands_for_logits(x: Any, ids: Array) -> bool:
    """Whether `x` is a row of the ids, or has their shape and is no mask, as a softmax of them would."""
    if not isinstance(x, np.ndarray | torch.Tensor):
        return False
    if tuple(x.shape) == ids.shape:
        return "bool" not in str(x.dtype) and ("float" in str(x.dtype) or bool((x > 1).any()))
    return tuple(x.shape) == ids.shape[1:] and bool((ids == x.tolist()).all(1).any())


class _Torch(TorchFunctionMode):
    def __init__(self, ids: Array) -> None:
        super().__init__()
        self.ids = ids

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        takes_axis = len(args) > 1 or "dim" in (kwargs or {})
        name = getattr(func, "__name__", "")
        if (name == "argmax" or (name == "max" and takes_axis)) and args and _stands_for_logits(args[0], self.ids):
            refuse()
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def refused(ids: Array) -> Iterator[None]:
    """Raise at an argmax of the ids, in torch or NumPy."""

    def on_call(frame: object, event: str, callee: Any) -> None:
        if event == "c_call" and callee.__name__ == "argmax" and _stands_for_logits(callee.__self__, ids):
            refuse()

    # An ndarray subclass would be shed by the first np.asarray. A profile hook sees every call.
    is_free = sys.getprofile() is None
    with _Torch(ids):
        if is_free:
            sys.setprofile(on_call)
        try:
            yield
        finally:
            if is_free:
                sys.setprofile(None)
