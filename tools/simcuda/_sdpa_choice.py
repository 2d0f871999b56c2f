"""Which back end `scaled_dot_product_attention` takes, written from the checks of torch's CUDA build."""

import torch
from torch.backends import cuda
from torch.backends.cuda import SDPAParams, SDPBackend

from tools.simcuda._machine import settings
from tools.simcuda._operators import HALF

_DEFAULT_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _suits_a_fused_kernel(params: SDPAParams, takes_grouped_heads: bool) -> bool:
    q, k, v = tensors = params.query, params.key, params.value
    if not all(x.is_cuda and x.ndim == 4 and x.dtype == q.dtype and x.stride(-1) == 1 for x in tensors):
        return False
    if params.attn_mask is not None and params.attn_mask.stride(-1) != 1:
        return False
    if not (q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1] and q.shape[3] == k.shape[3]):
        return False
    grouped = takes_grouped_heads and params.enable_gqa and q.shape[1] % k.shape[1] == 0
    return bool((q.shape[1] == k.shape[1] or grouped) and q.shape[2] > 0 and k.shape[2] > 0)


def _is_half_on_ampere(params: SDPAParams) -> bool:
    return params.query.dtype in HALF and settings.capability >= (8, 0)


def can_use_flash(params: SDPAParams, debug: bool = False) -> bool:
    q, k, v = params.query, params.key, params.value
    return bool(
        cuda.flash_sdp_enabled()
        and _is_half_on_ampere(params)
        and _suits_a_fused_kernel(params, takes_grouped_heads=True)
        and params.attn_mask is None
        and q.shape[3] == v.shape[3] <= 256
        and (not params.is_causal or q.shape[2] == k.shape[2])  # It would align the mask to the last key.
    )


def can_use_efficient(params: SDPAParams, debug: bool = False) -> bool:
    q, v, ampere = params.query, params.value, settings.capability >= (8, 0)
    alignment = 8 if q.dtype in HALF else 4 if ampere else 1
    return bool(
        cuda.mem_efficient_sdp_enabled()
        and (q.dtype in (torch.float32, torch.float16) or _is_half_on_ampere(params))
        and _suits_a_fused_kernel(params, takes_grouped_heads=False)
        and all(x.shape[3] % alignment == 0 for x in (q, v))
    )


def can_use_cudnn(params: SDPAParams, debug: bool = False) -> bool:
    return bool(
        cuda.cudnn_sdp_enabled()
        and _is_half_on_ampere(params)
        and _suits_a_fused_kernel(params, takes_grouped_heads=True)
        and all(x.shape[3] <= 128 and x.shape[3] % 8 == 0 for x in (params.query, params.value))
        and params.key.shape[2] > 1
        and not (params.attn_mask is not None and params.attn_mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled()
    )


_CAN_USE = {
    SDPBackend.CUDNN_ATTENTION: can_use_cudnn,
    SDPBackend.FLASH_ATTENTION: can_use_flash,
    SDPBackend.EFFICIENT_ATTENTION: can_use_efficient,
    SDPBackend.MATH: lambda params: cuda.math_sdp_enabled(),
}


def _order() -> list[SDPBackend]:
    order = [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]
    # Hopper and Blackwell prefer cuDNN, unless `sdpa_kernel(set_priority=True)` says otherwise.
    if order[:3] == _DEFAULT_ORDER and settings.capability[0] in (9, 10):
        order.insert(0, SDPBackend.CUDNN_ATTENTION)
    return [backend for backend in order if backend in _CAN_USE]


def choose(params: SDPAParams) -> SDPBackend:
    for backend in _order():
        if _CAN_USE[backend](params):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")
