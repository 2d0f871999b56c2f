"""Attaching the patch to a model, and taking it off again."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar, overload

import transformers
from torch import nn

from safeops.attention import _dispatch
from safeops.attention._dispatch import AttentionBackend
from safeops.errors import UnsupportedError
from safeops.llama import _base_hooks, _compat, _generate, _head_hooks, _hooks, _layers, _legacy, _rotary
from safeops.llama._families import FAMILIES, LLAMA, Family, family_of
from safeops.llama._loss import CausalLoss
from safeops.llama._state import PatchInfo, State
from safeops.rope._positions import OnInvalid, PositionCheck

_Model = TypeVar("_Model", bound=nn.Module)
_STATE = "_safeops_state"

_for_new_models: dict[str, Any] = {}
"""The options of the call without a model, while it is in force."""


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

    It serves LLaMA, Mistral, Qwen2, Qwen3, Gemma 2 and Phi-3.

    Args:
        model: A base model, a model with a head, or a wrapper that holds one. It is patched in place and
            returned; a second call only updates the options. Without it, every `LlamaModel` built from now
            on in this process is patched.
        backend: The attention back end. One that is forced and cannot run raises.
        on_invalid_position: "clamp" moves a bad position id into range and warns once.
        fused_loss: Given labels in training, compute the loss in tiles and return no logits.

    Raises:
        UnsupportedError: The model cannot be served. It is left unchanged.
    """
    _compat.require_supported()
    _dispatch.require_installed(backend)
    PositionCheck(on_invalid_position)
    options: dict[str, Any] = {"backend": backend, "on_invalid_position": on_invalid_position, "fused_loss": fused_loss}
    if model is None:
        _patch_new_models(options)
        return None
    bases = _bases(model)
    if not bases:
        families = ", ".join(f"{family.prefix}Model" for family in FAMILIES)
        raise UnsupportedError(
            f"{type(model).__name__} neither is nor holds one of {families}.\n"
            "For any other model, safeops.guard.guard_indices(model) checks its ids."
        )
    for base, family in bases.items():
        _compat.require_supported(family)
        _layers.require_stock_function(base)
        if not (_layers.attention_modules(family, base) and hasattr(base, "embed_tokens")):
            raise UnsupportedError(f"{type(base).__name__} lacks the layers or the embed_tokens of its base class.")
    for base, family in bases.items():
        _attach_outer(model, base, _attach_base(base, family, **options))
    return model


def unpatch(model: nn.Module | None = None) -> None:
    """Restore a model's stock behaviour. Without a model, stop patching new ones; those built stay patched."""
    if model is None:
        _for_new_models.clear()
        return
    for base in _bases(model):
        if base.__dict__.pop(_STATE, None) is not None:
            _layers.detach(base)
            if isinstance(rotary := getattr(base, "rotary_emb", None), _rotary.PatchedRotary):
                base.rotary_emb = rotary.stock
    for module in _modules(model):
        _hooks.remove(module)
        _generate.detach(module)


def patch_info(model: nn.Module) -> PatchInfo:
    """The attention back end of a model, the path that its last call took, and why."""
    for base in _bases(model):
        if state := base.__dict__.get(_STATE):
            backend, passed_over = state.chosen or _likely_backend(state, base)
            if state.fused_loss and state.why_unfused:
                passed_over = {**passed_over, "fused_loss": state.why_unfused}
            return PatchInfo(
                patched=True,
                backend=backend,
                path=state.path,
                reason=state.reason,
                passed_over=dict(passed_over),
                fused_loss=state.was_fused,
            )
    return PatchInfo(patched=False, reason="the model is not patched")


def _modules(model: object) -> Iterator[nn.Module]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _bases(model: object) -> dict[nn.Module, Family]:
    return {module: family for module in _modules(model) if (family := family_of(module))}


def _likely_backend(state: State, base: nn.Module) -> tuple[str, dict[str, str]]:
    if state.backend != "auto":
        return state.backend, {}
    return _dispatch.choose("auto", _layers.likely_request(base))


def _attach_base(base: Any, family: Family, backend: str, on_invalid_position: str, fused_loss: bool) -> State:
    state: State | None = base.__dict__.get(_STATE)
    if state is None:
        state = base.__dict__[_STATE] = State(family, backend, PositionCheck(on_invalid_position))
        # First, so that the user's hooks and FSDP's see the padded output.
        _hooks.add(base, state, _base_hooks.before_base, _base_hooks.after_base, whole_call=True, first=True)
    state.backend, state.positions.on_invalid, state.fused_loss = backend, on_invalid_position, fused_loss
    _layers.attach(state, base)
    if rotary := _rotary.replacement(state, base):
        base.rotary_emb = rotary
    for module in _layers.attention_modules(family, base) if _compat.IS_LEGACY else ():
        _legacy.computed_rope(module.rotary_emb)  # Reads the table now, and not in the first forward.
    for table in base.embed_tokens.modules():
        if _compat.is_plain_table(table):
            _hooks.remove(table)
            _hooks.add(table, state, _base_hooks.before_embedding)
    if not next(base.parameters()).is_meta:
        state.record_backend(*_likely_backend(state, base))
    return state


def _attach_outer(model: nn.Module, base: nn.Module, state: State) -> None:
    """Hook the wrapper that was given, and each head that holds this base model and no other."""
    in_head = False
    for outer in model.modules():
        is_head = isinstance(outer, transformers.PreTrainedModel)
        if outer is base or not (is_head or outer is model) or list(_bases(outer)) != [base]:
            continue
        _hooks.remove(outer)
        if in_head:  # As LLaVA has between its head and its language model. The head's call is the one to read.
            continue
        _hooks.add(outer, state, _head_hooks.before_head, _head_hooks.after_head, whole_call=True)
        if not is_head:
            continue
        if (projection := outer._modules.get("lm_head")) is not None:
            in_head = True
            if _compat.IS_LEGACY:
                _legacy.rebind(outer)
            own = outer.__dict__.get("_loss_function")
            outer._loss_function = CausalLoss(state, own, _compat.has_stock_forward(outer))  # type: ignore[assignment]
            if _compat.has_stock_forward(outer) and _compat.has_stock_stack(base):
                _generate.attach(outer)
            _hooks.remove(projection)
            _head_hooks.attach_projection(state, projection)
        elif isinstance(outer, state.family.cls("ForSequenceClassification")):
            _hooks.remove(outer.score)
            _hooks.add(outer.score, state, after=_head_hooks.after_sequence_scores)


def _patch_new_models(options: dict[str, Any]) -> None:
    if not _compat.is_upstream(LLAMA.cls("Attention").forward):
        raise UnsupportedError(
            "LlamaAttention.forward carries another attention patch.\n"
            "Remove the call that installs it; patch_flash_attn() replaces it."
        )
    _for_new_models.update(options)
    _wrap_post_init()


@functools.cache
def _wrap_post_init() -> None:
    """Every transformers model ends its constructor with `post_init`, even one that skips its parent's."""
    stock = transformers.PreTrainedModel.post_init

    @functools.wraps(stock)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if not _for_new_models:
            return
        if family_of(self) is LLAMA:
            patch_flash_attn(self, **_for_new_models)
            return
        for base in _bases(self):
            if state := base.__dict__.get(_STATE):
                _attach_outer(self, base, state)

    transformers.PreTrainedModel.post_init = post_init  # type: ignore[method-assign]
