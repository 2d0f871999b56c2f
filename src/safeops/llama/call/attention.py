"""The attention function that transformers calls in each layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.backends import is_compiling
from safeops._core.checks import fetch, upload
from safeops._core.torch_private import TensorWatch, never_compiled
from safeops._hf import ATTENTION_NAME, ERA, Callbacks
from safeops.attention.internal import LayerOptions, Plan, attend_as_operator
from safeops.errors import MaskError, UnsupportedError
from safeops.llama._state import Patch
from safeops.llama.call import rotary
from safeops.llama.call.values import ModelPlan, current_base
from safeops.padding.internal import (
    Mask,
    MaskReader,
    as_tensor,
    find_splits,
    offsets_wanted,
    read_given_offsets,
    require_position_ids,
    visible,
)


class AttentionConfig:
    """A patched attention module's view of its config, which names our attention function.

    The config itself keeps its own name, because other models may share it or be built from it.
    """

    _attn_implementation = ATTENTION_NAME
    shared: Any
    patch: Patch

    def __init__(self, shared: Any, patch: Patch) -> None:
        self.__dict__.update(shared=shared, patch=patch)

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # Copying and pickling must see this object.
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.shared, name, value)


class _Sizes(NamedTuple):
    batch: int
    heads: int
    length: int
    width: int
    """The keys, cached ones included."""
    device: torch.device


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    config = getattr(module, "config", None)
    patch = config.patch if isinstance(config, AttentionConfig) else None
    for name in ("position_bias", "head_mask"):
        if kwargs.get(name) is not None:
            raise UnsupportedError(f'safeops attention cannot honour {name}. Use attn_implementation="eager".')
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    window = patch.family.window(module, sliding_window) if patch else sliding_window
    if window is not None and not causal:
        window += 1  # transformers' bidirectional mask reaches one key further than its causal one.
    options = LayerOptions(causal, scaling, dropout, window, softcap, patch.model_kernel if patch else None)
    backend = patch.settings.backend if patch else "auto"
    plan, stands_for_mask = ERA.received(attention_mask, kwargs)
    if plan is not None and plan.needs_one_graph and not torch.is_grad_enabled():
        raise UnsupportedError(
            "A layer runs without gradients, as under reentrant checkpointing, so the keys that this model's layers "
            'share would lose theirs.\nCall model.gradient_checkpointing_enable({"use_reentrant": False}).'
        )
    if plan is None or not stands_for_mask:
        sizes = _Sizes(query.shape[0], query.shape[1], query.shape[2], key.shape[2], query.device)
        plan = _plan_from_arguments(patch, config, plan, sizes, attention_mask, kwargs)
    if is_compiling() and plan.is_compilable:
        return attend_as_operator(plan, backend, query, key, value, options, s_aux), None
    return _attend(patch, backend, plan, query, key, value, options, s_aux)


@never_compiled
def _attend(
    patch: Patch | None,
    backend: str,
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: LayerOptions,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    out, weights, choice = plan.attend(backend, q, k, v, options, sinks)
    if patch:
        patch.report.note_backend(choice.backend, choice.passed_over)
    return out, weights


def _angles(module: Any, x: Tensor, mask: Any, kwargs: dict[str, Any], past: int, as_table: bool) -> tuple[Tensor, ...]:
    patch, (plan, _) = module.config.patch, ERA.received(mask, kwargs)
    if plan is None:
        sizes = _Sizes(len(x), module.num_heads, x.shape[1], past + x.shape[1], x.device)
        plan = _plan_from_arguments(patch, module.config, None, sizes, mask, kwargs)
    return rotary.layer_angles(
        patch, getattr(module, patch.family.rotary), plan, x, kwargs["position_ids"], past, as_table
    )


CALLBACKS = Callbacks(attention, lambda module: isinstance(module.config, AttentionConfig), _angles)


@never_compiled
def _plan_from_arguments(
    patch: Patch | None, config: Any, sent: ModelPlan | None, sizes: _Sizes, mask: Any, kwargs: dict[str, Any]
) -> ModelPlan:
    """The plan under a custom layer loop or an unknown hook, or for a model that only names our attention.

    It rests on the layer's arguments alone, so that a checkpointed layer finds the same one in the
    backward. The call in progress only saves host syncs, says how full a cache is, and exposes lost marks.
    """
    call = current_base(patch)
    given = sent or (call.plan if call else None)
    needs_weights = bool(kwargs.get("output_attentions") or getattr(config, "output_attentions", False))
    is_stock_loop = sent is not None or (call is not None and call.is_stock)
    if given is not None and (given.replaces_mask or (mask is None and is_stock_loop)):
        _refuse_lost_mask(given)
    if call is None or call.batch is None or given is None:
        return _read_arguments(sizes, mask, kwargs, sent, needs_weights, None)
    marks = [mask, *(kwargs.get(name) for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k"))]
    for watches, known_sizes, plan in call.plans_from_arguments:
        pairs = zip(watches, marks, strict=True)
        if known_sizes == sizes and all(_is_same(*pair) for pair in pairs):
            return plan
    plan = _read_arguments(sizes, mask, kwargs, sent, needs_weights or given.needs_weights, call.batch.past)
    _refuse_lost_marks(given, plan)
    watches = [TensorWatch(x) if isinstance(x, Tensor) else x for x in marks]
    call.plans_from_arguments[:] = [*call.plans_from_arguments[-1:], (watches, sizes, plan)]
    return plan


def _is_same(watch: object, x: object) -> bool:
    return watch.is_unchanged(x) if isinstance(watch, TensorWatch) else watch is x


def _read_arguments(
    sizes: _Sizes, mask: Any, kwargs: dict[str, Any], sent: Plan | None, needs_weights: bool, cached: int | None
) -> ModelPlan:
    batch, heads, length, width, device = sizes
    past = width - length if cached is None else min(cached, width - length)
    if isinstance(mask, Tensor) and mask.ndim == 2 and cached is not None and mask.shape[1] == cached + length:
        past = cached  # More than the keys under a sliding cache.
    mask = ERA.cut_to_keys(as_tensor(mask), width)
    reader = MaskReader(mask, batch, length, past=past, capacity=width, heads=heads)
    # The plan that was sent knows the documents, unless a hook has pruned tokens since.
    is_known = sent is not None and (sent.splits.shape == (batch, length) or not sent.splits.any())
    marks: dict[str, Any] = {} if is_known else dict(offsets_wanted(kwargs) if sent is None else {})
    if not is_known and past == 0 and isinstance(kwargs.get("position_ids"), Tensor):
        marks["position_ids"] = require_position_ids(kwargs["position_ids"], batch, length)
    host = fetch({**reader.wanted, **marks})
    meaning = reader.read(host)
    if meaning.is_4d and cached is None and width > length:
        # Nothing says which keys of a cache are the queries' own, so the mask is taken as it stands.
        meaning = Mask(keys=np.ones((batch, width), dtype=bool), dense=mask, is_4d=True)
    splits = np.zeros((batch, length), dtype=bool)
    if sent is not None and sent.splits.shape == splits.shape:
        splits = sent.splits
    elif past == 0 and (meaning.dense is None or (sent is not None and not is_known)):
        new = replace(meaning, keys=meaning.keys[:, :length], dense=None)
        splits = find_splits(new, length, offsets=read_given_offsets(host), positions=host.get("position_ids"))
    return ModelPlan(meaning, splits, device, needs_weights=needs_weights)


def _refuse_lost_mask(sent: ModelPlan) -> None:
    if sent.is_unpadded or (sent.replaces_mask and sent.splits.any()) or not sent.mask.keys.all():
        raise UnsupportedError(
            "Something between the model and its attention replaced the mask, and with it the padding "
            "and documents of this batch.\nPass that mask to the model as attention_mask instead."
        )


def _refuse_lost_marks(given: Plan, arrived: Plan) -> None:
    """A custom loop may rebuild the batch, but it may not let packed documents see each other."""
    if not given.splits.any() or arrived.splits.any():
        return
    dense, length = arrived.mask.dense, given.splits.shape[1]
    if dense is not None and arrived.splits.shape == given.splits.shape:
        document, real = upload(given.splits.cumsum(1), dense.device), upload(given.real, dense.device)
        foreign = (document[:, :, None] != document[:, None]) & real[:, :, None] & real[:, None]
        if not (visible(dense)[..., :length] & foreign[:, None]).any():
            return
    raise MaskError(
        "The batch holds packed documents, but the model's own layer loop did not hand their marks on.\n"
        "Pass position_ids to each layer, with a mask that is causal plus padding. A mask that also holds a "
        "sliding window hides the marks; for such a model, give each document a row."
    )
