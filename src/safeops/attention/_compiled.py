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
from safeops.attention._plan import LayerOptions, Plan


@functools.lru_cache(maxsize=8)
def _plan(code: bytes, device: torch.device) -> Plan:
    """All layers of a call share one plan, and with it the indices on the device."""
    return Plan.decode(code, device)


def _run(q: Tensor, k: Tensor, v: Tensor, code: Tensor, seed: Tensor, backend: str, options: LayerOptions) -> Tensor:
    # The same dropout in the forward and in its recomputation.
    draws = seeded(int(seed), [q.device]) if options.dropout else contextlib.nullcontext()
    with backends.without_autocast(q.device), draws:
        return _plan(code.numpy().tobytes(), q.device).attend(backend, q, k, v, options).out


def attend(plan: Plan, backend: str, q: Tensor, k: Tensor, v: Tensor, options: LayerOptions) -> Tensor:
    dtype = backends.compute_dtype(q.device, q.dtype)
    seed = torch.randint(2**62, (), device="cpu") if options.dropout else plan.code
    out: Tensor = torch.ops.safeops.attention(q.to(dtype), k.to(dtype), v.to(dtype), plan.code, seed, backend, *options)
    return out


if backends.HAS_CUSTOM_OPS:
    _OPTIONS = "str backend, bool causal, float? scale, float dropout, int? window, float? softcap"
    _TENSORS = "Tensor q, Tensor k, Tensor v, Tensor code, Tensor seed"

    @torch.library.custom_op(
        "safeops::attention", mutates_args=(), schema=f"({_TENSORS}, {_OPTIONS}) -> Tensor", **backends.READS_ON_HOST
    )
    def _forward(q: Tensor, k: Tensor, v: Tensor, code: Tensor, seed: Tensor, backend: str, *options: Any) -> Tensor:
        return _run(q, k, v, code, seed, backend, LayerOptions(*options)).contiguous()

    @torch.library.custom_op(
        "safeops::attention_backward",
        mutates_args=(),
        schema=f"(Tensor grad, {_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
        **backends.READS_ON_HOST,
    )
    def _backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, code: Tensor, seed: Tensor, backend: str, *options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        with autograd_inside_operator():  # flash-attn offers its backward only through autograd.
            q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
            dq, dk, dv = torch.autograd.grad(
                _run(q, k, v, code, seed, backend, LayerOptions(*options)), (q, k, v), grad
            )
        return _like(q, dq), _like(k, dk), _like(v, dv)

    def _like(x: Tensor, grad: Tensor | None = None) -> Tensor:
        """A new tensor in the [B, S, H, D] order of the projections, which the fake promises."""
        out = x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)
        return out if grad is None else out.copy_(grad)

    def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.settings = inputs[5:]

    def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * (2 + len(ctx.settings))

    _forward.register_fake(lambda q, *rest: q.new_empty(q.transpose(1, 2).shape))
    _backward.register_fake(lambda grad, q, k, v, *rest: (_like(q), _like(k), _like(v)))
    _forward.register_autograd(_gradients, setup_context=_save)
