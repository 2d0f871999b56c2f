"""Digests of weights, tokenizers and any Python value, which are equal between processes if the values are."""

import contextlib
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops.errors import UnsupportedError

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_DATA = (int, float, str, tuple, list, set, frozenset, dict)


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def of_tensor(name: str, tensor: Tensor) -> str:
    if tensor.is_meta:
        raise UnsupportedError(
            f"{name} is offloaded, so output_dir cannot record which weights made it.\n"
            "Load the model without offloading, or leave output_dir out."
        )
    if tensor.is_quantized:
        return of_text(of_tensor(name, tensor.int_repr()) + of_tensor(name, tensor.dequantize()))
    if hasattr(tensor, "__tensor_flatten__"):  # As torchao's and quanto's weights are made of plain tensors.
        return of_text("".join(of_tensor(name, getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0]))
    digest = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for part in tensor.detach().flatten().split(2**24):
        digest.update(part.contiguous().view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()


def weight_digests(module: Any) -> list[str]:
    """One for each value that a checkpoint would hold, under its name. The device does not count."""
    saved = module.state_dict().keys()
    tensors = [*module.named_parameters(), *(named for named in module.named_buffers() if named[0] in saved)]
    digests = [name.replace("_orig_mod.", "") + of_tensor(name, tensor) for name, tensor in tensors]
    # The same tensors are another model under another adapter.
    for name, part in module.named_modules():
        if hasattr(part, "adapter_layer_names") or "peft_config" in vars(part) or "_peft_config" in vars(part):
            switches = (
                getattr(part, switch, None)
                for switch in ("active_adapter", "disable_adapters", "_adapters_disabled", "scaling")
            )
            digests.append(
                repr(
                    [
                        name.replace("_orig_mod.", ""),
                        *(None if callable(switch) else describe(switch) for switch in switches),
                    ]
                )
            )
    return digests


def combined(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def of_weights(digests: Iterable[str]) -> str:
    """Without the rotary frequencies, which follow from the config and which only old releases save."""
    return combined(digest for digest in digests if "rotary_emb.inv_freq" not in digest)


def of_tokenizer(tokenizer: Any) -> str:
    """What decoding makes of every token, and of spaces before punctuation."""
    ids = sorted(set(tokenizer.get_vocab().values()))
    with contextlib.suppress(Exception):  # A vocabulary with no unknown token may not spell it.
        ids += tokenizer("a , b . it 's", add_special_tokens=False)["input_ids"]
    tokens = tokenizer.convert_ids_to_tokens(ids)
    return of_text(repr(tokens) + tokenizer.decode(ids, skip_special_tokens=True))


def is_installed(value: Any) -> bool:
    """Whether a module, class or function is a library's, and not the user's own."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(getattr(value, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return False
    path = getattr(module, "__file__", None)
    return (
        path is None
        or path.startswith(_INSTALLED)
        or "site-packages" in path
        or module.__name__.startswith("transformers.")
    )


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that a function names, in its lambdas and comprehensions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def closure_of(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            values.append(None)
    return values


def describe(value: Any, names: Iterable[tuple[Any, str]] = ()) -> Any:
    """A JSON value that differs when `value` does. A function counts with all that it reads.

    `names` pairs some parts with what to write in their place.
    """
    # Holding each value keeps its id from being used again.
    seen: dict[int, tuple[Any, Any]] = {id(part): (part, name) for part, name in names}

    def inner(part: Any) -> Any:
        if part is None or isinstance(part, bool | int | str):
            return part
        if isinstance(part, float):
            return part if np.isfinite(part) else str(part)
        if id(part) not in seen:
            seen[id(part)] = part, "cycle"
            seen[id(part)] = part, _describe(part, inner)
        return seen[id(part)][1]

    return inner(value)


def _describe(value: Any, inner: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_large = isinstance(value, Tensor) and (value.numel() > 1024 or value.is_quantized)
        return of_tensor("An option", value) if is_large else inner(value.tolist())  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {str(key): inner(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, bytes | bytearray | range):
        return of_text(repr(value))
    if isinstance(value, nn.Module):
        return of_weights(weight_digests(value))
    if isinstance(value, types.ModuleType) or (isinstance(value, type) and is_installed(value)):
        return value.__name__
    if not isinstance(value, type) and hasattr(value, "get_vocab") and hasattr(value, "convert_ids_to_tokens"):
        return of_tokenizer(value)
    return of_text(repr(inner(_parts(value))))


def _parts(value: Any) -> Any:
    """What a function, a class or another object is made of."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, types.FunctionType):
        held = value.__defaults__, value.__kwdefaults__, closure_of(value)
        names = set(names_in(value.__code__))
        read = {name: value.__globals__[name] for name in names if name in value.__globals__}
        # Of a library's function only its data counts. A user's wrapper may have copied the library's `__module__`.
        if is_installed(value) and is_installed(sys.modules.get(value.__globals__.get("__name__", ""))):
            read = {name: item for name, item in read.items() if isinstance(item, _DATA)}
        modules = [m for m in (*read.values(), *held[2]) if isinstance(m, types.ModuleType) and not is_installed(m)]
        settings = {m.__name__: {name: vars(m)[name] for name in names & vars(m).keys()} for m in modules}
        return value.__code__, held, read, settings
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod | property):
        return value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, type):
        members = vars(value).items()
        return value.__bases__, {name: held for name, held in members if callable(held) or not name.startswith("__")}
    if hasattr(value, "__wrapped__"):  # As by functools.cache.
        return value.__wrapped__
    if hasattr(value, "pattern"):
        return value.pattern, getattr(value, "flags", None), getattr(value, "__dict__", None)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock, an open file, or an object of an extension.
        return type(value), getattr(value, "__dict__", None)
    state = [reduced] if isinstance(reduced, str) else reduced[1:]
    return type(value), [list(held) if isinstance(held, Iterator) else held for held in state]
