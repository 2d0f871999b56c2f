"""Float32 arithmetic that keeps all its bits, whatever the user has allowed torch to round."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Inside, no matmul or convolution rounds float32 to TF32 or bfloat16. A wider tolerance would hide faults."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:

        def pin(owner: object, name: str, value: object, back: object) -> None:
            undo.callback(setattr, owner, name, back)
            setattr(owner, name, value)

        if hasattr(backends, "fp32_precision"):
            matmuls = {level: level.fp32_precision for level in (backends.cuda.matmul, backends.mkldnn.matmul)}
            # A level with no value of its own reads as its parent. With parents first, it goes on inheriting.
            for level in (backends, backends.cudnn, backends.cudnn.conv, backends.mkldnn.conv):
                if level.fp32_precision != "ieee":
                    pin(level, "fp32_precision", "ieee", level.fp32_precision)
            for level, before in matmuls.items():  # The older setter, below, overwrites these two.
                pin(level, "fp32_precision", "ieee", before if level.fp32_precision == before else "none")
        else:
            pin(backends.cudnn, "allow_tf32", False, backends.cudnn.allow_tf32)
        # TORCH_ALLOW_TF32_CUBLAS_OVERRIDE sets this one's first value. Torch raises where the two APIs disagree.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield
