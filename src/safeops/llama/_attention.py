"""The attention function that transformers calls in each layer."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safeops._backend import is_compiling
from safeops._checks import fetch, on_host, upload
from safeops.attention import _dispatch
from safeops.errors import MaskError, UnsupportedError
from safeops.llama import _compat, _compiled
from safeops.llama._inputs import offsets_wanted, read_document_offsets
from safeops.llama._plan import Options, Plan
from safeops.llama._state import Seen, State
from safeops.padding._documents import find_splits, require_position_ids
from safeops.padding._masks import Mask, MaskReader, visible

NAME = "safeops"
PLAN = "safeops_plan"

PLANNED = torch.zeros(0, 0, 0, 0, dtype=torch.bool, device="cpu")
"""Stands in for a mask that a plan has replaced. transformers hands any 4-D mask on unread."""


class AttentionConfig:
    """A patched attention module's view of its config, which names our attention function.

    The config itself keeps its own name, because other models may share it or be built from it.
    """

    _attn_implementation = NAME
    shared: Any
    state: State

    def __init__(self, shared: Any, state: State) -> None:
        self.__dict__.update(shared=shared, state=state)

    def __getattr__(self, name: str) -> Any:
        if name == "shared" or name.startswith("__"):  # Copying and pickling must see this object.
            raise AttributeError(name)
        return getattr(self.shared, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.shared, name, value)


class Sizes(NamedTuple):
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
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    config = getattr(module, "config", None)
    state = config.state if isinstance(config, AttentionConfig) else None
    for name in ("s_aux", "position_bias", "head_mask"):
        if kwargs.get(name) is not None:
            raise UnsupportedError(f'safeops attention cannot honour {name}. Use attn_implementation="eager".')
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options, backend = Options(causal, scaling, dropout, sliding_window, softcap), state.backend if state else "auto"
    plan: Plan | None = kwargs.get(PLAN)
    if plan is None or not (isinstance(attention_mask, Tensor) and attention_mask.shape == PLANNED.shape):
        weights = bool(kwargs.get("output_attentions") or getattr(config, "output_attentions", False))
        sizes = Sizes(query.shape[0], query.shape[1], query.shape[2], key.shape[2], query.device)
        plan = plan_from_arguments(state, sizes, attention_mask, kwargs, weights)
    if is_compiling() and plan.decode_step is not None:
        request = _dispatch.make_request(
            query, None, None, causal=causal, scale=scaling, dropout=dropout, window=sliding_window, softcap=softcap
        )
        return plan.decode_step.attend(query, key, value, request), None
    if is_compiling() and plan.is_compilable:
        return _compiled.attend(plan, backend, query, key, value, options), None
    return attend(state, backend, plan, query, key, value, options)


@on_host
def attend(
    state: State | None, backend: str, plan: Plan, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor | None]:
    result = plan.attend(backend, q, k, v, options)
    if state:
        state.record_backend(result.backend, result.passed_over)
    return result.out, result.weights


@on_host
def plan_from_arguments(
    state: State | None, sizes: Sizes, mask: Tensor | None, kwargs: dict[str, Any], weights: bool
) -> Plan:
    """The plan for a custom layer loop, or for a model without the hooks.

    It rests on the layer's arguments alone, so that a checkpointed layer finds the same one in the
    backward. The call in progress only saves host syncs, says how full a cache is, and exposes lost marks.
    """
    call = state.flight.call if state else None
    sent: Plan | None = kwargs.get(PLAN) or (call.plan if call and call.is_stock else None)
    if sent is not None and (sent.packed or sent.splits.any() or not sent.mask.keys.all()):
        raise UnsupportedError(
            "Something between the model and its attention replaced the mask, and with it the padding "
            "and documents of this batch.\nPass that mask to the model as attention_mask instead."
        )
    if call is None:
        return _read_arguments(sizes, mask, kwargs, weights, None)
    marks = [mask, *(kwargs.get(name) for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k"))]
    for seen, known_sizes, plan in call.derived:
        same = (mark is None if old is None else old.matches(mark) for old, mark in zip(seen, marks, strict=True))
        if known_sizes == sizes and all(same):
            return plan
    plan = _read_arguments(sizes, mask, kwargs, weights or call.plan.weights, call.batch.past)
    _refuse_lost_marks(call.plan, plan)
    call.derived[:] = [*call.derived[-1:], ([None if m is None else Seen(m) for m in marks], sizes, plan)]
    return plan


def _read_arguments(
    sizes: Sizes, mask: Tensor | None, kwargs: dict[str, Any], weights: bool, cached: int | None
) -> Plan:
    batch, heads, length, width, device = sizes
    past = width - length if cached is None else min(cached, width - length)
    if isinstance(mask, Tensor) and mask.ndim == 2 and cached is not None and mask.shape[1] == cached + length:
        past = cached  # More than the keys under a sliding cache.
    reader = MaskReader(mask, batch, length, past=past, capacity=width, heads=heads)
    position_ids = kwargs.get("position_ids") if past == 0 else None
    if position_ids is not None:
        require_position_ids(position_ids, batch, length)
    host = fetch({**reader.wanted, **offsets_wanted(kwargs), "position_ids": position_ids})
    meaning = reader.read(host)
    if meaning.is_4d and cached is None and width > length:
        # Nothing says which keys of a cache are the queries' own, so the mask is taken as it stands.
        meaning = Mask(keys=np.ones((batch, width), dtype=bool), dense=mask, is_4d=True)
    splits = np.zeros((batch, length), dtype=bool)
    if meaning.dense is None and past == 0:
        offsets, positions = read_document_offsets(host), host.get("position_ids")
        splits = find_splits(meaning.keys, segments=meaning.segments, offsets=offsets, positions=positions)
    return Plan(meaning, splits, device, weights=weights)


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


def _mask_without_hooks(**kwargs: Any) -> Tensor | None:
    """The mask of a model that only names our attention. Without this, transformers drops its padding."""
    masking, mask = _compat.masking(), kwargs.get("attention_mask")
    length = kwargs["q_length"] if "q_length" in kwargs else len(kwargs["cache_position"])
    is_causal = kwargs.get("mask_function", masking.causal_mask_function) is masking.causal_mask_function
    if is_causal and kwargs["kv_length"] == length and not kwargs.get("kv_offset"):
        return mask
    dense: Tensor = masking.sdpa_mask(**{**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return dense


# On import, so that unpickling a patched model in a new process registers the name there too.
if _compat.IS_SUPPORTED and not _compat.IS_LEGACY:
    _compat.attention_functions().register(NAME, attention)
    _compat.masking().AttentionMaskInterface.register(NAME, _mask_without_hooks)
