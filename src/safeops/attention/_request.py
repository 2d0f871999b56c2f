"""What a back end is asked to do."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class Request:
    """Everything that decides whether a back end can serve a call, known before any tensor exists."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    causal: bool = True
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    window_spans_holes: bool = False
    query_elements: int = 0

    @property
    def window_size(self) -> tuple[int, int]:
        """The window as GPU kernels count it: keys to the left and to the right, -1 for all."""
        reach = -1 if self.window is None else self.window - 1
        return reach, 0 if self.causal else reach


def gpu_capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def why_not_fused(request: Request) -> str | None:
    """The limits that all descendants of FlashAttention 2 share."""
    capability = gpu_capability(request.device)
    if capability is None:
        return f"it needs a CUDA device, and the input is on {request.device}"
    if capability < (8, 0):
        return "it needs an Ampere or newer GPU"
    if request.dtype not in (torch.float16, torch.bfloat16):
        return f"it needs float16 or bfloat16, and the input is {request.dtype}"
    if request.head_size > 256 or request.head_size % 8:
        return f"it needs a head size that is a multiple of 8 up to 256, not {request.head_size}"
    if request.head_size > 192 and request.dropout:
        return "it has no dropout at head sizes above 192"
    if request.window_spans_holes:
        return "it cannot count a window across holes in a row"
    if request.query_elements >= 2**31:
        return "its backward counts query elements in int32"
    return None
