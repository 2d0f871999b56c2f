"""Attention on [B, H, S, D] tensors under an explicit mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    if not (_SDPA_TAKES_GROUPS and q.is_cuda and mask is None):
        return _SDPA_TAKES_GROUPS and q.is_cpu
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, causal, True))


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request, causal: bool = False) -> Tensor:
    """Fused attention. Every query must see a key; `causal` is for equal lengths and no mask."""
    shape, options = q.shape, {}
    if shape[1] != k.shape[1]:
        if shape[2] == 1 and (mask is None or mask.shape[1] == 1):
            # A decode step: heads that share keys become queries of one head, and no key is copied.
            q, causal = q.reshape(shape[0], k.shape[1], -1, shape[3]), False
        elif _takes_groups(q, k, v, mask, request.dropout, causal):
            options["enable_gqa"] = True
        else:
            k, v = _spread(k, shape[1]), _spread(v, shape[1])
    out = F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=request.dropout, is_causal=causal, scale=request.scale, **options
    )
    return out.reshape(shape)


def explicit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    """The output and the attention weights. Every query must see a key."""
    scale = q.shape[-1] ** -0.5 if request.scale is None else request.scale
    scores = (q * scale) @ _spread(k, q.shape[1]).mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if request.softcap:
        scores = request.softcap * torch.tanh(scores / request.softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = F.dropout(scores.softmax(-1).to(v.dtype), request.dropout)
    return weights @ _spread(v, q.shape[1]), weights


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request) -> Tensor:
    return explicit(q, k, v, mask, request)[0] if request.softcap else sdpa(q, k, v, mask, request)
