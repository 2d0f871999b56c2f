"""The copies between devices under `nn.DataParallel`, which a CPU build lacks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.parallel import comm
from torch.types import Device

from tools.simcuda._cuda import device_index


def _device(device: Device) -> torch.device:
    return torch.device("cpu") if device == -1 or str(device) == "cpu" else torch.device("cuda", device_index(device))


def broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[Device], buffer_size: int = 0
) -> list[list[Tensor]]:
    return [[tensor.detach().to(_device(device)) for tensor in tensors] for device in devices]


def reduce_add_coalesced(
    inputs: Sequence[Sequence[Tensor]], destination: Device = None, buffer_size: int = 0
) -> tuple[Tensor, ...]:
    return tuple(sum(copy.to(_device(destination)) for copy in copies) for copies in zip(*inputs, strict=True))


def scatter(
    tensor: Tensor,
    devices: Sequence[Device],
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
    streams: object = None,
) -> tuple[Tensor, ...]:
    parts = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(chunk_sizes, dim)
    return tuple(part.to(_device(device)) for part, device in zip(parts, devices, strict=False))


def gather(tensors: Sequence[Tensor], dim: int = 0, destination: Device = None) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def install() -> None:
    for function in (broadcast_coalesced, reduce_add_coalesced, scatter, gather):
        setattr(comm, function.__name__, function)
