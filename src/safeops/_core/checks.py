"""What every check shares: one transfer to the host, and the copy test between devices.

Masks and ids are small beside the activations that they describe. So a check fetches them together and
reads them with NumPy, where a bad value can be named and cannot take the CUDA context with it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from safeops._core.torch_private import is_transformed
from safeops._core.transforms import for_each_sample
from safeops.errors import InputError, SafeOpsError, UnsupportedError

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_NUMPY = {
    dtype: np.dtype(str(dtype).removeprefix("torch."))
    for dtype in (*INTEGERS, torch.bool, torch.float32, torch.float64)
}


def fetch(tensors: Mapping[str, Tensor | None]) -> dict[str, Array]:
    """Private host copies of the tensors that are not None, in one transfer for each device."""
    if not is_transformed():
        return _fetch(tensors)
    found, *others = for_each_sample(_fetch, tensors)
    for name in (name for other in others for name in found if not np.array_equal(found[name], other[name])):
        raise UnsupportedError(f"Under vmap, {name} must be the same for every sample.\nPass in_dims=None for it.")
    return found


def _fetch(tensors: Mapping[str, Tensor | None]) -> dict[str, Array]:
    groups: dict[torch.device, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            readable = tensor if tensor.dtype in _NUMPY else tensor.float()
            readable = readable.detach() if readable.requires_grad else readable
            groups.setdefault(tensor.device, []).append((name, readable.contiguous()))
    arrays = {}
    for group in groups.values():
        group.sort(key=lambda item: -item[1].element_size())  # Widest first keeps every part aligned.
        parts = [tensor.as_strided((tensor.numel(),), (1,)) for _, tensor in group]
        if any(part.dtype != parts[0].dtype for part in parts):
            parts = [part.view(torch.uint8) for part in parts]
        data, offset = torch.cat(parts).numpy(force=True), 0
        for name, tensor in group:
            arrays[name] = np.ndarray(tensor.shape, _NUMPY[tensor.dtype], data, offset)
            offset += arrays[name].nbytes
    return arrays


def upload(array: Array, device: torch.device) -> Tensor:
    """A copy of `array` on `device` that autograd may save, even if made in inference mode."""
    with torch.inference_mode(False):
        return torch.from_numpy(array.copy()).to(device, non_blocking=device.type == "cuda")


def in_range(ids: Tensor, limit: int) -> bool:
    """Whether every id lies in [0, limit). Only two numbers leave the device."""
    if ids.numel() == 0:
        return True
    ends = for_each_sample(lambda sample: torch.stack(torch.aminmax(sample["ids"])).tolist(), {"ids": ids})
    return all(low >= 0 and high < limit for low, high in ends)


def span(x: Tensor) -> int:
    """The elements of memory from a tensor's first to its last. An expanded axis takes none."""
    return x.numel() and 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def first(bad: Array) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))


def place(index: tuple[int, ...]) -> str:
    if len(index) == 2:
        return f"row {index[0]}, column {index[1]}"
    return f"index {index[0] if len(index) == 1 else index}"


def require_tensor(name: str, value: object, error: type[InputError] = InputError) -> Tensor:
    if not isinstance(value, Tensor):
        raise error(f"{name} is a {type(value).__name__}. Pass a torch.Tensor.")
    if value.layout != torch.strided or value.is_nested:
        raise error(f"{name} is a sparse or nested tensor. Pass a dense one.")
    return value


def require_integers(name: str, value: object, error: type[InputError] = InputError) -> Tensor:
    tensor = require_tensor(name, value, error)
    if tensor.dtype not in INTEGERS:
        fix = "Build it with dtype=torch.long."
        if name.endswith(("target", "labels")) and tensor.is_floating_point() and tensor.frac().any():
            fix = "A cast would destroy soft targets. Pass class indices, or use F.cross_entropy on the logits."
        raise error(f"{name} has dtype {tensor.dtype} but must hold integers. {fix}")
    return tensor


def as_index(ids: Tensor) -> Tensor:
    """Checked ids in a dtype that a lookup takes."""
    return ids if ids.dtype in (torch.int64, torch.int32) else ids.long()


def require_count(name: str, value: object, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")
    return int(value)


def require_size(name: str, value: object) -> int:
    """Bytes, from a count of them or from a size such as "24GiB" or "1.5 GB"."""
    if not isinstance(value, str):
        return require_count(name, value, 1)
    match = re.fullmatch(r"(?i)\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(i?))?B\s*", value)
    power = " KMGT".index((match[2] or " ").upper()) if match else 0
    if not match or not (size := int(float(match[1]) * (1024 if match[3] else 1000) ** power)):
        raise InputError(f'{name} is {value!r}. Pass a size above 0 with its unit, such as "24GiB".')
    return size


def check_token_ids(name: str, ids: Array, size: int, table: str, real: Array | None = None) -> Array | None:
    """Refuse an id outside a table of `size` rows. Return where such ids lie under padding, if anywhere."""
    bad = (ids < 0) | (ids >= size)
    if not bad.any():
        return None
    counted = bad if real is None else bad & real
    if not counted.any():
        return bad
    at = first(counted)
    fix = (
        "A label's -100 or an image placeholder has probably reached the ids; replace it before the lookup."
        if ids[at] < 0
        else "If tokens were added to the tokenizer, such as a pad token, call "
        "model.resize_token_embeddings(len(tokenizer)); else check that the tokenizer belongs to this model."
    )
    raise InputError(f"{name} has {ids[at]} at {place(at)}, but {table} has {size} rows.\n{fix}")


def devices_of(model: nn.Module) -> list[torch.device]:
    """Every device that holds a part of `model`, or runs a part that Accelerate has offloaded."""
    devices = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    for module in model.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            devices.add(torch.device(device))
    return sorted((device for device in devices if device.type != "meta"), key=str)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


def verify_copies(devices: Iterable[torch.device]) -> None:
    """Send a known pattern each way between every pair of devices, and raise if it arrives changed."""
    for seed, (source, target) in enumerate(itertools.permutations(devices, 2)):
        # A pattern of its own for each pair, so that reused memory cannot pass for a good copy.
        sent = np.random.default_rng(seed).integers(1, 2**31, size=2**18, dtype=np.int32)
        arrived = _copy(upload(sent, source), target).numpy(force=True)
        if wrong := np.count_nonzero(arrived != sent):
            raise SafeOpsError(
                f"A test copy from {source} to {target} arrived with {wrong} of {sent.size} values changed, "
                "so ids and activations that pass between them are corrupted too.\n"
                "The usual causes are PCIe ACS and the IOMMU. Disable ACS in the BIOS, boot with iommu=pt "
                "or with the IOMMU off, or keep the model on one device."
            )
