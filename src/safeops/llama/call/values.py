"""The frozen values of one call: what the model is, what the call holds, and the route between them.

Nothing that the backward needs is in them. That travels in the layers' arguments, where checkpointing keeps it.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from safeops._core.checks import Array
from safeops.attention.internal import Plan
from safeops.llama._state import Arguments, Patch, Path, Role
from safeops.llama.budget.choose import Fit
from safeops.llama.families.family import Family, Head
from safeops.padding.internal import Mask

Strategy = Literal["padded", "real_tokens", "fused"]
"""What a causal head's output projection is given."""
Filling = Literal["never", "if possible", "when read", "at once"]
"""When the keys of unpadded layers are padded into a cache. "if possible" is "when read", but may leave none."""


@dataclass(frozen=True, kw_only=True)
class HeadSurvey:
    """A stock causal head. Each field is a reason against a shortcut, or None."""

    needs_padding: str | None = None
    cannot_fuse: str | None = None
    tells_copies_apart: str | None = None


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What the model is. A field that is a string or None names what stands in the way, if anything."""

    family: Family
    has_stock_loop: bool = True
    """Whether the base model and its layers hand their arguments on as transformers' do."""
    mask_reader: str | None = None
    """What can see a layer's mask, and so must be given a real one."""
    needs_padding: str | None = None
    """What may rely on the shape (batch, length, ...)."""
    tells_copies_apart: str | None = None
    """What would give two copies of a prefix other hidden states."""
    dropout: str | None = None
    """A dropout module that would too, unless one draw may serve all copies."""
    output_recorder: str | None = None
    """A model around the base model that collects the layers' outputs as they come."""
    rotates_fast: bool = False
    """Whether nothing but the stock attention sees the angles, so that they may take our form."""
    scales_by_length: bool = False
    vocabulary: int | None = None
    """The size of the table that `input_ids` will certainly index."""
    is_training: bool = False
    is_checkpointed: bool = False
    pads_caches: bool = True
    """Whether this transformers lets unpadded layers fill a cache."""
    head: HeadSurvey | None = None


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What a call asks for, by its arguments or else by the config."""

    cache: Literal["none", "by default", "asked", "empty", "passed"] = "none"
    """Where "empty" is a plain cache that was passed with nothing in it, as `generate()` does with a prompt."""
    gradients: bool = False
    attentions: bool = False
    hidden_states: bool = False
    router_logits: bool = False
    causal: bool = True
    loss: bool = False
    """Whether a stock causal head was given labels."""
    named_columns: bool = False
    """Whether `logits_to_keep` is a tensor."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """What a base model's call holds, checked and on the host."""

    mask: Mask
    splits: Array
    """[B, S] bool: the new tokens that begin a further document in their row."""
    past: int = 0
    """The cached tokens before them."""
    wanted: Wanted = Wanted()
    ids: Array | None = None
    """[B, S] token ids: the base model's or, if it was given embeddings, its head's."""
    has_embeddings: bool = False
    bad_ids_under_padding: Array | None = None
    positions: Array | None = None
    """[B, S] ids, if the caller gave any."""
    position_axes: Array | None = None
    """[axes, B, S] ids, if the caller gave several for each token. `positions` then only marks documents."""
    positions_were_mended: bool = False
    positions_stay: bool = False
    """Whether the given ids only count on from checked ones, and so go to the layers unread."""
    needs_its_masks: str | None = None
    """Why the layers must get the masks that came with the call."""
    needs_padding: str | None = None
    """An argument that does not survive unpadding."""
    labels: Mapping[str, Array] = field(default_factory=dict)
    """A stock head's."""
    kept: Array | None = None
    """The flat positions for which a stock causal head makes logits."""

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], **fields: Any) -> "Batch":
        """Right-padded rows whose tokens are not known yet."""
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        kept = np.arange(real.size).reshape(real.shape)
        return cls(**{"mask": Mask(keys=real), "splits": np.zeros_like(real), "kept": kept, **fields})

    @property
    def real(self) -> Array:
        """[B, S] bool: the new tokens that are not padding."""
        return self.mask.keys[:, self.mask.keys.shape[1] - self.splits.shape[1] :]

    @property
    def predicts(self) -> Array:
        """[B, S] bool: the tokens that the loss rule lets predict the next column."""
        predicts: Array = self.real & ~np.pad(self.splits[:, 1:], ((0, 0), (0, 1)))
        return predicts


@dataclass(frozen=True, kw_only=True)
class Route:
    """How a call is computed, and why."""

    path: Path
    reason: str
    keeps_mask: bool = False
    """Whether the layers get the mask and angles that a stock model would give them."""
    why_not_shared: str | None = None
    """None if prefixes are shared wherever that pays."""
    fills_cache: Filling = "never"
    watches_hidden_states: bool = False
    """Whether the returned hidden states must lie on the way to the loss."""
    strategy: Strategy = "padded"
    shares_logits: bool = False
    """Whether the output projection may run once for all the copies of a token."""
    why_unfused: str | None = "the call did not go through the stock causal-LM forward"
    checks_labels_early: bool = False

    @property
    def needs_cache(self) -> bool:
        """Whether unpadded layers must leave a cache that continues as stock's does."""
        return self.fills_cache in ("when read", "at once")


class ModelPlan(Plan):
    """An attention plan, with what else the layers need from the checks."""

    replaces_mask = True
    """False if the layers get the model's mask, and this plan only for its documents."""
    positions: Array | None = None
    """Checked ids for the tokens as the layers see them."""
    document_lengths: Array | None = None
    """The length of each of those tokens' documents, where the rotary scaling follows it."""
    shifts_positions = False
    """Whether left-padded rows count from their first token to share a prefix, which a cache could not tell."""
    needs_one_graph = False
    """Whether a gradient passes between the layers by another way than their inputs and outputs."""
    angles: dict[object, tuple[Tensor, Tensor]] | None = None
    """Shared by layers that each have a rotary module."""


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadRule:
    """What a head must know of one call of its base model."""

    batch: Batch
    strategy: Strategy = "padded"
    kept: Array | None = None
    """As in `Batch`, unless tokens were pruned on the way."""
    targets: Array | None = None
    """What each of those should predict, if the patch makes the loss."""
    projected: Array | None = None
    """If the projection ran on distinct tokens only: its row for each kept position, or -1 at padding."""


@dataclass(kw_only=True, eq=False)
class DecodingLoop:
    """What one run of `generate()`'s loop carries from step to step."""

    highest_id: int
    """That the loop may send back to the model."""
    has_chosen: bool = False
    """Whether the prompt is done, so that new ids are the loop's."""
    survey: tuple[object, Survey] | None = None
    """After what says whether it still holds."""
    last: Batch | None = None
    position: int = 0
    """The highest position id of the next step."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LentLabels:
    """Private copies of a custom head's labels."""

    tensors: Mapping[str, Tensor]
    expected: Batch | None = None
    """The batch for which they were corrected, if the head's arguments described one."""
    rows_without_first: Array | None = None
    """[B] bool: the rows whose first label that took away."""


@dataclass(kw_only=True, eq=False)
class Results:
    """What reaches a head's call from inside its `forward`, which hands nothing of ours back."""

    rules: list[HeadRule] = field(default_factory=list)
    """One for each call of the base model since the last loss."""
    has_loss: bool = False
    balancing_loss: object = None
    fused_input: Tensor | None = None
    fused_total: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """One call of a patched module, with its arguments by name."""

    patch: Patch
    role: Role
    module: Any
    arguments: Arguments
    is_stock: bool
    """Whether the code that runs is transformers', so that we know what it does with its arguments."""
    outer: "HeadCall | None"
    """The call of the same model's head, or subclass, that made this one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadCall(Call):
    head: Head | None = None
    """What a stock causal head does to its logits."""
    held_back: Arguments = field(default_factory=dict)
    """Labels that a stock head was not given, since the patch computes its loss."""
    lent: LentLabels | None = None
    loop: DecodingLoop | None = None
    ids_are_checked: bool = False
    results: Results = field(default_factory=Results)


@dataclass(frozen=True, kw_only=True, eq=False)
class BaseCall(Call):
    """`batch`, `plan` and `rule` are None where the patch cannot read the call, or leaves it to stock."""

    route: Route
    batch: Batch | None = None
    plan: ModelPlan | None = None
    rule: HeadRule | None = None
    position_ids: Tensor | None = None
    """The checked ids, as handed on."""
    rotates_fast: bool = False
    fit: Fit | None = None
    """How the layers run under an activation budget."""
    watched: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By identity: hidden states as the layers saw them, each with the padded form that the caller gets."""
    plans_from_arguments: list[tuple[list[object], object, ModelPlan]] = field(default_factory=list)
    """Read from what the layers were sent, and kept so that they share one host sync."""

    @classmethod
    def of(
        cls, call: Call, survey: Survey, route: Route, batch: Batch, plan: ModelPlan, arguments: Arguments, **more: Any
    ) -> "BaseCall":
        """`arguments` are the rewritten ones."""
        return cls(
            **vars(replace(call, is_stock=survey.has_stock_loop)),
            route=route,
            batch=batch,
            plan=plan,
            position_ids=arguments.get("position_ids"),
            rotates_fast=survey.rotates_fast and not route.keeps_mask,
            **more,
        )


CURRENT: ContextVar[Call | None] = ContextVar("safeops_call", default=None)
"""This thread's innermost call."""


def current_base(patch: Patch | None) -> BaseCall | None:
    call = CURRENT.get()
    return call if isinstance(call, BaseCall) and call.patch is patch else None


def current_causal_head() -> HeadCall | None:
    call = CURRENT.get()
    return call if isinstance(call, HeadCall) and call.role == "causal_lm" else None


def layers_of(call: Call) -> nn.ModuleList:
    layers: nn.ModuleList = getattr(call.module, call.patch.family.layers)
    return layers
