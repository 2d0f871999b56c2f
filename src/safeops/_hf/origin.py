"""Telling the code of transformers and its usual companions from other people's."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from safeops._core import torch_private

_UPSTREAM = frozenset(("transformers", "torch", "accelerate", "kernels", "safeops"))
_KNOWN_HOOKS = _UPSTREAM | {"peft", "deepspeed"}


def _wrappers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _module_of(function: Any) -> str:
    """The module whose code `function` is. Not `__module__`, which functools.wraps copies from the wrapped."""
    code = getattr(function, "func", function)
    return str(getattr(code, "__globals__", {}).get("__name__", type(code).__module__))


def package_of(function: Any) -> str:
    return _module_of(function).partition(".")[0]


def packages_of(function: Any) -> frozenset[str]:
    return frozenset(map(package_of, _wrappers(function)))


_packages_of_method = functools.lru_cache(maxsize=1024)(packages_of)


def is_upstream(function: Callable[..., Any]) -> bool:
    """Whether `function`, and all that it wraps, comes from transformers, from what it runs on, or from us."""
    return packages_of(function) <= _UPSTREAM


def is_upstream_method(method: Callable[..., Any]) -> bool:
    """The same for a class's function, which is asked about at every call."""
    return _packages_of_method(method) <= _UPSTREAM


def has_stock_forward(module: nn.Module) -> bool:
    replaced = module.__dict__.get("forward")
    return is_upstream_method(type(module).forward) and (replaced is None or is_upstream(replaced))


@torch_private.never_compiled
def reaches_our_forward(module: nn.Module) -> bool:
    """Whether `module.forward` is sure to run our wrapper, which nothing has replaced or bypassed."""
    replaced = module.__dict__.get("forward")
    if replaced is None:
        return package_of(type(module).forward) == "safeops"
    return is_upstream(replaced) and "safeops" in packages_of(replaced)


def runs_our_code(function: Callable[..., Any]) -> bool:
    return "safeops" in _packages_of_method(function)


def runs_foreign_code_first(function: Callable[..., Any]) -> bool:
    """Whether, from the outermost wrapper inwards, someone else's code comes before any of ours."""
    packages = map(package_of, _wrappers(function))
    return next((name for name in packages if name == "safeops" or name not in _UPSTREAM), "safeops") != "safeops"


def rebind(module: nn.Module) -> None:
    """Accelerate keeps a bound `forward`, which may date from before the class's was wrapped."""
    forward = type(module).forward
    for name in ("forward", "_old_forward"):
        kept = getattr(module.__dict__.get(name), "__func__", None)
        if kept is not None and kept is not forward and any(kept is link for link in _wrappers(forward)):
            module.__dict__[name] = forward.__get__(module)


def is_plain_table(module: Any) -> bool:
    """Whether `module` looks its input up in `num_embeddings` rows, whatever it then scales them by."""
    return isinstance(module, nn.Embedding) and is_upstream_method(type(module).forward)


def comes_from(hook: Any, *packages: str) -> bool:
    """Whether a hook, under any partial and decorators, is defined in one of these packages."""
    return f"{_module_of(inspect.unwrap(getattr(hook, 'func', hook)))}.".startswith(tuple(f"{p}." for p in packages))


def unknown_hook(module: nn.Module | None) -> str | None:
    """A hook on `module`, or on all modules if it is None, that may rely on the shape (batch, length, ...)."""
    if module is not None and not torch_private.has_hooks(module):
        return None
    before, others = torch_private.hooks(module)
    if any(comes_from(hook, "peft") for hook in before):
        return "a hook with which PEFT applies an adapter to each row"
    return _first_unknown((*before, *others))


def unknown_hook_on_arguments(module: nn.Module | None) -> str | None:
    """The same for hooks that may also read or edit a mask."""
    hooks = torch_private.hooks_with_arguments(module)
    return _first_unknown(hooks) if hooks else None


def name_of(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__))


def _first_unknown(hooks: Iterable[Any]) -> str | None:
    for hook in hooks:
        if not comes_from(hook, *_KNOWN_HOOKS):
            return f"the hook {name_of(hook)}"
    return None


def is_hub_kernel(module: nn.Module) -> bool:
    """The `kernels` package binds the forward of a stateless layer to a class that declares its place."""
    return hasattr(type(module), "kernel_layer_name") and "_kernel_repo" in module.__dict__


def has_hub_rotation(attention: nn.Module) -> bool:
    """Whether the `kernels` package has given this attention module another rotation."""
    return any("forward" in vars(function) for function in vars(attention).get("_kernel_funcs", {}).values())


def is_attention_adapter(module: nn.Module) -> bool:
    """Whether this is PEFT's adaption prompt, which hands its arguments on to the attention that it holds."""
    return type(module).__module__ == "peft.tuners.adaption_prompt.layer" and "forward" not in vars(module)


@functools.lru_cache(maxsize=256)
def records_outputs(forward: Any) -> bool:
    """Whether `forward` has the decorator that collects the layers' outputs, past any base model inside."""
    recorder = _output_recorder()
    return recorder is not None and any(getattr(link, "__code__", None) is recorder for link in _wrappers(forward))


@functools.cache
def _output_recorder() -> object:
    """What all functions with that decorator have in common."""
    for module, name in (("output_capturing", "capture_outputs"), ("generic", "check_model_inputs")):
        if importlib.util.find_spec(f"transformers.utils.{module}") is not None:
            decorator = getattr(importlib.import_module(f"transformers.utils.{module}"), name, None)
            if decorator is not None:
                decorated = decorator(lambda: None)
                return (decorated if hasattr(decorated, "__wrapped__") else decorator()(lambda: None)).__code__
    return None


def predicts_next_token(head: nn.Module) -> bool:
    """Whether a causal head's `forward` comes from a package whose loss is known to shift its labels."""
    return packages_of(head.forward) <= _UPSTREAM | {"liger_kernel", "trl"}


def forward_owner(cls: type) -> type:
    return next(parent for parent in cls.__mro__ if "forward" in vars(parent))
