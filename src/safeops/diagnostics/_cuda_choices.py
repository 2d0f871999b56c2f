"""What torch does otherwise on CUDA, as far as memory goes. A trace's tensors say that they are on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safeops._core.backends import Gpu, compute_dtype
from safeops._core.torch_private_fakes import without_redirection

_HALF = (torch.float16, torch.bfloat16)
_WIDENED_NAMES = (
    "acos asin cosh cumprod cumsum erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp "
    "norm normalize pow __pow__ __rpow__ prod reciprocal rsqrt sinh softmax softplus sum tan"
)
_WIDENED = {getattr(owner, name, None) for name in _WIDENED_NAMES.split() for owner in (torch, Tensor, F)}
"""CUDA's autocast runs these in float32, and the CPU's does not."""


class _FusedAttention(torch.autograd.Function):
    """Holds what a fused kernel does: its inputs, its output and one float32 for each query."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, follows_q: bool) -> Tensor:
        rows, heads, length, _ = q.shape
        out = torch.empty_like(q) if follows_q else q.new_empty(rows, length, heads, v.shape[3]).transpose(1, 2)
        ctx.save_for_backward(q, k, v, mask, out, q.new_empty(rows, heads, length, dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask, *_ = ctx.saved_tensors
        mask_grad = mask.new_empty(*q.shape[:3], k.shape[2]) if ctx.needs_input_grad[3] else None
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), mask_grad, None


def _kernel(gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> str:
    """The back end that SDPA would take."""
    if not all(x.ndim == 4 and x.stride(-1) == 1 and len(x) == len(q) for x in (q, k, v)):
        return "math"
    flags, sizes = torch.backends.cuda, (q.shape[3], v.shape[3])
    is_fast_half = q.dtype in _HALF and gpu.capability >= (8, 0)
    is_plain = mask is None and (not is_causal or q.shape[2] == k.shape[2])
    if is_fast_half and flags.flash_sdp_enabled() and is_plain and sizes[0] == sizes[1] <= 256:
        return "flash"
    if any(size % (8 if q.dtype in _HALF else 4) for size in sizes):
        return "math"
    has_cudnn = is_fast_half and gpu.capability[0] in (9, 10) and flags.cudnn_sdp_enabled()
    if has_cudnn and max(sizes) <= 128 and not (mask is not None and mask.requires_grad):
        return "cudnn"
    takes_dtype = is_fast_half or q.dtype in (torch.float16, torch.float32)
    return "efficient" if takes_dtype and flags.mem_efficient_sdp_enabled() and q.shape[1] == k.shape[1] else "math"


def _math_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, is_causal: bool) -> Tensor:
    dtype = q.dtype
    q, k, v = (x.float() if dtype in _HALF else x for x in (q, k, v))
    if is_causal:
        mask = q.new_empty(q.shape[-2], k.shape[-2])
    if q.ndim > 2 and q.shape[-3] != k.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q * 0.5) @ (k.mT * 0.5)  # It scales a copy of each.
    scores = (scores if mask is None else scores.add_(mask)).softmax(-1)
    return (_dropout(scores, dropout) @ v).to(dtype)


def _attention(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v = (x.to(compute_dtype(x.device, x.dtype)) for x in (query, key, value))
    mask = attn_mask
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        mask = q.new_empty(mask.shape) if is_bool else mask.to(compute_dtype(mask.device, mask.dtype))
    kernel = _kernel(gpu, q, k, v, mask, is_causal)
    if kernel == "math":
        with torch.autocast("cpu", enabled=False):
            return _math_attention(q, k, v, mask, dropout_p, is_causal)
    follows_q = kernel != "efficient" and q.shape[3] == v.shape[3]
    out: Tensor = _FusedAttention.apply(q, k, v, mask, follows_q)
    return out


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """CUDA keeps a mask of bools, and the CPU one of floats."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else F.dropout(input, p, training, inplace)


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
    """CUDA's autocast widens the log-probabilities, and the CPU's the logits."""
    if args or target.is_floating_point() or options.get("label_smoothing"):
        return F.cross_entropy(input, target, *args, **options)
    options.pop("label_smoothing", None)
    return F.nll_loss(input.log_softmax(min(input.ndim - 1, 1)), target, **options)


class CudaChoices(TorchFunctionMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return _attention(self._gpu, *args, **kwargs)
        if function is F.dropout:
            return _dropout(*args, **kwargs)
        if function is F.multi_head_attention_forward:
            with self:  # It calls both of those.
                return without_redirection(function)(*args, **kwargs)
        if function is F.cross_entropy and torch.is_autocast_enabled("cpu"):
            return _cross_entropy(*args, **kwargs)
        if function in _WIDENED and torch.is_autocast_enabled("cpu") and kwargs.get("dtype") is None:
            args = [x.float() if isinstance(x, Tensor) and x.dtype in _HALF else x for x in args]
        return function(*args, **kwargs)
