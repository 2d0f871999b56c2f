"""Sharing rows between processes. They meet after every batch, so that no error leaves another waiting."""

import atexit
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from safeops.errors import InputError, SafeOpsError
from safeops.evaluation._model import Model
from safeops.evaluation.run._batches import Result, Task, batches
from safeops.evaluation.run._sharded import Lockstep, OutOfStepError

_Value = TypeVar("_Value")


@functools.lru_cache(maxsize=1)
def _host_group(world: object) -> Any:
    """Results are small Python objects, which NCCL would send through a GPU that may be full."""
    atexit.register(_host_group.cache_clear)  # A group whose threads outlive the interpreter aborts the process.
    return dist.new_group(backend="gloo")


class Ranks:
    def __init__(self, distributed: bool) -> None:
        distributed = distributed and dist.is_available()
        launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= set(os.environ)
        if distributed and launched and not dist.is_initialized():
            dist.init_process_group(None if torch.cuda.is_available() else "gloo")  # torch 2.1 would try NCCL.
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        joined = distributed and dist.is_initialized()
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._group = _host_group(dist.group.WORLD) if self.count > 1 and dist.get_backend() != "gloo" else None
        self._lockstep: Lockstep | None = None

    @contextlib.contextmanager
    def evaluating(self, model: Model) -> Iterator[None]:
        """The model in eval mode and, if it is sharded, its ranks in step."""
        if model.is_sharded and self.count == 1 and dist.get_world_size() > 1:
            raise InputError("One rank cannot run a sharded model alone.\nEvaluate on all, without distributed=False.")
        self._lockstep = Lockstep(model, self._group) if model.is_sharded else None
        with model.evaluating(), self._lockstep.joined() if self._lockstep else contextlib.nullcontext():
            yield
        self._lockstep = None

    def _exchange(self, function: Callable[[], _Value]) -> tuple[list[_Value], Exception | None]:
        """The values of the ranks that succeeded, and the error that this rank should raise."""
        value, error = None, None
        try:
            value = function()
        except OutOfStepError:
            raise
        except Exception as caught:
            error = caught
        if self._lockstep:
            self._lockstep.follow()
        # Only our own errors are sure to survive pickling.
        sent = error if isinstance(error, SafeOpsError) or error is None else f"{type(error).__name__}: {error}"
        outcomes: list[Any] = [(value, sent)] * self.count
        if self.count > 1:
            dist.all_gather_object(outcomes, (value, sent), self._group)
        for rank, (_, other) in enumerate(outcomes):
            if error is None and other is not None:
                error = other if isinstance(other, Exception) else SafeOpsError(f"Rank {rank} failed with {other}")
        return [result for result, failed in outcomes if failed is None], error

    def each(self, function: Callable[[], _Value]) -> list[_Value]:
        """Every rank's result. If one raises, all do."""
        values, error = self._exchange(function)
        if error is not None:
            raise error
        return values

    def first(self, function: Callable[[], _Value]) -> _Value:
        """Call `function` on the first rank alone, and give its result to all."""
        return self.each(lambda: [function()] if self.rank == 0 else [])[0][0]

    def run(
        self,
        task: Task[Result],
        results: dict[int, Result],
        progress: bool,
        record: Callable[[dict[int, Result]], None] | None = None,
    ) -> None:
        """Add the task's rows to `results` on every rank. The first rank records each batch as it ends."""
        if lockstep := self._lockstep:
            compute = task.compute
            task = dataclasses.replace(task, compute=lambda queue: lockstep.attempt(compute(queue)))
        share = batches(task, self.rank, self.count)
        hidden = not (progress and task.rows and self.rank == 0)
        with tqdm(
            desc=task.name, unit="row", initial=len(results), total=len(results) + len(task.rows), disable=hidden
        ) as bar:
            while True:
                parts, error = self._exchange(lambda: next(share, {}))
                new = {row: result for part in parts for row, result in part.items()}
                results.update(new)
                if record is not None and new:
                    self.first(functools.partial(record, new))
                if error is not None:
                    raise error
                if not new:
                    return
                bar.update(len(new))
