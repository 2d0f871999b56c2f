"""Running the encoder's `nn.LSTM`: its own forward, or our CPU kernel on its weights."""

import torch
from torch import Tensor, nn

from safeops._core import backends
from safeops._core.backends import Backend

State = tuple[Tensor, Tensor]


@backends.while_tracing
def _cpu_suits_kernel() -> bool:
    """The CPUs on which the kernel was measured. It is shaped for AVX2."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability == "AVX2" or (capability == "AVX512" and backends.has_amd_cpu())


def _weights(lstm: nn.LSTM, layer: int) -> list[Tensor]:
    return [getattr(lstm, f"{name}_l{layer}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def _is_plain(lstm: nn.LSTM) -> bool:
    """Whether a call would run torch's own one-way LSTM, and nothing else."""
    if type(lstm) is not nn.LSTM or "forward" in lstm.__dict__:
        return False
    for kind in ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"):
        if getattr(lstm, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}"):
            return False
    return lstm.bias and not (lstm.bidirectional or lstm.proj_size or lstm.dropout or lstm.batch_first)


def _fits(lstm: nn.LSTM) -> bool:
    """The kernel indexes with these sizes unchecked."""
    width, size = lstm.input_size, lstm.hidden_size
    for layer in range(lstm.num_layers):
        shapes = (4 * size, size if layer else width), (4 * size, size), (4 * size,), (4 * size,)
        for own, shape in zip(_weights(lstm, layer), shapes, strict=True):
            is_readable = type(own) in (Tensor, nn.Parameter) and own.is_cpu and own.dtype == torch.float32
            if not is_readable or own.shape != shape:
                return False
    return width % 16 == size % 16 == 0


def uses_kernel(lstm: nn.LSTM, x: Tensor, backend: Backend) -> bool:
    """Whether the kernel gives what a call of `lstm` would on features made from `x`, and sooner."""
    is_float32 = backends.compute_dtype(x.device, x.dtype) == torch.float32
    if not (x.is_cpu and is_float32 and _is_plain(lstm) and _fits(lstm)):
        return False
    return backends.use_kernel(backend, x.device, has_cpu_kernel=True) and (backend == "kernel" or _cpu_suits_kernel())


def by_kernel(lstm: nn.LSTM, x: Tensor, state: State | None, last_steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """[T, rows, F] to the outputs of the last steps, and the final hidden and cell state."""
    from safeops_kernels.lstm.op import lstm as kernel

    if x.shape[2] != lstm.input_size or x.dtype != torch.float32:  # For torch to refuse.
        return by_module(lstm, x, state, last_steps)
    ends = []
    for layer in range(lstm.num_layers):
        w_x, w_h, b_x, b_h = _weights(lstm, layer)
        start = [x.new_zeros(x.shape[1], lstm.hidden_size)] * 2 if state is None else [part[layer] for part in state]
        inputs = x, w_x, w_h, b_x + b_h, *start
        shown = last_steps if layer == lstm.num_layers - 1 else x.shape[0]
        x, cell, *_ = kernel(*inputs, shown, torch.is_grad_enabled() and any(own.requires_grad for own in inputs))
        ends.append((x[-1], cell))
    return x, torch.stack([end[0] for end in ends]), torch.stack([end[1] for end in ends])


def by_module(lstm: nn.LSTM, x: Tensor, state: State | None, last_steps: int) -> tuple[Tensor, Tensor, Tensor]:
    if x.is_cpu and not backends.HAS_CUSTOM_OPS and torch.is_autocast_cpu_enabled():
        # Before 2.4 torch hands a bfloat16 LSTM to oneDNN even on a processor that cannot run one.
        with torch.autocast("cpu", enabled=False):
            dtype = next(lstm.parameters()).dtype
            return by_module(lstm, x.to(dtype), state and (state[0].to(dtype), state[1].to(dtype)), last_steps)
    sequence, (hidden, cell) = lstm(x, state)
    return sequence if last_steps == len(x) else sequence[-last_steps:], hidden, cell
