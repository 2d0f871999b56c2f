"""The kernels' uses of private torch APIs. tests/test_torch_private.py notices when one of them changes."""

import torch
from torch import Tensor


def has_storage(x: Tensor) -> bool:
    """False for the wrappers of `torch.func`."""
    return torch._C._has_storage(x)


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer is waiting to see each operator."""
    return has_dispatch_mode() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
