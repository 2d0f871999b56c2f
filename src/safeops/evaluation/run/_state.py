"""What decides a model's numbers beside its parameters and its config."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.backends import compute_dtype
from safeops._hf import origin
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import Row, collate
from safeops.evaluation.run._describe import combined, describe, is_installed, of_tensor, of_text

_IN_EVERY_MODULE = {*vars(nn.Module()), "gradient_checkpointing"}
_ONLY_WRAP = ("torch", "transformers", "accelerate", "kernels", "safeops")
"""Packages whose wrappers leave to a `forward` what it computes."""


def _package(value: Any) -> str:
    return str(getattr(getattr(value, "func", value), "__module__", None)).partition(".")[0]


def _modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Neither compiling nor our patch changes what a model computes."""
    for path, module in model.module.named_modules():
        if _package(type(module)) != "safeops" and "_orig_mod" not in torch_private.children(module):
            yield ".".join(name for name in path.split(".") if name != "_orig_mod"), module


def _leaves(value: Any, kinds: Any = Tensor | np.ndarray) -> Iterator[Any]:
    if isinstance(value, kinds):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item, kinds)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """With its buffers, and without what torch keeps in every module."""
    found = {name: value for name, value in vars(module).items() if name not in _IN_EVERY_MODULE}
    return found | dict(module.named_buffers(recurse=False))


def of_other_weights(model: Model) -> str:
    """Packed weights and whatever else only a checkpoint shows, and tensors that no checkpoint holds.

    transformers derives such tensors from the config, and differently in each release, so `of_attributes` has those.
    """
    saved = model.module.state_dict(keep_vars=True)
    known = set(map(id, (*model.module.parameters(), *model.module.buffers())))
    found = {name.replace("_orig_mod.", ""): value for name, value in saved.items() if id(value) not in known}
    counted = set(map(id, saved.values()))
    for path, module in _modules(model):
        for name, value in _attributes(module).items() if _package(type(module)) != "transformers" else ():
            if arrays := [array for array in _leaves(value) if id(array) not in counted]:
                found[f"{path}.{name}"] = arrays
    return combined(name + repr(describe(value)) for name, value in found.items())


def of_attributes(model: Model) -> dict[str, str]:
    """The numbers, derived tensors and classes of the modules, each name with one digest for all layers."""
    found: dict[str, list[Any]] = {}
    for path, module in _modules(model):
        attributes = _attributes(module)
        if model.scales_by_length and "inv_freq" in attributes:  # It changes as the model runs.
            continue
        values: dict[str, Any] = {}
        for name, value in attributes.items():
            if isinstance(value, int | float) and not name.startswith("_"):
                values[name] = value
            elif isinstance(value, Tensor) and value.is_floating_point() and _package(type(module)) == "transformers":
                values[name] = of_tensor(name, value.to(torch.bfloat16))  # Each device rounds its last bits.
        # A parent's class may only tell which attention kernel it calls.
        values["class"] = None if torch_private.children(module) else type(module).__name__
        for name, value in values.items():
            found.setdefault(re.sub(r"\.\d+\b", ".*", f"{path}.{name}").lstrip("."), []).append(value)
    return {name: of_text(repr(values)) for name, values in sorted(found.items())}


def of_forwards(model: Model) -> dict[str, Any]:
    """Each `forward` but those that a library's class came with, and all that it reads."""
    found, names = {}, []
    for path, module in _modules(model):
        forward = inspect.unwrap(module.forward, stop=lambda link: origin.package_of(link) not in _ONLY_WRAP)
        if getattr(forward, "__self__", None) is module:
            forward = forward.__func__
        owner, package = origin.forward_owner(type(module)), origin.package_of(forward)
        is_classes = inspect.unwrap(forward) is inspect.unwrap(vars(owner)["forward"])
        if package != "safeops" and not (is_classes and is_installed(owner) and package == _package(owner)):
            found[path] = forward
        # The modules count elsewhere, and our patch wraps their classes' methods.
        names += [(module, path), *((cls, cls.__name__) for cls in type(module).__mro__)]
    return dict(describe(found, names))


def of_precision(options: Options) -> dict[str, Any]:
    """The settings in force around the call. One that belongs to a kind of device has that in its name."""
    device = options.model.device
    flags: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    # From torch 2.9 the older query raises once the newer setting has been used.
    is_newer = hasattr(torch.backends, "fp32_precision")
    matmul = flags.matmul.fp32_precision if is_newer else torch.get_float32_matmul_precision()
    names = {"none": "ieee", "highest": "ieee", "high": "tf32", "medium": "bf16" if device.type == "cpu" else "tf32"}
    return {
        "autocast": str(compute_dtype(device, torch.float32)),
        f"float32 matmuls on {device.type}": names.get(matmul, matmul),
        "quantised cache": options.active.get("cache_implementation") == "quantized",
    }


def of_hooks(options: Options, row: Row) -> dict[str, Any]:
    """The hooks that change a value, as the model shows on the row. Those that only watch do not count."""
    hooked = {}
    for path, module in _modules(options.model):
        hooks = (*torch_private.forward_pre_hooks(module), *torch_private.forward_hooks(module))
        if hooks := tuple(hook for hook in hooks if _package(hook) not in ("transformers", "safeops")):
            hooked[module] = path, hooks
    acting = _acting(options, row, list(hooked)) if hooked else set()
    found = {path: describe(hooks) for module, (path, hooks) in hooked.items() if module in acting}
    on_all = torch_private.hooks(None)
    return found | ({"all modules": describe(on_all)} if any(on_all) else {})


def _acting(options: Options, row: Row, modules: list[nn.Module]) -> set[nn.Module]:
    model, acting, seen = options.model, set(), {}

    def snapshot(values: Any) -> Any:
        return describe(list(_leaves(values, Tensor | np.ndarray | int | float | str)))

    def before(module: nn.Module, *values: Any) -> None:
        seen[module] = snapshot(values)

    def after(module: nn.Module, *values: Any) -> None:
        if snapshot(values) != seen[module]:
            acting.add(module)

    rows = [row]
    if model.is_seq2seq:
        rows = [row.without("labels").with_tokens(decoder_input_ids=options.decoder_prompt(row))]
    elif row.length > 1 and "input_ids" in row.tokens and (model.has_plain_steps or not row.shapes):
        rows.append(Row.of_ids(row.number, row.ids[-1:]))  # Steering often acts on the steps alone.
    with model.evaluating(), contextlib.ExitStack() as stack:
        for module in modules:
            for register in (module.register_forward_pre_hook, module.register_forward_hook):
                stack.enter_context(register(before, prepend=True, with_kwargs=True))
                stack.enter_context(register(after, with_kwargs=True))
        for probe in rows:
            model.module(**collate([probe], model, options.pad))
    return acting
