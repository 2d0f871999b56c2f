"""transformers 4.31 to 4.37, given the three seams that later versions have.

They are an attention function, a way past the mask builder, and `loss_function`. Each is a wrapper that
serves a patched model and hands every other call on untouched.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops import _backend
from safeops._calls import parameter_names
from safeops._checks import Array, fetch, on_host, upload
from safeops.llama import _attention, _compat, _inputs
from safeops.llama._attention import AttentionConfig
from safeops.llama._families import LLAMA
from safeops.llama._loss import CausalLoss
from safeops.llama._plan import Options, Plan
from safeops.llama._state import Seen, State
from safeops.padding._documents import require_position_ids
from safeops.rope import RotaryEmbedding
from safeops.rope._positions import FP32_LIMIT
from safeops.rope._rotation import rotate

Function = Callable[..., Any]

_SCALINGS = {
    "LlamaRotaryEmbedding": "default",
    "LlamaLinearScalingRotaryEmbedding": "linear",
    "LlamaDynamicNTKScalingRotaryEmbedding": "dynamic",
}
_VERIFIED: weakref.WeakKeyDictionary[nn.Module, tuple[Seen, RotaryEmbedding | None]] = weakref.WeakKeyDictionary()


def _install() -> None:
    modeling = LLAMA.module
    seams: list[tuple[object, str, Function]] = [
        (modeling.LlamaAttention, "forward", _attend),
        (getattr(modeling, "LlamaSdpaAttention", None), "forward", _attend),
        (getattr(modeling, "LlamaFlashAttention2", None), "forward", _attend),
        (modeling.LlamaModel, "_prepare_decoder_attention_mask", _build_mask),
        (modeling, "_prepare_4d_causal_attention_mask", _build_mask),
        (modeling, "_prepare_4d_causal_attention_mask_for_sdpa", _build_mask),
        (modeling.LlamaForCausalLM, "forward", _forward_with_loss),
    ]
    for owner, name, seam in seams:
        if (stock := getattr(owner, "__dict__", {}).get(name)) is not None:
            setattr(owner, name, _wrapped(stock, seam))


def _wrapped(stock: Function, seam: Function) -> Function:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return seam(stock, *args, **kwargs)

    return wrapper


def rebind(module: nn.Module) -> None:
    """Accelerate keeps a bound `forward`, which may date from before the wrappers."""
    forward = type(module).forward
    for name in ("forward", "_old_forward"):
        kept = getattr(module.__dict__.get(name), "__func__", None)
        if kept is not None and kept is not forward and inspect.unwrap(kept) is inspect.unwrap(forward):
            module.__dict__[name] = forward.__get__(module)


def _build_mask(stock: Function, *args: Any, **kwargs: Any) -> Any:
    """These versions hand their layers no keyword arguments, so the plan travels in the mask's place."""
    return next((value for value in args if isinstance(value, Plan)), None) or stock(*args, **kwargs)


def _forward_with_loss(stock: Function, head: Any, *args: Any, **kwargs: Any) -> Any:
    loss_function = head.__dict__.get("_loss_function")
    if not isinstance(loss_function, CausalLoss):
        return stock(head, *args, **kwargs)
    call = inspect.signature(stock).bind(head, *args, **kwargs)
    labels, call.arguments["labels"] = call.arguments.get("labels"), None
    output = stock(*call.args, **call.kwargs)
    if labels is None:
        return output
    loss = loss_function(output[0], labels)
    return (loss, *output) if isinstance(output, tuple) else type(output)(loss=loss, **output)


def _attend(stock: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(module.config, AttentionConfig):
        return stock(module, *args, **kwargs)
    return _attention_layer(module, **dict(zip(parameter_names(stock), args, strict=False)), **kwargs)


@on_host
def _attention_layer(
    module: Any,
    hidden_states: Tensor,
    attention_mask: Plan | Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_value: Any = None,
    output_attentions: bool | None = False,
    use_cache: bool | None = False,
    **unused: Any,
) -> tuple[Tensor, Tensor | None, Any]:
    state, x, cache = module.config.state, hidden_states, past_key_value
    is_object = _compat.is_cache(cache)
    past = cache.get_seq_length(module.layer_idx) if is_object else 0 if cache is None else cache[0].shape[2]
    if isinstance(attention_mask, Plan):
        plan = attention_mask
    else:
        sizes = _attention.Sizes(len(x), module.num_heads, x.shape[1], past + x.shape[1], x.device)
        marks = {"position_ids": position_ids}
        plan = _attention.plan_from_arguments(state, sizes, attention_mask, marks, bool(output_attentions))
    cos, sin = _angles(state, module.rotary_emb, plan, x, position_ids, past)

    q, k, v = (
        project(x).unflatten(2, (-1, module.head_dim)) for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    q, k = rotate(q, k, cos.to(q), sin.to(q), dtype=q.dtype)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if is_object:
        k, v = cache.update(k, v, module.layer_idx)
    else:
        if cache is not None:
            k, v = torch.cat((cache[0], k), 2), torch.cat((cache[1], v), 2)
        cache = (k, v) if use_cache else None
    dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
    options = Options(getattr(module, "is_causal", True), None, dropout, None, None)
    out, weights = _attention.attend(state, state.backend, plan, q, k, v, options)
    return module.o_proj(out.flatten(2)), weights, cache


def _angles(
    state: State, table: nn.Module, plan: Plan, x: Tensor, position_ids: Tensor | None, past: int
) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines, from checked ids. Layers with equal settings share them."""
    if plan.positions is None:  # A custom loop's, which no hook has seen.
        plan.positions, plan.rope_lengths = _read_positions(state, plan, position_ids, past)
    rope = computed_rope(table)
    if rope is None:
        # The user's own table, asked for as many rows as the ids need.
        rows = max(int(plan.positions.max()) + 1, past + plan.real.shape[1])
        ids = upload(plan.positions, x.device)
        cos, sin = (part.flatten(0, -2)[ids] for part in table(x, seq_len=rows))
        return cos, sin
    key = rope, x.device, _backend.compute_dtype(x.device, x.dtype)
    if key not in plan.angles:
        lengths = None if plan.rope_lengths is None else upload(plan.rope_lengths, x.device)
        plan.angles[key] = rope._angles(upload(plan.positions, x.device), lengths, key[2])
    return plan.angles[key]


def _read_positions(state: State, plan: Plan, position_ids: Tensor | None, past: int) -> tuple[Array, Array]:
    real = plan.real
    if position_ids is None:
        ids = np.broadcast_to(np.arange(real.shape[1]) + past, real.shape)
    else:
        given = fetch({"ids": require_position_ids(position_ids, *real.shape)})["ids"]
        ids = state.positions.on_array(np.broadcast_to(given, real.shape), real, FP32_LIMIT, position_ids.device)
    ids = ids.astype(np.int64)
    return ids, _inputs.document_ends(real, plan.splits, ids)


def computed_rope(table: Any) -> RotaryEmbedding | None:
    """What computes this layer's table, unless its class or its values are the user's own."""
    cls = type(table)
    if cls.__module__ != LLAMA.module_name or cls.__name__ not in _SCALINGS or not _compat.has_stock_forward(table):
        return None
    sines = table.sin_cached
    if table in _VERIFIED and _VERIFIED[table][0].matches(sines):
        return _VERIFIED[table][1]
    kind, longest = _SCALINGS[cls.__name__], table.max_position_embeddings
    rope: RotaryEmbedding | None = _rope(table.dim, table.base, kind, getattr(table, "scaling_factor", 1.0), longest)
    assert rope is not None
    is_stretched = kind == "dynamic" and table.max_seq_len_cached > longest
    if not (sines.is_meta or is_stretched or _holds_angles_of(rope, table)):
        rope = None
    _VERIFIED[table] = Seen(sines), rope
    return rope


def _holds_angles_of(rope: RotaryEmbedding, table: Any) -> bool:
    """Judged on rows from all over the table, to the precision of one that was ever cast to half."""
    cos, sin = table.cos_cached.flatten(0, -2), table.sin_cached.flatten(0, -2)
    rows = torch.from_numpy(np.unique(np.geomspace(1, len(sin), 32).round().astype(np.int64) - 1))
    ours = torch.stack(rope._angles(rows, None, torch.float32))
    theirs = torch.stack((cos[rows], sin[rows])).float().cpu()
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=2**-7, atol=2**-22 * len(sin))


@functools.lru_cache(maxsize=64)
def _rope(dim: int, base: float, kind: str, factor: float, longest: int) -> RotaryEmbedding:
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": longest}
    return RotaryEmbedding(dim, base=base, scaling=scaling)


# On import, so that unpickling a patched model in a new process brings the seams there too.
if _compat.IS_LEGACY:
    _install()
