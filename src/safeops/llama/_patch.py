"""The public functions."""

from typing import Literal, TypeVar, overload

from torch import nn

from safeops._core.checks import require_size
from safeops._hf import ERA
from safeops.attention.internal import AttentionBackend, require_installed
from safeops.errors import InputError
from safeops.llama._state import PatchInfo, Settings, Sharing, mark_of
from safeops.llama.attach import model as attaching
from safeops.llama.attach import new_models, wrappers
from safeops.rope.internal import OnInvalid, PositionCheck

_Model = TypeVar("_Model", bound=nn.Module)


@overload
def patch_flash_attn(
    model: _Model,
    *,
    backend: AttentionBackend = ...,
    on_invalid_position: OnInvalid = ...,
    fused_loss: bool = ...,
    share_prefixes: Sharing = ...,
    correct_labels: bool = ...,
    activation_budget: int | str | None = ...,
) -> _Model: ...


@overload
def patch_flash_attn(
    model: None = None,
    *,
    backend: AttentionBackend = ...,
    on_invalid_position: OnInvalid = ...,
    fused_loss: bool = ...,
    share_prefixes: Sharing = ...,
    correct_labels: bool = ...,
    activation_budget: int | str | None = ...,
) -> None: ...


def patch_flash_attn(
    model: nn.Module | None = None,
    *,
    backend: AttentionBackend = "auto",
    on_invalid_position: OnInvalid = "raise",
    fused_loss: bool = False,
    share_prefixes: Sharing = True,
    correct_labels: bool = True,
    activation_budget: int | str | None = None,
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
        share_prefixes: Compute only once the tokens with which several sequences begin. The result is the same.
            "always" also shares across dropout modules, such as LoRA's, with one draw for all copies of a token.
        correct_labels: Give a head with a `forward` of your own its labels under the loss rule. Pass False if it
            puts tokens before the text, or skips labels on padding by itself. Labels that it hands to its parent's
            `forward` or to `loss_function` still get the rule.
        activation_budget: What a training call may hold for its backward: bytes, a size such as "6GiB", or "auto" for
            what is free on the GPU. The patch then recomputes only the layers that it must, and past that runs the
            rows in parts. None leaves checkpointing to you.

    Raises:
        UnsupportedError: The model cannot be served. It is left unchanged.
    """
    require_installed(backend, any(ERA.flash_name(base.config) for base in attaching.bases(model)))
    PositionCheck(on_invalid_position)
    if isinstance(share_prefixes, str) and share_prefixes != "always":
        raise InputError(f'share_prefixes is {share_prefixes!r}.\nPass True, False or "always".')
    budget: int | Literal["auto"] | None = "auto" if activation_budget == "auto" else None
    if activation_budget not in (None, "auto"):
        budget = require_size("activation_budget", activation_budget)
    settings = Settings(
        backend=backend,
        on_invalid_position=on_invalid_position,
        fused_loss=fused_loss,
        share_prefixes=share_prefixes,
        correct_labels=correct_labels,
        activation_budget=budget,
    )
    if model is None:
        new_models.start(settings)
        return None
    attaching.attach(model, settings)
    return model


def unpatch(model: nn.Module | None = None) -> None:
    """Restore a model's stock behaviour. Without a model, stop patching new ones; those built stay patched.

    Once no patched model is left, transformers is as it was.
    """
    if model is None:
        new_models.stop()
    attaching.detach(model)
    if not new_models.is_on():
        wrappers.restore_if_unused()


def patch_info(model: nn.Module) -> PatchInfo:
    """The attention back end of a model, the path that its last call took, and why."""
    for base in attaching.bases(model):
        if mark := mark_of(base):
            settings, report = mark.patch.settings, mark.patch.report
            backend, passed_over = report.backend or attaching.likely_backend(mark.patch, base)
            if settings.fused_loss and report.why_unfused and not report.was_fused:
                passed_over = {**passed_over, "fused_loss": report.why_unfused}
            return PatchInfo(
                patched=True,
                backend=None if report.path == "stock" else backend,
                path=report.path,
                reason=report.reason,
                passed_over=dict(passed_over),
                fused_loss=report.was_fused,
                tokens_given=report.tokens[0],
                tokens_computed=report.tokens[1],
                why_not_shared=report.why_not_shared,
                recomputed_layers=report.recomputed,
                parts=report.parts,
                why_recomputed=report.why_recomputed,
                totals=report.tally.totals,
            )
    return PatchInfo(patched=False, reason="the model is not patched")
