"""What a model's layers save for the backward, read from two forwards on a few tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from safeops._core.backends import compute_dtype
from safeops._core.checks import devices_of
from safeops._core.torch_private_fakes import memory_of
from safeops._hf import checkpointing
from safeops.llama.call import rewrite
from safeops.llama.call.check import tokens_of
from safeops.llama.call.decide import decide
from safeops.llama.call.values import CURRENT, BaseCall, Batch, Call, Survey, Wanted


def layer_costs(
    call: Call, survey: Survey, layers: Sequence[nn.Module], weights: Sequence[Tensor], forward: Callable[..., Any]
) -> list[tuple[int, int]]:
    """For each layer, the bytes for a token, and those that do not grow with the tokens."""
    given, known = tokens_of(call.arguments), call.patch.report.layer_costs
    kinds, modes = [(w.dtype, w.requires_grad) for w in weights], [layer.training for layer in layers]
    key = compute_dtype(given.device, call.module.dtype), given.requires_grad, *kinds, *modes
    if (costs := known.get(key)) is None:
        few, more = (256, 512) if survey.family.recurrent else (16, 48)  # Recurrent layers pad to whole chunks.
        gpus = [device for device in devices_of(call.module) if device.type == "cuda"]
        with torch.random.fork_rng(gpus):
            low, high = (_saved(call, survey, layers, forward, tokens) for tokens in (few, more))
        each = [max(b - a, 0) // (more - few) for a, b in zip(low, high, strict=True)]
        costs = known[key] = [(slope, max(b - slope * more, 0)) for slope, b in zip(each, high, strict=True)]
    return costs


def _saved(
    call: Call, survey: Survey, layers: Sequence[nn.Module], forward: Callable[..., Any], tokens: int
) -> list[int]:
    sizes, seen = [0] * len(layers), set()

    def counting(number: int, layer_forward: Callable[..., Any], *args: Any) -> Any:
        def count(x: Tensor) -> None:
            storage, size = memory_of(x)
            if storage not in seen and not isinstance(x if x._base is None else x._base, nn.Parameter):
                seen.add(storage)
                sizes[number] += size

        with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)):
            return layer_forward(*args)

    given = tokens_of(call.arguments)
    name, has_embeddings = "input_ids" if given.ndim == 2 else "inputs_embeds", given.ndim == 3
    sample = given.new_zeros(1, tokens, *given.shape[2:]).requires_grad_(given.requires_grad)
    small = replace(call, arguments={name: sample, "use_cache": False}, outer=None)
    batch = Batch.from_lengths([tokens], has_embeddings=has_embeddings, wanted=Wanted(gradients=True))
    route = decide(replace(survey, head=None), batch, call.patch.settings)
    plan, arguments, _ = rewrite.for_layers(small, survey, batch, route, None)
    token = CURRENT.set(BaseCall.of(small, survey, route, batch, plan, arguments))
    try:
        with checkpointing.switched(layers, [functools.partial(counting, n) for n in range(len(layers))]):
            forward(call.module, **arguments)
    finally:
        CURRENT.reset(token)
    return sizes
