"""What a patched model holds: its settings, and each thread's record of the forward in progress.

Nothing that the backward needs is kept here. That travels in the layers' arguments, where gradient
checkpointing keeps it.
"""

import logging
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor, nn

from safeops._checks import Array
from safeops.llama._families import Family
from safeops.llama._plan import Plan
from safeops.padding import SequenceLayout
from safeops.rope._positions import PositionCheck

logger = logging.getLogger("safeops")


@dataclass(frozen=True, kw_only=True)
class PatchInfo:
    """What `patch_info` reports."""

    patched: bool
    backend: str | None = None
    """The attention back end of the last call; before any call, the one that the weights would get."""
    path: Literal["whole_stack", "per_layer"] | None = None
    """The path of the last call, or None before the first."""
    reason: str = ""
    """Why the last call took that path."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each faster back end was not used, and, under "fused_loss", why that was not."""
    fused_loss: bool = False
    """Whether the last call computed its loss without logits."""


class Seen:
    """Recognises a tensor, unless it has been edited in place since, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._reference = weakref.ref(tensor)
        self._version = self._version_of(tensor)

    @staticmethod
    def _version_of(tensor: Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def get(self) -> Tensor | None:
        tensor = self._reference()
        return tensor if tensor is not None and self._version_of(tensor) == self._version else None

    def matches(self, tensor: object) -> bool:
        return tensor is not None and self.get() is tensor


@dataclass(frozen=True, kw_only=True)
class Outer:
    """The call of a head or wrapper that is about to call the base model."""

    arguments: dict[str, Any]
    is_stock: bool
    """Whether the base model and the loss will get these very arguments."""
    vocabulary: int | None
    """The classes that `labels` name, if this is a causal head with the stock loss."""
    projection: nn.Module | None
    is_training: bool
    logit_cap: float | None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One call's checked input, on the host."""

    real: Array
    """[B, S] bool: the new tokens that are not padding."""
    splits: Array
    """[B, S] bool: those that begin a further document in their row."""
    past: int
    labels: list[tuple[Seen, Array]]
    """Label tensors that were fetched with the mask."""
    kept: Array | None
    """The flat positions that get logits, if the head's arguments say."""
    targets: Array | None = None
    """What each of those positions should predict, if a stock head has labels."""
    hidden: Seen | None = None
    """The base model's output."""
    has_rival: bool = False
    """Whether the output of an earlier call is still waiting for its loss."""


@dataclass(kw_only=True)
class Call:
    """The base model's forward in progress."""

    batch: Batch
    plan: Plan
    is_stock: bool
    is_contrasting: bool
    """Whether `generate()` wants the hidden states, as contrastive search does."""
    position_ids: Tensor | None = None
    """The checked ids, as handed on."""
    derived: list[tuple[list[Seen | None], object, Plan]] = field(default_factory=list)
    """Plans read from what a custom layer loop sent, so that its layers share one host sync."""


class InFlight(threading.local):
    outer: Outer | None = None
    call: Call | None = None
    last: Batch | None = None
    ids_are_checked = False
    head_input: tuple[Batch, Array, SequenceLayout | None] | None = None
    """While the output projection runs: its batch, its rows' flat positions, and how they were unpadded."""
    fused_input: Tensor | None = None
    fused: tuple[Tensor, int] | None = None
    """The summed loss and the number of targets, once the output projection has computed them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return InFlight, ()


class State:
    """Shared by the hooks of one base model. A plain class, which FSDP leaves alone in keyword arguments."""

    def __init__(self, family: Family, backend: str, positions: PositionCheck) -> None:
        self.family = family
        self.backend = backend
        self.positions = positions
        self.flight = InFlight()
        self.path: Literal["whole_stack", "per_layer"] | None = None
        self.reason = "the model has not been called yet"
        self.chosen: tuple[str, dict[str, str]] | None = None
        self.copies_verified = False
        self.has_own_rotation = False
        self.fused_loss = False
        self.why_unfused: str | None = None
        self.was_fused = False
        self._logged: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "copies_verified": False}  # A copy may run on other devices.

    def record_backend(self, name: str, passed_over: dict[str, str]) -> None:
        self.chosen = name, passed_over
        if name not in self._logged:
            self._logged.add(name)
            why = "".join(f"; not {other}: {reason}" for other, reason in passed_over.items())
            logger.info("Attention back end: %s%s", name, why)
