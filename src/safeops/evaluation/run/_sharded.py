"""Evaluating under FSDP2 or ZeRO-3, where every rank must take part in every call of the model.

Before each call the ranks tell each other what they are about to run. A rank with something else to do, or with
nothing left, makes that call on one token.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from safeops._core.calls import cache_of, cached_tokens
from safeops.errors import SafeOpsError
from safeops.evaluation._model import Model

_Value = TypeVar("_Value")
_IDLE = -1
_WHOLE, _FIRST_STEP, _LATER_STEP = _STAGES = range(3)
"""An encoder-decoder skips its encoder in a decoder step, and its cross-attention's projections in a later one."""


class OutOfStepError(SafeOpsError):
    """A rank failed inside the model, where the others wait for it. Nothing can be retried or exchanged."""


class Lockstep:
    def __init__(self, model: Model, group: Any) -> None:
        self.model, self.group = model, group
        encoder = [model.core.get_encoder()] if model.is_seq2seq else []
        self.entries: list[nn.Module] = list(dict.fromkeys((model.module, model.core, *encoder)))
        self.running: nn.Module | None = None
        self.sample: Any = None

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._reshard)
            self.sample = self._stand_in(_WHOLE)  # FSDP takes the first module that is called for its root.
            for number, entry in enumerate(self.entries):
                before = functools.partial(self._before, number)
                stack.enter_context(entry.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                stack.enter_context(entry.register_forward_hook(self._after))
            yield

    def attempt(self, results: Iterator[_Value]) -> Iterator[_Value]:
        try:
            yield from results
        except Exception as error:
            if self.running is None:
                raise
            raise OutOfStepError(
                f"This rank failed inside a sharded model, so its batch cannot be retried: {error!r}\n"
                "If it ran short of memory, pass a lower token_budget."
            ) from error

    def follow(self) -> None:
        """Keep the other ranks company until all have finished their batch."""
        self._wait_for(_IDLE)

    def _wait_for(self, call: int) -> None:
        while True:
            wanted = torch.tensor(call, device="cpu")
            dist.all_reduce(wanted, dist.ReduceOp.MAX, self.group)
            if int(wanted) == call:
                return
            self._stand_in(int(wanted))

    def _before(self, number: int, entry: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.running is None:
            stage = _LATER_STEP if cached_tokens(cache_of(kwargs)) else _FIRST_STEP
            self._wait_for(len(_STAGES) * number + (_WHOLE if kwargs.get("encoder_outputs") is None else stage))
            self._enter(entry)

    def _enter(self, entry: nn.Module) -> None:
        self.running = entry
        if entry is not self.model.module and hasattr(self.model.module, "unshard"):
            self.model.module.unshard()  # The root's own weights, which only its own call would gather.

    def _after(self, entry: nn.Module, args: Any, output: Any) -> None:
        if entry is self.running:
            self.running = None

    def _stand_in(self, call: int) -> Any:
        number, stage = divmod(call, len(_STAGES))
        entry, ids = self.entries[number], torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        arguments: dict[str, Any] = {"input_ids": ids}
        if stage != _WHOLE:
            arguments = {"encoder_outputs": BaseModelOutput(self.sample["encoder_last_hidden_state"])}
        if stage == _LATER_STEP:
            arguments[self.model.cache_name] = copy.deepcopy(cache_of(self.sample))
        if self.model.is_seq2seq and entry is not self.entries[-1]:
            arguments |= {"decoder_input_ids": ids, "use_cache": True}
        self._enter(entry)
        output = entry(**arguments, return_dict=True)
        self.running = None
        return output

    def _reshard(self) -> None:
        for module in self.model.module.modules():
            if hasattr(module, "reshard"):
                module.reshard()
