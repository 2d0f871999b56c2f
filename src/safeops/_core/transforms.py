"""Reading values under the transforms of `torch.func`, whose tensors hide them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from safeops._core.torch_private import is_transformed

_Result = TypeVar("_Result")


class _Unwrapped(torch.autograd.Function):
    """torch hands a `forward` plain tensors, and leaves vmap to the rule below."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], function: Any, *tensors: Tensor) -> Any:
        pairs = list(zip(tensors, axes[1:], strict=True))
        samples = ((x if axis is None else x.select(axis, n) for x, axis in pairs) for n in range(info.batch_size))
        results = zip(*(_Unwrapped.apply(function, *sample) for sample in samples), strict=True)
        stacked = tuple(map(torch.stack, results))
        return stacked, (0,) * len(stacked)


def map_samples(function: Callable[[dict[str, Any]], list[Tensor]], values: Mapping[str, Any]) -> list[Tensor]:
    """Call `function` on plain tensors: once, or under vmap once for each sample. No gradient passes."""
    if not is_transformed():
        return function(dict(values))
    tensors = {name: x.detach() for name, x in values.items() if isinstance(x, Tensor)}

    def on_plain(*plain: Tensor) -> tuple[Tensor, ...]:
        return torch.empty(0), *function({**values, **dict(zip(tensors, plain, strict=True))})

    return list(_Unwrapped.apply(on_plain, *tensors.values())[1:])


def for_each_sample(function: Callable[[dict[str, Any]], _Result], values: Mapping[str, Any]) -> list[_Result]:
    """The same for results that stay on the host."""
    results: list[_Result] = []

    def collect(sample: dict[str, Any]) -> list[Tensor]:
        results.append(function(sample))
        return []

    map_samples(collect, values)
    return results


def is_vmapped(*values: object) -> bool:
    """Whether any of these stands for several samples."""
    return is_transformed() and len(for_each_sample(len, {str(n): x for n, x in enumerate(values)})) > 1
