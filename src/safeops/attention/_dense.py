"""Attention on [B, H, S, D] tensors under an explicit mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safeops._core.backends import WithoutCudnnAttention, is_compiling, is_planned, is_transformed, kind_of
from safeops._core.torch_private import needs_plain_operators, plain_sdpa
from safeops.attention._request import Request

_SDPA_TAKES_GROUPS = torch.__version__ >= "2.5"


def band(query_columns: Tensor, key_columns: Tensor, request: Request) -> Tensor:
    """[..., Q, K] bool: the keys that causality and the window leave to each query."""
    query, key = query_columns[..., None], key_columns[..., None, :]
    if request.window is None:
        return key <= query if request.causal else torch.ones_like(key <= query)
    return (key > query - request.window) & (key <= query + request.window_size[1])


def _spread(x: Tensor, heads: int) -> Tensor:
    """Give each query head its own copy of a shared key or value head."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _takes_groups(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool) -> bool:
    """On a GPU only where the flash kernel runs, since `enable_gqa` rules out the memory-efficient one."""
    if is_planned():
        return mask is None and q.element_size() == 2
    if not (_SDPA_TAKES_GROUPS and q.is_cuda and mask is None):
        return _SDPA_TAKES_GROUPS and q.is_cpu
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, causal, True))


def widen(x: Tensor, size: int) -> Tensor:
    """Channels of zeros change no score, and give outputs that can be cut off."""
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


def narrow(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else x[..., :size]


def scale_of(q: Tensor, request: Request) -> float:
    return q.shape[-1] ** -0.5 if request.scale is None else request.scale


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor | None, request: Request, causal: bool = False
) -> Tensor:
    """Fused attention. Every query must see a key; `causal` is for equal lengths and no mask."""
    # Only CUDA has fused kernels for values of another size.
    if sinks is None and (q.shape[3] == v.shape[3] or kind_of(q.device) == "cuda"):
        return _sdpa(q, k, v, mask, request, causal, request.scale)
    if q.shape[2] == 1:  # Its few scores cost less than a copy of the cache.
        return explicit(q, k, v, sinks, mask, request)[0]
    scale, size = scale_of(q, request), v.shape[3]
    if sinks is not None:
        q, k, v, mask = _with_sink_key(q, k, v, sinks, mask, scale)
    skips_first = causal and sinks is not None
    if skips_first:  # A query for the sink's key keeps the diagonal in place.
        q = F.pad(q, (0, 0, 1, 0))
    q, k, v = (widen(x, max(q.shape[3], size)) for x in (q, k, v))
    out = narrow(_sdpa(q, k, v, mask, request, causal, scale), size)
    return out[:, :, 1:] if skips_first else out


def _with_sink_key(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A first key with no value, which alone reads the further channels in which each query carries its sink.

    As a bias, the sinks would need a mask for each head, and a gradient that most fused kernels do not give.
    """
    limit, size = torch.finfo(q.dtype).max, q.shape[3]
    exact = (sinks.to(torch.promote_types(q.dtype, torch.float32)) / scale).clamp(-limit, limit)
    rounded = exact.to(q.dtype)
    channels = widen(torch.stack((rounded, (exact - rounded).detach().to(q.dtype)), 1), 8)  # Kernels read 8 at once.
    q = torch.cat((q, channels[:, None].expand(*q.shape[:3], -1)), 3)
    k = F.pad(k, (0, 8, 1, 0))
    k[:, :, 0, size:].fill_(1)
    if mask is not None:
        mask = F.pad(mask, (1, 0), value=mask.dtype == torch.bool)
    return q, k, F.pad(v, (0, max(q.shape[3] - v.shape[3], 0), 1, 0)), mask


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request, causal: bool, scale: float | None
) -> Tensor:
    if q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
        return decode_step(q, k, v, mask, request.dropout, scale).transpose(1, 2)
    options: dict[str, Any] = {"is_causal": causal, "scale": scale}
    if q.shape[1] != k.shape[1]:
        if _takes_groups(q, k, v, mask, request.dropout, causal):
            options["enable_gqa"] = True
        else:
            k, v = _spread(k, q.shape[1]), _spread(v, q.shape[1])
    has_stock_shape = (request.is_rectangular or request.is_padded_batch) and not request.model_kernel
    return _call(has_stock_shape, q, k, v, mask, request.dropout, **options)


def decode_step(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None) -> Tensor:
    """[B, H, 1, D] to [B, 1, H, D]. Heads that share keys become the queries of one head, so no key is copied."""
    rows, heads, _, size = q.shape
    out = _call(False, q.reshape(rows, k.shape[1], -1, size), k, v, mask, dropout, scale=scale)
    return out.reshape(rows, 1, heads, -1)


def _call(has_stock_shape: bool, q: Tensor, *args: Any, **options: Any) -> Tensor:
    """Every bucket and decode step has a new shape, which cuDNN would have to plan."""
    # vmap's rule for the fused kernels cannot broadcast a mask.
    if not is_compiling() and is_transformed() and (args[2] is not None or needs_plain_operators(q)):
        return plain_sdpa(q, *args, **options)
    if has_stock_shape or not q.is_cuda or is_compiling():
        return F.scaled_dot_product_attention(q, *args, **options)
    with WithoutCudnnAttention(q.device):
        return F.scaled_dot_product_attention(q, *args, **options)


def _grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """The heads of a group become rows of one matrix, so that what they share is not copied."""
    return (x.reshape(*shared.shape[:2], -1, x.shape[3]) @ shared).view(*x.shape[:3], -1)


def explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    mask: Tensor | None,
    request: Request,
    unused: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the weights, which lack the sinks' share and are 0 for `unused` queries. All must see a key."""
    scores = _grouped_matmul(q * (scale_of(q, request) / (request.softcap or 1)), k.mT)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if request.softcap:
        scores = request.softcap * torch.tanh(scores)
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        weights = torch.cat((scores, column), -1).softmax(-1)[..., :-1]
    weights = F.dropout(weights.to(v.dtype), request.dropout)
    weights = weights if unused is None else weights.masked_fill(unused, 0)
    return _grouped_matmul(weights, v), weights


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor | None, request: Request) -> Tensor:
    return explicit(q, k, v, sinks, mask, request)[0] if request.softcap else sdpa(q, k, v, sinks, mask, request)
