"""Stand-ins for the fused kernels under `scaled_dot_product_attention`. Each counts as one launch."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, SDPBackend

from tools.simcuda import _counts, _native, _sdpa_choice
from tools.simcuda._attention import Attention
from tools.simcuda._operators import aten, on_host, register

_BACKENDS = ("cudnn", "flash", "efficient")

_library = torch.library.Library("simcuda", "FRAGMENT")


def _count(backend: str, q: Tensor, k: Tensor, mask: Tensor | None, dropout: float, is_causal: bool) -> None:
    layouts = tuple(None if x is None else (tuple(x.shape), x.stride()) for x in (q, k, mask))
    _counts.count_sdpa(backend, (*layouts, q.dtype, dropout, is_causal))


def _choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    for_a_call: bool = False,
) -> int:
    with torch._C.DisableTorchFunction():
        backend = _sdpa_choice.choose(SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))
        # The math back end is ordinary operators, so it has no kernel to count it. A tracer's call does not run.
        if for_a_call and backend == SDPBackend.MATH and not torch._C._dispatch_keys(query).has("Python"):
            _count("math", query, key, attn_mask, dropout_p, is_causal)
    return backend.value


def _named(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> types.SimpleNamespace:
    """The three back ends order their arguments differently, and name them alike."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return types.SimpleNamespace(**{"attn_bias": None, **defaults, **dict(zip(defaults, args, strict=False)), **kwargs})


def _empty_results(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Results with the real kernel's shapes and strides, which torch's meta kernel knows."""

    def empty_on(device: torch.device | str, x: Any) -> Any:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if isinstance(x, Tensor) else x

    return [empty_on(args[0].device, x) for x in op(*(empty_on("meta", x) for x in args), **kwargs)]


def _attention(call: types.SimpleNamespace, seed: int) -> Attention:
    queries, keys = call.query.shape[2], call.key.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril() if call.is_causal else None
    return Attention(scale=call.scale, bias=on_host(call.attn_bias), visible=visible, dropout=call.dropout_p, seed=seed)


def _forward(backend: str, op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call, results = _named(op, args, kwargs), _empty_results(op, args, kwargs)
    _count(backend, call.query, call.key, call.attn_bias, call.dropout_p, call.is_causal)
    _counts.count("op sdpa")
    seed = int(torch.randint(2**62, ())) if call.dropout_p else 0
    on_host(results[0]).copy_(_attention(call, seed).forward(*map(on_host, (call.query, call.key, call.value))))
    # Autograd hands this result to the backward kernel, which draws the same dropout from it.
    names = [result.name for result in op._schema.returns]
    on_host(results[names.index("rng_state" if backend == "flash" else "philox_seed")]).fill_(seed)
    return tuple(results)


def _backward(op: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call, results = _named(op, args, kwargs), _empty_results(op, args, kwargs)
    _counts.count("op sdpa backward")
    attention = _attention(call, seed=on_host(call.philox_seed).flatten()[0].item())
    grads = attention.backward(*map(on_host, (args[0], call.query, call.key, call.value)))
    for result, grad in zip(results, grads, strict=False):
        if result is not None:
            on_host(result).copy_(grad.sum_to_size(result.shape))
    return tuple(results)


def _register(name: str, stand_in: Callable[..., Any]) -> None:
    register(name, functools.partial(stand_in, getattr(torch.ops.aten, name).default))


def install() -> None:
    for backend in _BACKENDS:
        _register(f"_scaled_dot_product_{backend}_attention", functools.partial(_forward, backend))
        _register(f"_scaled_dot_product_{backend}_attention_backward", _backward)

    # The same question comes from torch._fused_sdp_choice, and through native/sdpa.cpp from a call of attention.
    aten.impl("_fused_sdp_choice", _choose, "CUDA")
    schema = str(torch.ops.aten._fused_sdp_choice.default._schema)
    _library.define(schema.replace("aten::_fused_sdp_choice", "choose_sdpa"))
    _library.impl("choose_sdpa", functools.partial(_choose, for_a_call=True), "CUDA")
    _native.library().simcuda_install_sdpa_choice()

    torch._C._can_use_cudnn_attention = _sdpa_choice.can_use_cudnn
    torch._C._can_use_flash_attention = _sdpa_choice.can_use_flash
    torch._C._can_use_mem_efficient_attention = _sdpa_choice.can_use_efficient
    torch.backends.cuda.is_flash_attention_available = lambda: True
