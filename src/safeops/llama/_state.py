"""What a patched model holds. Pickles name `Mark` and `Patch`."""

import importlib
import logging
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from safeops.llama._totals import Tally, Totals
from safeops.llama.families.declared import BY_TYPE
from safeops.llama.families.family import Family
from safeops.rope.internal import PositionCheck

MARK = "_safeops"
Arguments = dict[str, Any]
Role = Literal["base", "causal_lm", "classifier", "token_classifier", "question_answering"]
Sharing = bool | Literal["always"]
Path = Literal["whole_stack", "per_layer", "stock"]

logger = logging.getLogger("safeops")


@dataclass(frozen=True, kw_only=True)
class Settings:
    backend: str
    on_invalid_position: str
    fused_loss: bool
    share_prefixes: Sharing = True
    correct_labels: bool = True
    activation_budget: int | Literal["auto"] | None = None


@dataclass(frozen=True, kw_only=True)
class PatchInfo:
    """What `patch_info` reports."""

    patched: bool
    backend: str | None = None
    """The attention back end of the last call; before any call, the one that the weights would get."""
    path: Path | None = None
    """The path of the last call, or None before the first. "stock" is that of continuous batching and of vmap."""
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
    recomputed_layers: int | None = None
    """How many layers the last training call recomputed under its `activation_budget`, if that decided."""
    parts: int = 1
    """In how many parts that call ran its batch."""
    why_recomputed: str | None = None
    """The sizes from which the budget chose those two."""
    totals: Totals = field(default_factory=Totals)
    """The tokens of all calls since the model was patched."""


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
        self.recomputed: int | None = None
        self.parts = 1
        self.why_recomputed: str | None = None
        self.layer_costs: dict[object, list[tuple[int, int]]] = {}
        self.has_trained = False
        self.tally = Tally()
        self.searches_left = 8
        """For prefixes that only dropout keeps from being shared."""
        self._logged: set[str] = set()

    def note_backend(self, name: str, passed_over: dict[str, str]) -> None:
        self.backend = name, passed_over
        if name not in self._logged:
            self._logged.add(name)
            why = "".join(f"; not {other}: {reason}" for other, reason in passed_over.items())
            logger.info("Attention back end: %s%s", name, why)

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._logged:
            self._logged.add(kind)
            warnings.warn(message, stacklevel=2)


class Patch:
    """Shared by a base model and its heads."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self.family, self.settings, self.report = family, settings, Report()
        self.positions = PositionCheck(settings.on_invalid_position)
        self.copies_verified = False
        self.model_kernel: str | None = None
        """The name of the flash kernel that the model's config asks for."""
        self.head_classes: weakref.WeakSet[Any] = weakref.WeakSet()
        """Of its causal heads."""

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

    @property
    def fuses_loss(self) -> bool:
        """For the memory planner, which does not import this package."""
        return self.role == "causal_lm" and self.patch.settings.fused_loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        importlib.import_module("safeops.llama.attach.wrappers").install(self)  # This may be another process.


def mark_of(module: object) -> Mark | None:
    mark: Mark | None = getattr(module, "__dict__", {}).get(MARK)
    return mark
