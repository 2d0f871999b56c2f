"""Checking an attention call and choosing its back end."""

import math
from typing import Literal, Protocol

import torch
from torch import Tensor

from safeops._core.backends import compute_dtype
from safeops._core.checks import require_count, require_tensor
from safeops._core.torch_private import is_transformed, never_compiled
from safeops.attention import _flash_attn, _replaced_sdpa, _sdpa, _varlen
from safeops.attention._request import Job, Request
from safeops.errors import InputError, UnsupportedError
from safeops.padding import SequenceLayout

AttentionBackend = Literal["auto", "flash_attn", "varlen", "sdpa"]


class _Backend(Protocol):
    def why_missing(self) -> str | None: ...

    def why_not(self, request: Request) -> str | None: ...

    def why_slower(self, request: Request) -> str | None: ...

    def attend(self, job: Job) -> Tensor: ...


_BACKENDS: dict[str, _Backend] = {"flash_attn": _flash_attn, "varlen": _varlen, "sdpa": _sdpa}


def refusal(backend: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f'backend="{backend}" cannot run: {reason}.\nPass backend="auto".')


def _candidates(backend: str) -> list[str]:
    if backend not in ("auto", *_BACKENDS):
        raise InputError(f'backend is {backend!r}. Pass "auto", "flash_attn", "varlen" or "sdpa".')
    return list(_BACKENDS) if backend == "auto" else [backend]


def require_installed(backend: str, has_model_kernel: bool = False) -> None:
    """Refuse a forced back end that no input could make runnable."""
    reason = _BACKENDS[_candidates(backend)[-1]].why_missing()
    if reason and not (has_model_kernel and backend == "flash_attn"):
        raise refusal(backend, reason)


def choose(backend: str, request: Request) -> tuple[str, dict[str, str]]:
    """The first back end that honours the whole request at full speed, and why each one before it does not."""
    passed_over: dict[str, str] = {}
    for name in _candidates(backend):
        reason = _BACKENDS[name].why_not(request)
        if reason is None and backend == "auto":
            reason = _BACKENDS[name].why_slower(request)
        if reason is None:
            return name, passed_over
        passed_over[name] = reason
    raise refusal(backend, passed_over[backend])


def make_request(
    q: Tensor,
    queries: SequenceLayout | None,
    keys: SequenceLayout | None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None,
    softcap: float | None,
    value_size: int = 0,
    has_sinks: bool = False,
    model_kernel: str | None = None,
) -> Request:
    """Options that change nothing are dropped here, so that they rule out no back end."""
    spans_holes = window is not None and keys is not None and window < keys.shape[1] and keys._has_holes
    if window is not None and keys is not None and not spans_holes and window >= keys.max_seqlen:
        window = None
    is_plain = window is None and not softcap and not has_sinks
    head_size, scale = max(q.shape[-1], value_size), q.shape[-1] ** -0.5 if scale is None else scale
    return Request(
        device=q.device,
        dtype=compute_dtype(q.device, q.dtype),
        head_size=head_size,
        causal=causal,
        scale=None if head_size == q.shape[-1] and scale == head_size**-0.5 else scale,
        dropout=dropout,
        window=window,
        softcap=softcap,
        has_sinks=has_sinks,
        needs_grad=torch.is_grad_enabled(),
        is_transformed=is_transformed(),
        model_kernel=model_kernel,
        window_spans_holes=spans_holes,
        query_elements=q.numel() // q.shape[-1] * head_size,
        is_rectangular=is_plain and queries is not None and keys is not None and _is_rectangle(queries, keys, causal),
        is_padded_batch=queries is None,
    )


def _is_rectangle(queries: SequenceLayout, keys: SequenceLayout, causal: bool) -> bool:
    is_even = all(len(side.lengths) * side.max_seqlen == side.num_tokens for side in (queries, keys))
    return is_even and (not causal or queries.max_seqlen in (1, keys.max_seqlen))


def run(name: str, job: Job) -> Tensor:
    """Attention on checked input."""
    q, k, v, sinks, _, _, request = job
    if not q.dtype == k.dtype == v.dtype == request.dtype:
        q, k, v = (x.to(request.dtype) for x in (q, k, v))
        job = job._replace(q=q, k=k, v=v)
    if len(q) == 0 or len(k) == 0:
        # Nothing to compute, but every rank's backward must still reach every input.
        nothing = torch.stack([x[:0].sum().to(q.dtype) for x in (q, k, v, sinks) if x is not None]).sum()
        return q.new_zeros(*q.shape[:2], v.shape[2]) + nothing
    return _BACKENDS[name].attend(job)


@never_compiled
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: SequenceLayout,
    *,
    key_layout: SequenceLayout | None = None,
    causal: bool = True,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: AttentionBackend = "auto",
) -> Tensor:
    """Attention within each sequence of unpadded tokens, with no host sync.

    Args:
        q: [T, H, D] queries.
        k: [T, H_kv, D] keys, where H_kv divides H.
        v: [T, H_kv, D_v] values, of any size D_v.
        layout: The sequences of `q`, and by default of `k` and `v`.
        key_layout: The sequences of `k` and `v` where they differ. Under causality or a window the queries are
            each sequence's last tokens, as when they follow a cache. A query with no keys gives zeros.
        causal: Whether a query sees only itself and earlier keys.
        scale: The factor on the scores; `D ** -0.5` by default.
        dropout: The probability of dropping a weight. Pass 0 outside training.
        window: A query sees keys fewer than this many columns away, so `window` keys if causal.
            Holes in a row count as columns, as they do under a dense mask.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        sinks: [H] logits, one for each query head, that join the softmax's denominator and have no value, as in
            gpt-oss. They are neither scaled nor capped.
        backend: "auto" takes the first of "flash_attn", "varlen" and "sdpa" that honours every option.
            On sequences of one length it prefers "sdpa" to FlashAttention 2's kernel.

    Returns:
        [T, H, D_v] outputs.

    Examples:
        >>> import torch
        >>> layout = SequenceLayout.from_cu_seqlens(torch.tensor([0, 3, 8]))
        >>> q, kv = torch.randn(8, 4, 16), torch.randn(8, 2, 16)
        >>> varlen_attention(q, kv, kv, layout, window=2).shape
        torch.Size([8, 4, 16])
    """
    keys = layout if key_layout is None else key_layout
    _replaced_sdpa.refuse_context_parallel("varlen_attention's sequences")
    _check_tensors(q, k, v)
    _check_sinks(q, sinks)
    _check_layouts(q, k, layout, keys, is_aligned=bool(causal) or window is not None)
    if window is not None:
        window = require_count("window", window, 1)
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise InputError(f"dropout is {dropout!r}. Pass a probability from 0 up to, but not including, 1.")
    for name, value in (("scale", scale), ("softcap", softcap)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{name} is {value!r}. Pass a finite number above 0, or None.")
    request = make_request(
        q,
        layout,
        keys,
        causal=bool(causal),
        scale=scale,
        dropout=dropout,
        window=window,
        softcap=softcap,
        value_size=v.shape[2],
        has_sinks=sinks is not None,
    )
    return run(choose(backend, request)[0], Job(q, k, v, sinks, layout, keys, request))


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    named = {"q": q, "k": k, "v": v}
    for name, x in named.items():
        if require_tensor(name, x).ndim != 3 or 0 in x.shape[1:]:
            raise InputError(
                f"{name} has shape {tuple(x.shape)} but must be (tokens, heads, head size).\n"
                "Unpad a (B, S, H, D) tensor with layout.unpad()."
            )
    if k.shape[:2] != v.shape[:2] or q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        raise InputError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}.\n"
            "Give k the head size of q and a head count that divides that of q, and v the tokens and heads of k."
        )
    kinds = {(x.device, compute_dtype(x.device, x.dtype)) for x in named.values()}
    if len(kinds) > 1 or not all(x.is_floating_point() for x in named.values()):
        came = ", ".join(f"{name} is {x.dtype} on {x.device}" for name, x in named.items())
        raise InputError(f"{came}.\nGive all three one floating dtype and one device.")


def _check_sinks(q: Tensor, sinks: Tensor | None) -> None:
    if sinks is None:
        return
    if (
        require_tensor("sinks", sinks).shape != q.shape[1:2]
        or not sinks.is_floating_point()
        or sinks.device != q.device
    ):
        raise InputError(
            f"sinks has shape {tuple(sinks.shape)} and is {sinks.dtype} on {sinks.device}.\n"
            f"Pass one floating logit for each query head: shape ({q.shape[1]},) on {q.device}."
        )


def _check_layouts(q: Tensor, k: Tensor, queries: SequenceLayout, keys: SequenceLayout, is_aligned: bool) -> None:
    for name, x, layout in (("q", q, queries), ("k", k, keys)):
        if not isinstance(layout, SequenceLayout):
            raise InputError(
                f"The layout of {name} is a {type(layout).__name__}.\n"
                "Build one with SequenceLayout.from_mask or SequenceLayout.from_cu_seqlens."
            )
        if len(x) > layout.num_tokens and layout._real is None:
            raise InputError(
                f"{name} has {len(x)} tokens but its layout ends at {layout.num_tokens}.\n"
                f"If the rest pads a buffer, append its end, {len(x)}, to cu_seqlens, which makes it a sequence of "
                "its own. If there are more keys than queries, pass key_layout."
            )
        if len(x) != layout.num_tokens:
            raise InputError(
                f"{name} has {len(x)} tokens but its layout has {layout.num_tokens}.\n"
                "Unpad with the same layout, and pass key_layout if there are more keys than queries."
            )
    if keys is queries:
        return
    if len(queries.lengths) != len(keys.lengths):
        raise InputError(
            f"layout has {len(queries.lengths)} sequences but key_layout has {len(keys.lengths)}.\n"
            "Give each sequence an entry in both; it may be empty."
        )
    for number, (length, width) in enumerate(zip(queries.lengths, keys.lengths, strict=True)):
        if length > width and is_aligned:
            raise InputError(
                f"Sequence {number} has {length} queries but only {width} keys.\n"
                "Under causality or a window the queries are a sequence's last tokens, so key_layout must cover "
                "them too. For cross-attention, pass causal=False and no window."
            )
