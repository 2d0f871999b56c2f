"""Attaching the patch to a model, and taking it off again."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, TypeVar, overload

import transformers
from torch import nn

from safeops import _hf
from safeops._core import torch_private
from safeops._core.torch_private import child
from safeops._hf import equivalent_rope, installer, origin
from safeops.attention.internal import (
    AttentionBackend,
    choose_backend,
    require_installed,
)
from safeops.errors import UnsupportedError
from safeops.llama import _fused_loss, _inputs, _install, _instance_forward, _layers, _rotary
from safeops.llama._families import FAMILIES, REFUSED_HOLDERS, family_of, projection_of
from safeops.llama._family import Family
from safeops.llama._record import MARK, Mark, Patch, PatchInfo, Role, Settings, logger, mark_of
from safeops.rope.internal import OnInvalid, PositionCheck

_Model = TypeVar("_Model", bound=nn.Module)

_for_new_models: dict[str, Any] = {}
"""While the call without a model is in force: its `options`, and whom to `report` to."""
_ROLES: dict[str, Role] = {
    "ForSequenceClassification": "classifier",
    "ForTokenClassification": "token_classifier",
    "ForQuestionAnswering": "question_answering",
}


@overload
def patch_flash_attn(
    model: _Model,
    *,
    backend: AttentionBackend = ...,
    on_invalid_position: OnInvalid = ...,
    fused_loss: bool = ...,
) -> _Model: ...


@overload
def patch_flash_attn(
    model: None = None,
    *,
    backend: AttentionBackend = ...,
    on_invalid_position: OnInvalid = ...,
    fused_loss: bool = ...,
) -> None: ...


def patch_flash_attn(
    model: nn.Module | None = None,
    *,
    backend: AttentionBackend = "auto",
    on_invalid_position: OnInvalid = "raise",
    fused_loss: bool = False,
) -> nn.Module | None:
    """Make a model check its masks and ids, and compute on real tokens only.

    It serves LLaMA and some eighty other families, which the manual lists.

    Args:
        model: A base model, a model with a head, or a wrapper that holds one. It is patched in place and
            returned; a second call only updates the options. Without it, every model of a served family that
            is built from now on in this process is patched.
        backend: The attention back end. One that is forced and cannot run raises.
        on_invalid_position: "clamp" moves a bad position id into range and warns once.
        fused_loss: Given labels in training, compute the loss in tiles and return no logits.

    Raises:
        UnsupportedError: The model cannot be served. It is left unchanged.
    """
    require_installed(backend)
    PositionCheck(on_invalid_position)
    settings = Settings(backend=backend, on_invalid_position=on_invalid_position, fused_loss=fused_loss)
    if model is None:
        _patch_new_models(settings)
        return None
    bases = _require_served(model)
    for base, family in bases.items():
        _attach_heads(model, base, _attach_base(base, family, settings))
    return model


def unpatch(model: nn.Module | None = None) -> None:
    """Restore a model's stock behaviour. Without a model, stop patching new ones; those built stay patched.

    Once no patched model is left, transformers is as it was.
    """
    if model is None:
        _for_new_models.clear()
    for module in list(_modules(model)):
        _fused_loss.detach(module)
        torch_private.remove_hooks(module, _inputs.check_lookup)
        if (mark := module.__dict__.pop(MARK, None)) is not None:
            _install.forget(mark)
            _instance_forward.detach(module)
            if mark.role == "base":
                _layers.detach(mark.patch.family, module)
                _rotary.detach(mark.patch.family, module)
    if not _for_new_models:
        _install.restore_if_unused()


def patch_info(model: nn.Module) -> PatchInfo:
    """The attention back end of a model, the path that its last call took, and why."""
    for base in _bases(model):
        if mark := mark_of(base):
            settings, report = mark.patch.settings, mark.patch.report
            backend, passed_over = report.backend or _likely_backend(mark.patch, base)
            if settings.fused_loss and report.why_unfused and not report.was_fused:
                passed_over = {**passed_over, "fused_loss": report.why_unfused}
            return PatchInfo(
                patched=True,
                backend=None if report.path == "stock" else backend,
                path=report.path,
                reason=report.reason,
                passed_over=dict(passed_over),
                fused_loss=report.was_fused,
            )
    return PatchInfo(patched=False, reason="the model is not patched")


def _modules(model: object) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _bases(model: object) -> dict[nn.Module, Family]:
    return {module: family for module in _modules(model) if (family := family_of(module))}


def _require_served(model: nn.Module) -> dict[nn.Module, Family]:
    if not (bases := _bases(model)):
        raise UnsupportedError(
            f"{type(model).__name__} neither is nor holds a model of a family that the patch serves.\n"
            "docs/models.md lists those. For any other, safeops.guard.guard_indices(model) checks its indices."
        )
    for name in {type(module).__name__ for module in model.modules()}.intersection(REFUSED_HOLDERS):
        raise UnsupportedError(
            f"{name} attends to another model's keys, which the patch cannot check.\nLeave it stock."
        )
    for base, family in bases.items():
        _hf.require_supported(family.prefix, family.since)
        if not (_layers.examine(family, base).attentions and hasattr(base, family.embedding)):
            raise UnsupportedError(
                f"{type(base).__name__} lacks the {family.layers} with attention, or the {family.embedding}, of its "
                "base class."
            )
    return bases


def _likely_backend(patch: Patch, base: nn.Module) -> tuple[str, dict[str, str]]:
    if patch.settings.backend != "auto":
        return patch.settings.backend, {}
    return choose_backend("auto", _layers.likely_request(patch.family, base))


def _mark(module: nn.Module, patch: Patch, role: Role) -> None:
    if (old := mark_of(module)) is not None:
        _install.forget(old)
    mark = module.__dict__[MARK] = Mark(patch, role, module)
    _install.install(mark)
    origin.rebind(module)
    if role == "causal_lm":
        _instance_forward.attach(module)


def _attach_base(base: nn.Module, family: Family, settings: Settings) -> Patch:
    patch = mark.patch if (mark := mark_of(base)) else Patch(family, settings)
    patch.settings, patch.positions.on_invalid = settings, settings.on_invalid_position
    _mark(base, patch, "base")
    _rotary.attach(patch, base)
    for module in _layers.attach(patch, base).attentions:
        equivalent_rope(child(module, family.rotary))  # Reads its values now, and not in the first forward.
    for table in filter(origin.is_plain_table, getattr(base, family.embedding).modules()):
        if _inputs.check_lookup not in torch_private.forward_pre_hooks(table):
            table.register_forward_pre_hook(_inputs.check_lookup)
    if not next(base.parameters()).is_meta:
        patch.report.note_backend(*_likely_backend(patch, base))
    return patch


def _attach_heads(model: nn.Module, base: nn.Module, patch: Patch) -> None:
    """Mark each head that holds this base model and no other."""
    for head in model.modules():
        is_model = isinstance(head, transformers.PreTrainedModel) and head is not base
        if is_model and list(_bases(head)) == [base] and (role := _role(head, patch.family)):
            _mark(head, patch, role)


def _role(head: Any, family: Family) -> Role | None:
    for suffix, role in _ROLES.items():
        if family.has_class(head, suffix):
            return role
    holds_causal_lm = any(family.has_class(module, "ForCausalLM") for module in head.children())
    is_causal = projection_of(head) is not None or (holds_causal_lm and head.can_generate())
    return "causal_lm" if is_causal else None


def patch_new_models(report: Callable[[str, str | None], None], *, fused_loss: bool = False) -> None:
    """As `patch_flash_attn()`, but a model that cannot be served stays stock.

    `report` is called once for each class of whole model that is built, with its name and why it is not patched.
    """
    _for_new_models.update(options={"fused_loss": fused_loss}, report=functools.cache(report))
    installer.wrap(transformers.PreTrainedModel, "post_init", _post_init)


def _patch_new_models(settings: Settings) -> None:
    for family in (family for family in FAMILIES if family.module_name in sys.modules):
        for attention in (cls for cls in family.attention_classes if not origin.is_upstream(cls.forward)):
            raise UnsupportedError(
                f"{attention.__name__}.forward carries another attention patch.\n"
                "Remove the call that installs it; patch_flash_attn() replaces it."
            )
    _for_new_models.update(options=asdict(settings))
    installer.wrap(transformers.PreTrainedModel, "post_init", _post_init)


def _post_init(stock: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Every transformers model ends its constructor with `post_init`, even one that skips its parent's."""
    stock(model, *args, **kwargs)
    if not _for_new_models:
        return
    report, family, why_not = _for_new_models.get("report"), family_of(model), None
    try:
        if family is not None or not _is_part_of_another(model):
            _require_served(model)
        if family is not None:
            patch_flash_attn(model, **_for_new_models["options"])
    except UnsupportedError as error:
        why_not = str(error).partition("\n")[0]
        if report is None and family is not None and _hf.is_supported(family.since):
            raise
    for base in _bases(model):
        if (mark := mark_of(base)) and base is not model:
            _attach_heads(model, base, mark.patch)
    if why_not is not None:
        unpatch(model)
    if not _is_part_of_another(model):
        if report is not None:
            report(type(model).__name__, why_not)
        elif why_not is not None:
            logger.info("%s is not patched: %s", type(model).__name__, why_not)


def _is_part_of_another(model: nn.Module) -> bool:
    """Whether the constructor of another transformers model is building this one."""
    builders = (
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(isinstance(other, transformers.PreTrainedModel) and other is not model for other in builders)
