"""Attention as one operator, so that `torch.compile` neither breaks a layer at it nor sees the lengths.

The plan goes in as a host tensor of its bytes. The backward recomputes the attention, so that no state
has to outlive the forward.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from safeops._core import backends
from safeops._core.seeding import seeded
from safeops._core.torch_private import autograd_inside_operator
from safeops.attention._dispatch import make_request
from safeops.attention._plan import LayerOptions, Plan


@functools.lru_cache(maxsize=8)
def _plan(code: bytes, device: torch.device) -> Plan:
    """All layers of a call share one plan, and with it the indices on the device."""
    return Plan.decode(code, device)


def _run(q: Tensor, k: Tensor, v: Tensor, code: Tensor, seed: Tensor, backend: str, *rest: Any) -> Tensor:
    """`rest` is the options, and then the sinks if there are any."""
    count = len(LayerOptions._fields)
    options = LayerOptions(*rest[:count])
    # The same dropout in the forward and in its recomputation.
    draws = seeded(int(seed), [q.device]) if options.dropout else contextlib.nullcontext()
    with backends.without_autocast(q.device), draws:
        return _plan(code.numpy().tobytes(), q.device).attend(backend, q, k, v, options, *rest[count:])[0]


def attend(
    plan: Plan, backend: str, q: Tensor, k: Tensor, v: Tensor, options: LayerOptions, sinks: Tensor | None = None
) -> Tensor:
    """`Plan.attend` for a compiled layer, if the plan `is_compilable`. A prepared decode step needs no operator."""
    if plan.decode_step is not None:
        causal, scale, dropout, window, softcap, _ = options
        request = make_request(
            q, None, None, causal=causal, scale=scale, dropout=dropout, window=window, softcap=softcap
        )
        return plan.decode_step.attend(q, k, v, request, sinks)
    q, k, v = (x.to(backends.compute_dtype(q.device, q.dtype)) for x in (q, k, v))
    seed = torch.randint(2**62, (), device="cpu") if options.dropout else plan.code
    out: Tensor = torch.ops.safeops.attention(q, k, v, plan.code, seed, backend, *options, sinks)
    return out


if backends.HAS_CUSTOM_OPS:
    _ARGUMENTS = (
        "Tensor q, Tensor k, Tensor v, Tensor code, Tensor seed, str backend, "
        "bool causal, float? scale, float dropout, int? window, float? softcap, str? model_kernel, Tensor? sinks=None"
    )
    _SINKS = _ARGUMENTS.count(",")
    """Their place, which is the last. The dispatcher leaves them out if they are None."""

    @torch.library.custom_op(
        "safeops::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor", **backends.READS_ON_HOST
    )
    def _forward(*arguments: Any) -> Tensor:
        return _run(*arguments).contiguous()

    @torch.library.custom_op(
        "safeops::attention_backward",
        mutates_args=(),
        schema=f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]",
        **backends.READS_ON_HOST,
    )
    def _backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
        """The gradients of q, k, v and, if there are any, the sinks."""
        with autograd_inside_operator():  # flash-attn offers its backward only through autograd.
            q, k, v, *sinks = leaves = [x.detach().requires_grad_() for x in _differentiable(arguments)]
            out = _run(q, k, v, *arguments[3:_SINKS], *sinks)
            grads = torch.autograd.grad(out, leaves, grad)
        return [_like(x).copy_(gradient) for x, gradient in zip(leaves, grads, strict=True)]

    def _differentiable(arguments: tuple[Any, ...]) -> list[Tensor]:
        return [x for x in (*arguments[:3], *arguments[_SINKS:]) if x is not None]

    def _like(x: Tensor) -> Tensor:
        """A new tensor, with heads in the [B, S, H, D] order of the projections, which the fake promises."""
        return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) if x.ndim == 4 else x.new_empty(x.shape)

    def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5], inputs[_SINKS])
        ctx.settings = inputs[5:_SINKS]

    def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, sinks = ctx.saved_tensors
        grads = _backward(grad, *tensors, *ctx.settings, sinks)
        return *grads[:3], *[None] * (_SINKS - 3), *grads[3:]

    _forward.register_fake(lambda q, k, v, *rest: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
    _backward.register_fake(lambda grad, *arguments: [_like(x) for x in _differentiable(arguments)])
    _forward.register_autograd(_gradients, setup_context=_save)
