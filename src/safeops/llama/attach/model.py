"""Putting the patch on one model, and taking it off again."""

from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from safeops import _hf
from safeops._core import torch_private
from safeops._core.torch_private import child
from safeops._hf import equivalent_rope, origin
from safeops.attention.internal import choose_backend
from safeops.errors import UnsupportedError
from safeops.llama._state import MARK, Mark, Patch, Role, Settings, mark_of
from safeops.llama.attach import survey, wrappers
from safeops.llama.call import rotary
from safeops.llama.call.check import check_lookup
from safeops.llama.families.declared import REFUSED_HOLDERS, family_of, projection_of
from safeops.llama.families.family import Family
from safeops.llama.heads import fused, stock

_ROLES: dict[str, Role] = {
    "ForSequenceClassification": "classifier",
    "ForTokenClassification": "token_classifier",
    "ForQuestionAnswering": "question_answering",
}


def attach(model: nn.Module, settings: Settings) -> None:
    for base, family in require_served(model).items():
        attach_heads(model, base, _attach_base(base, family, settings))


def detach(model: nn.Module | None) -> None:
    for module in list(_modules(model)):
        torch_private.remove_hooks(module, check_lookup, fused.take_input, fused.compute_loss, stock.zero_logits)
        if (mark := module.__dict__.pop(MARK, None)) is not None:
            wrappers.forget(mark)
            wrappers.unwrap_instance_forward(module)
            if mark.role == "base":
                survey.detach_attention(mark.patch.family, module)
                rotary.detach(mark.patch.family, module)


def _modules(model: object) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def bases(model: object) -> dict[nn.Module, Family]:
    return {module: family for module in _modules(model) if (family := family_of(module))}


def require_served(model: nn.Module) -> dict[nn.Module, Family]:
    if not (found := bases(model)):
        raise UnsupportedError(
            f"{type(model).__name__} neither is nor holds a model of a family that the patch serves.\n"
            "docs/reference/models.md lists those. For others, safeops.guard.guard_indices(model) checks the indices."
        )
    for name in {type(module).__name__ for module in model.modules()}.intersection(REFUSED_HOLDERS):
        raise UnsupportedError(
            f"{name} attends to another model's keys, which the patch cannot check.\nLeave it stock."
        )
    for base, family in found.items():
        _hf.require_supported(family.prefix, family.since)
        if not survey.examine_layers(family, base).attentions:
            raise UnsupportedError(f"{type(base).__name__} lacks the {family.layers} with attention of its base class.")
    return found


def likely_backend(patch: Patch, base: nn.Module) -> tuple[str, dict[str, str]]:
    if patch.settings.backend != "auto":
        return patch.settings.backend, {}
    return choose_backend("auto", survey.likely_request(patch, base))


def _mark(module: nn.Module, patch: Patch, role: Role) -> None:
    if (old := mark_of(module)) is not None:
        wrappers.forget(old)
    mark = module.__dict__[MARK] = Mark(patch, role, module)
    wrappers.install(mark)
    origin.rebind(module)
    if role == "causal_lm":
        wrappers.wrap_instance_forward(module)


def _attach_base(base: nn.Module, family: Family, settings: Settings) -> Patch:
    patch = mark.patch if (mark := mark_of(base)) else Patch(family, settings)
    patch.settings, patch.positions.on_invalid = settings, settings.on_invalid_position
    patch.report.recomputed, patch.report.parts, patch.report.why_recomputed = None, 1, None  # Another budget's.
    _mark(base, patch, "base")
    rotary.attach(patch, base)
    for module in survey.attach_attention(patch, base).attentions:
        equivalent_rope(child(module, family.rotary))  # Reads its values now, and not in the first forward.
    for table in filter(origin.is_plain_table, _modules(child(base, family.embedding))):
        if check_lookup not in torch_private.forward_pre_hooks(table):
            table.register_forward_pre_hook(check_lookup)
    if not next(base.parameters()).is_meta:
        patch.report.note_backend(*likely_backend(patch, base))
    return patch


def attach_heads(model: nn.Module, base: nn.Module, patch: Patch) -> None:
    """Mark each head that holds this base model and no other."""
    for head in model.modules():
        if child(head, "language_model") is base:
            origin.rebind(head)
        is_model = isinstance(head, transformers.PreTrainedModel) and head is not base
        if is_model and list(bases(head)) == [base] and (role := _role(head, patch.family)):
            _mark(head, patch, role)


def _role(head: Any, family: Family) -> Role | None:
    for suffix, role in _ROLES.items():
        if family.has_class(head, suffix):
            return role
    holds_causal_lm = any(family.has_class(module, "ForCausalLM") for module in head.children())
    is_causal = projection_of(head) is not None or (holds_causal_lm and head.can_generate())
    return "causal_lm" if is_causal else None
