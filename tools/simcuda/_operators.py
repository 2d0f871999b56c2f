"""Gives torch's operators their CUDA kernels: the CPU's where there is one, and otherwise a stand-in."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tools.simcuda import _native

HALF = (torch.float16, torch.bfloat16)

_VIEWS = {
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
_WRITTEN_FOR_CUDA = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "empty.memory_format",
    "empty_strided",
    "histc",
    "set_",
}

aten = torch.library.Library("aten", "IMPL")


def on_host(tensor: Tensor | None) -> Any:
    """The same memory as a CPU tensor, on which work is not counted. It does not keep `tensor` alive."""
    return None if tensor is None else torch.ops.simcuda.on_host(tensor.detach())


def register(name: str, stand_in: Callable[..., Any]) -> None:
    """Make `stand_in` the CUDA kernel of an aten operator. No mode or autocast sees inside it."""

    @functools.wraps(stand_in)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
            devices = {str(x.device) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim}
            if len(devices) > 1:
                raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(devices)}!")
            return stand_in(*args, **kwargs)

    aten.impl(name, torch._disable_dynamo(kernel), "CUDA")


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = from_input + from_hidden if bias is None else from_input + from_hidden + bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _on_cpu(operator: Any, *args: Any) -> Any:
    """For an operator that picks its kernel by the device, and so would ask for one that only a CUDA build has."""
    out = operator(*(on_host(x) if isinstance(x, Tensor) else x for x in args))
    return tree_map_only(Tensor, lambda x: x.to(args[0].device), out)


def _histc(x: Tensor, *args: Any) -> Tensor:
    """CUDA's also counts integers."""
    return torch.ops.aten.histc(on_host(x).double(), *args).to(x.device, x.dtype)


def _empty_storage(tensor: Tensor) -> Tensor:
    return tensor.set_(tensor.new_empty(0))


def install() -> None:
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, name = qualified.split("::")
        has_cpu_kernel = namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU")
        if has_cpu_kernel and name not in _WRITTEN_FOR_CUDA:
            _native.library().simcuda_use_cpu_kernel(name.encode(), name in _VIEWS)
    aten.impl("set_", _empty_storage, "CUDA")
    aten.impl("_efficientzerotensor", torch.zeros, "CUDA")  # For forward derivatives. The CPU's has no memory to copy.
    aten.impl("record_stream", lambda tensor, stream: None, "CUDA")
    for name in ("convolution", "convolution_backward"):
        register(name, functools.partial(_on_cpu, getattr(torch.ops.aten, name)))
    register("histc", _histc)
    # Without cuDNN, nn.LSTM calls this for each step. Autograd differentiates its parts.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("CUDA", "AutogradCUDA"):
            aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
