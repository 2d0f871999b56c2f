"""Recognising a run in what format 1 recorded of it, whichever transformers did the recording."""

import functools
import itertools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safeops.evaluation.run import _describe, _identity

_LLAMA = re.compile(r"Llama\w*Attention")


def differences(run: _identity.Run, stored: Mapping[str, Any]) -> list[str]:
    options = run.options.identity | ({"seed": run.seed} if run.options.samples else {})
    same = {
        "weights": stored["weights"] in _weights(run.options.model.module, run.weights),
        "inputs": stored["inputs"] == _identity.of_rows(run.prompts),
        "generation options": _identity.without_defaults(stored["generation_options"])
        == _identity.without_defaults(_value(options)),
    }
    return [name for name, is_same in same.items() if not is_same]


def _weights(module: Any, digests: list[str]) -> Iterator[str]:
    """The digest as this transformers gives it, then as others do. It took in the config's rotary settings."""
    config = getattr(module, "config", None)
    rope = {name: getattr(config, name, None) for name in _identity.ROPE}
    yield _describe.combined([*digests, *(repr(_value(value)) for value in rope.values() if value)])
    digests = [digest for digest in digests if "rotary_emb.inv_freq" not in digest]
    had_frequencies = hasattr(config, "rope_scaling") or any(rope.values())
    scaling = _identity.rope_of(rope)
    theta = scaling.pop("rope_theta", 10000.0 if had_frequencies else None)
    if theta is None:
        yield _describe.combined(digests)
        return
    kind, share = (
        scaling.pop("rope_type"),
        scaling.pop("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)),
    )
    spellings = {"rope_type": kind}, {"type": kind}, {"rope_type": kind, "type": kind}
    shares = [{}, {"partial_rotary_factor": share}] if share else [{}]
    for base, spelling in itertools.product((float(theta), int(theta)), spellings):
        old = [] if kind == "default" else [scaling | spelling]
        forms = [old, [*old, base], *([scaling | spelling | part | {"rope_theta": base}] * 2 for part in shares)]
        for form, saved in itertools.product(forms, ([], *_frequencies(module, base))):
            yield _describe.combined([*digests, *saved, *(repr(_value(value)) for value in form)])


def _frequencies(module: Any, base: float) -> Iterator[list[str]]:
    """transformers 4.31 saved a LLaMA's rotary frequencies in every layer."""
    layers = {name: layer.head_dim for name, layer in module.named_modules() if _LLAMA.match(type(layer).__name__)}
    for dtype in (torch.float32, torch.float16, torch.bfloat16) if layers else ():
        size = next(iter(layers.values()))
        digest = _describe.of_tensor("", (1.0 / base ** (torch.arange(0, size, 2).float() / size)).to(dtype))
        yield [f"{name.replace('_orig_mod.', '')}.rotary_emb.inv_freq{digest}" for name in layers]


def _value(value: Any, depth: int = 0) -> Any:
    """An option as format 1 wrote it. This must never change."""
    inner = functools.partial(_value, depth=depth + 1)
    if value is None or isinstance(value, bool | int | str | float):
        return _describe.describe(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return inner(value.tolist())
    if isinstance(value, nn.Module):
        return next(_weights(value, _describe.weight_digests(value)))
    if depth > 8 or isinstance(value, type | types.ModuleType) or hasattr(value, "get_vocab"):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Mapping):
        return {str(key): inner(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=str)
    if isinstance(value, list | tuple | range):
        return [inner(item) for item in value]
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), list(value.co_names), inner(value.co_consts)]
    if isinstance(value, types.FunctionType):
        return _describe.of_text(repr(inner((value.__code__, value.__defaults__, _describe.closure_of(value)))))
    if isinstance(value, types.MethodType):
        return inner((value.__func__, value.__self__))
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    return {type(value).__name__: inner(getattr(value, "__dict__", None))}
