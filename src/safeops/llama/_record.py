"""What a patched model holds, and the record of a call in progress.

Nothing that the backward needs is in the record. That travels in the layers' arguments, where gradient
checkpointing keeps it.
"""

import importlib
import logging
import warnings
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.checks import Array
from safeops.attention.internal import Plan
from safeops.llama._families import BY_TYPE
from safeops.llama._family import Family, Head
from safeops.padding.internal import Mask
from safeops.rope.internal import PositionCheck

MARK = "_safeops"
Arguments = dict[str, Any]
Role = Literal["base", "causal_lm", "classifier", "token_classifier", "question_answering"]
Path = Literal["whole_stack", "per_layer", "stock"]

logger = logging.getLogger("safeops")


@dataclass(frozen=True, kw_only=True)
class Settings:
    backend: str
    on_invalid_position: str
    fused_loss: bool
    share_prefixes: bool = True


@dataclass(frozen=True, kw_only=True)
class PatchInfo:
    """What `patch_info` reports."""

    patched: bool
    backend: str | None = None
    """The attention back end of the last call; before any call, the one that the weights would get."""
    path: Path | None = None
    """The path of the last call, or None before the first. "stock" is that of continuous batching."""
    reason: str = ""
    """Why the last call took that path."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why each faster back end was not used, and, under "fused_loss", why that was not."""
    fused_loss: bool = False
    """Whether the last call computed its loss without logits."""
    tokens_given: int = 0
    """The real tokens of the last call."""
    tokens_computed: int = 0
    """Those that its layers ran on: fewer where prefixes were shared, and padding too on the per-layer path."""
    why_not_shared: str | None = None
    """Why the last call computed every copy of a prefix, if it did."""


class Report:
    """What the last call did. Calls write it, and only `patch_info` reads it."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.reason = "the model has not been called yet"
        self.backend: tuple[str, dict[str, str]] | None = None
        self.was_fused = False
        self.why_unfused: str | None = None
        self.tokens = 0, 0
        self.why_not_shared: str | None = None
        self._logged: set[str] = set()

    def note_backend(self, name: str, passed_over: dict[str, str]) -> None:
        self.backend = name, passed_over
        if name not in self._logged:
            self._logged.add(name)
            why = "".join(f"; not {other}: {reason}" for other, reason in passed_over.items())
            logger.info("Attention back end: %s%s", name, why)

    def warn_unfused(self) -> None:
        """Once for each reason, since someone who asked for the fused loss may now run out of memory."""
        if self.why_unfused and self.why_unfused not in self._logged:
            self._logged.add(self.why_unfused)
            warnings.warn(f"fused_loss=True has no effect on this call: {self.why_unfused}.", stacklevel=2)


class Patch:
    """Shared by a base model and its heads."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self.family, self.settings, self.report = family, settings, Report()
        self.positions = PositionCheck(settings.on_invalid_position)
        self.copies_verified = False
        self.model_kernel: str | None = None
        """The name of the flash kernel that the model's config asks for."""

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, so that a pickle depends on few of our names. A copy verifies its own devices."""
        return {"model_type": self.family.model_type, **vars(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = Settings(**{name: value for name, value in state.items() if name != "model_type"})
        vars(self).update(vars(Patch(BY_TYPE[state["model_type"]], settings)))


class Mark:
    """Makes a module a patched one. Without it, the wrappers on its class hand its calls on untouched."""

    def __init__(self, patch: Patch, role: Role, module: nn.Module) -> None:
        self.patch, self.role = patch, role
        # Not a class that FSDP or a parametrization made for this one module, which no pickle could name.
        self.cls = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch."))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        importlib.import_module("safeops.llama._install").install(self)  # This may be another process.


def mark_of(module: object) -> Mark | None:
    mark: Mark | None = getattr(module, "__dict__", {}).get(MARK)
    return mark


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A base model's checked tokens, on the host."""

    real: Array
    """[B, S] bool: the new tokens that are not padding."""
    splits: Array
    """[B, S] bool: those that begin a further document in their row."""
    past: int = 0
    """The cached tokens before them."""
    ids: Array | None = None
    """[B, S] checked token ids, if they will certainly index a table."""

    @property
    def predicts(self) -> Array:
        """[B, S] bool: the tokens that the loss rule lets predict the next column."""
        predicts: Array = self.real & ~np.pad(self.splits[:, 1:], ((0, 0), (0, 1)))
        return predicts


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A base model's checked arguments."""

    batch: Batch
    mask: Mask
    device: torch.device
    positions: Array | None
    """[B, S] checked ids, if the caller gave any."""
    position_axes: Array | None
    """[axes, B, S] checked ids, if the caller gave several for each token. `positions` then only marks documents."""
    positions_were_mended: bool
    positions_stay: bool = False
    """Whether the given ids only count on from checked ones, and so go to the layers unread."""
    has_images_in_padding: bool
    vocabulary: int | None
    """The size of the table that `input_ids` were checked against, if they will certainly index one."""
    bad_ids_under_padding: Array | None
    for_head: dict[str, Array]
    """A stock head's labels and the columns that it keeps, which came in the same transfer."""


class Layers(NamedTuple):
    """What one walk over a base model's layers found."""

    attentions: list[Any]
    are_stock: bool
    """Whether every layer hands its arguments on to its attention."""
    mask_reader: str | None
    """A hook that can see a layer's mask, and so must be given a real one."""
    rotate_fast: bool
    """Whether only our wrapper will see the angles."""


@dataclass(kw_only=True, eq=False)
class DecodingLoop:
    """One run of `generate()`'s loop."""

    highest_id: int
    """That the loop may send back to the model."""
    has_chosen: bool = False
    """Whether the prompt is done, so that new ids are the loop's own."""
    last: Inputs | None = None
    """Of the base model's last call."""
    position: int = 0
    """The highest position id of the next one."""
    layers: tuple[object, Layers] | None = None
    """The last walk over the layers, after what says whether it still holds."""


class ModelPlan(Plan):
    """An attention plan, with what else the layers need from the checks."""

    replaces_mask = True
    """False if the layers get the model's own mask, and this plan only for its documents."""
    positions: Array | None = None
    """Checked ids for the tokens as the layers see them."""
    document_lengths: Array | None = None
    """The length of each of those tokens' documents, where the rotary scaling follows it."""
    angles: dict[object, tuple[Tensor, Tensor]] | None = None
    """Shared by layers that each have a rotary module."""


@dataclass(kw_only=True, eq=False)
class Call:
    """One call of a patched module. `_forward.run` makes it current, and always ends that."""

    patch: Patch
    role: Role
    module: Any
    arguments: Arguments
    is_stock: bool
    """Whether the code that runs is transformers' own, so that we know what it does with its arguments."""
    outer: "Call | None"
    """The call of the same model's head, or subclass, that made this one."""

    # Of a base model's call.
    batch: Batch | None = None
    path: Path | None = None
    plan: ModelPlan | None = None
    position_ids: Tensor | None = None
    """The checked ids, as handed on."""
    rotates_fast: bool = False
    """Whether nothing but the stock attention will see the angles, so that they may take our own form."""
    ids_are_checked: bool = False
    plans_from_arguments: list[tuple[list[object], object, ModelPlan]] = field(default_factory=list)
    """Read from what the layers were sent, and kept so that they share one host sync."""

    # Of a head's call.
    loop: DecodingLoop | None = None
    """The loop of `generate()` that made it."""
    head: Head | None = None
    """What a stock causal head does to its logits."""
    held_back: Arguments = field(default_factory=dict)
    """Labels that a stock head was not given, since the patch computes its loss."""
    owns_labels: bool = False
    """Whether another head was given copies of its labels, to which the rule may still be applied."""
    batches: list[Batch] = field(default_factory=list)
    """What the base model has seen since the last loss."""
    has_loss: bool = False
    strategy: Literal["padded", "real_tokens", "fused"] = "padded"
    """What the output projection is given."""
    kept: Array | None = None
    """The flat positions that get logits."""
    targets: Array | None = None
    """What each of those should predict."""
    balancing_loss: object = None
    """That of the experts, once the head has computed it."""
    fused_linear: nn.Module | None = None
    """The module in whose call the fused loss is computed."""
    fused_input: Tensor | None = None
    fused_total: Tensor | None = None

    def setting(self, name: str) -> Any:
        """An argument or, if it was left out, the config's value."""
        value = self.arguments.get(name)
        return getattr(self.module.config, name, None) if value is None else value


CURRENT: ContextVar[Call | None] = ContextVar("safeops_call", default=None)


def current(patch: Patch | None, role: Role) -> Call | None:
    """This thread's innermost call, if it is of that model and role."""
    call = CURRENT.get()
    return call if call is not None and call.patch is patch and call.role == role else None
