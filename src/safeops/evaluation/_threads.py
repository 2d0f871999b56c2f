"""State that evaluations in different threads share: a model, torch's random numbers and its attention flags."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

RANDOM_STATE = threading.RLock()
"""Held while torch's global generators are seeded or forked."""

_CHANGED = threading.Condition()
_HOLDERS: dict[nn.Module, int] = {}
_AVOID_CUDNN: list[object] = []


@contextlib.contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread evaluates with any module of the model. Its modes and caches are one for all."""
    modules, thread = list(model.modules()), threading.get_ident()
    with _CHANGED:
        _CHANGED.wait_for(lambda: all(_HOLDERS.get(module, thread) == thread for module in modules))
        taken = [module for module in modules if module not in _HOLDERS]
        _HOLDERS.update(dict.fromkeys(taken, thread))
    try:
        yield
    finally:
        with _CHANGED:
            for module in taken:
                del _HOLDERS[module]
            _CHANGED.notify_all()


@contextlib.contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """cuDNN takes tens of milliseconds to plan each new shape, and every decoding step has one."""
    flags = torch.backends.cuda
    with _CHANGED:
        is_on = device.type == "cuda" and hasattr(flags, "enable_cudnn_sdp") and flags.mem_efficient_sdp_enabled()
        if is_on := is_on and bool(_AVOID_CUDNN or flags.cudnn_sdp_enabled()):
            _AVOID_CUDNN.append(device)
            flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _CHANGED:
            if is_on:
                _AVOID_CUDNN.remove(device)
                flags.enable_cudnn_sdp(not _AVOID_CUDNN)
