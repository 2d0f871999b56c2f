"""Digests of what decides a run's text, so that a folder is never continued by another run."""

import functools
import hashlib
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core.checks import Array
from safeops.errors import UnsupportedError


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def of_prompts(prompts: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(np.append(len(prompt), prompt).astype("<i8").tobytes())
    return digest.hexdigest()


def of_weights(module: Any) -> str:
    """Every value that a checkpoint would hold, under its name. The device does not count."""
    saved = module.state_dict().keys()
    tensors = [*module.named_parameters(), *(named for named in module.named_buffers() if named[0] in saved)]
    digests = [name.replace("_orig_mod.", "") + _of_tensor(name, tensor) for name, tensor in tensors]
    # The same tensors are another model under another adapter, or with other rotary settings.
    for name, part in module.named_modules():
        if hasattr(part, "adapter_layer_names") or "peft_config" in vars(part) or "_peft_config" in vars(part):
            switches = ("active_adapter", "disable_adapters", "_adapters_disabled", "scaling")
            digests.append(repr([name.replace("_orig_mod.", ""), *(describe(_setting(part, own)) for own in switches)]))
    rope = [
        getattr(getattr(module, "config", None), name, None)
        for name in ("rope_parameters", "rope_scaling", "rope_theta")
    ]
    digests += [repr(describe(own)) for own in rope if own]
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _setting(module: nn.Module, name: str) -> object:
    value = getattr(module, name, None)
    return None if callable(value) else value


def _of_tensor(name: str, tensor: Tensor) -> str:
    if tensor.is_meta:
        raise UnsupportedError(
            f"{name} is offloaded, so output_dir cannot record which weights made it.\n"
            "Load the model without offloading, or leave output_dir out."
        )
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for part in tensor.detach().flatten().split(2**24):
        digest.update(part.contiguous().view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()


def describe(value: Any, depth: int = 0) -> Any:
    """A JSON value that differs when an option does, even one that is a function or an object."""
    inner = functools.partial(describe, depth=depth + 1)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return inner(value.tolist())
    if isinstance(value, nn.Module):
        return of_weights(value)
    if depth > 8 or isinstance(value, type | types.ModuleType) or hasattr(value, "get_vocab"):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Mapping):
        return {str(key): inner(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, list | tuple | range):
        return [inner(own) for own in value]
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), list(value.co_names), inner(value.co_consts)]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return of_text(repr(inner((value.__code__, value.__defaults__, cells))))
    if isinstance(value, types.MethodType):
        return inner((value.__func__, value.__self__))
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    return {type(value).__name__: inner(getattr(value, "__dict__", None))}
