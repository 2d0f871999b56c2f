"""What decides a model's numbers beside its parameters and its config."""

import contextlib
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops._core import torch_private
from safeops._core.backends import compute_dtype
from safeops.evaluation._model import Model
from safeops.evaluation._options import Options
from safeops.evaluation.data._rows import Row, collate
from safeops.evaluation.run._describe import combined, describe, is_installed, of_tensor, of_text

_IN_EVERY_MODULE = {*vars(nn.Module()), "gradient_checkpointing"}


def _package(value: Any) -> str:
    return str(getattr(getattr(value, "func", value), "__module__", None)).partition(".")[0]


def _modules(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Neither compiling nor our patch changes what a model computes."""
    for path, module in model.module.named_modules():
        if _package(type(module)) != "safeops" and "_orig_mod" not in torch_private.children(module):
            yield ".".join(name for name in path.split(".") if name != "_orig_mod"), module


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)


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
            if arrays := [array for array in _arrays(value) if id(array) not in counted]:
                found[f"{path}.{name}"] = arrays
    return combined(name + repr(describe(value)) for name, value in found.items())


def of_attributes(model: Model) -> dict[str, str]:
    """The numbers, derived tensors and code of the modules, each name with one digest for all layers."""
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
        forward = getattr(module.forward, "__func__", module.forward)
        if isinstance(forward, types.FunctionType) and not is_installed(forward) and _package(forward) != "safeops":
            values["forward"] = describe(forward.__code__)
        if not torch_private.children(module):
            values["class"] = type(module).__name__
        for name, value in values.items():
            found.setdefault(re.sub(r"\.\d+\b", ".*", f"{path}.{name}").lstrip("."), []).append(value)
    return {name: of_text(repr(values)) for name, values in sorted(found.items())}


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
    """The hooks that change a value, as one call of the model on the row shows. Those that only watch do not count.

    A pre-hook on a module that takes the token ids is how calls are counted or stopped, and asks for no such call.
    """
    model, core = options.model, options.model.core
    entries = [model.module, core, core.base_model, core.get_encoder() if model.is_seq2seq else None]
    hooked = {}
    for path, module in _modules(model):
        takes_ids = module in entries or isinstance(module, nn.Embedding)
        hooks = (*torch_private.forward_pre_hooks(module) * (not takes_ids), *torch_private.forward_hooks(module))
        if hooks := tuple(hook for hook in hooks if _package(hook) not in ("transformers", "safeops")):
            hooked[module] = path, hooks
    acting = _acting(options, row, list(hooked)) if hooked else set()
    found = {path: describe(hooks) for module, (path, hooks) in hooked.items() if module in acting}
    on_all = torch_private.hooks(None)
    return found | ({"all modules": describe(on_all)} if any(on_all) else {})


def _acting(options: Options, row: Row, modules: list[nn.Module]) -> set[nn.Module]:
    model, acting, seen = options.model, set(), {}

    def before(module: nn.Module, *values: Any) -> None:
        seen[module] = describe(list(_arrays(values)))

    def after(module: nn.Module, *values: Any) -> None:
        if describe(list(_arrays(values))) != seen[module]:
            acting.add(module)

    if model.is_seq2seq:
        row = row.without("labels").with_tokens(decoder_input_ids=options.decoder_prompt(row))
    with model.evaluating(), contextlib.ExitStack() as stack:
        for module in modules:
            for register in (module.register_forward_pre_hook, module.register_forward_hook):
                stack.enter_context(register(before, prepend=True, with_kwargs=True))
                stack.enter_context(register(after, with_kwargs=True))
        model.module(**collate([row], model, options.pad))
    return acting
