"""The LSTM layer as a torch operator, with its backward. It trusts its float32 tensors to fit, in widths of 16s."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops_kernels import _launch, _threads
from safeops_kernels.lstm import _cpu, _matmul


def _arrays(*tensors: Tensor) -> list[Any]:
    return [x.detach().contiguous().numpy() for x in tensors]


def _panels(matrix: Tensor) -> Any:
    return _matmul.pack(*_arrays(matrix), _matmul.new_panels(*matrix.shape))


def _shares(rows: int) -> list[list[tuple[int, int]]]:
    """For each thread, its blocks of rows: enough to pay for reading the weights, few enough to stay in cache."""
    workers = max(min(torch.get_num_threads(), rows // 6), 1)
    each = -(-rows // (128 * workers))
    blocks = list(itertools.pairwise(rows * n // (workers * each) for n in range(workers * each + 1)))
    return [blocks[n * each : (n + 1) * each] for n in range(workers)]


@torch.library.custom_op("safeops::lstm", mutates_args=())
def lstm(
    x: Tensor, w_x: Tensor, w_h: Tensor, bias: Tensor, h0: Tensor, c0: Tensor, last_steps: int, for_backward: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """[T, rows, F] to the outputs of the last steps and the final cell, and then what the backward reads."""
    steps, kept = len(x), len(x) if for_backward else 1
    h, c = (_launch.allocate(x, n, *h0.shape) for n in (steps, kept))
    gates = _launch.allocate(x, kept, len(h0), len(bias))
    arguments = *_arrays(x), _panels(w_x.T), _panels(w_h.T), *_arrays(bias, h0, c0, h, c, gates)
    _threads.run(lambda share: [_cpu.forward(*block, *arguments) for block in share], _shares(len(h0)))
    shown, hidden = (h, h.new_empty(0)) if last_steps == steps else (h[-last_steps:].clone(), h)
    return shown, c[-1].clone(), hidden, c, gates


@lstm.register_fake
def _fake(
    x: Tensor, w_x: Tensor, w_h: Tensor, bias: Tensor, h0: Tensor, c0: Tensor, last_steps: int, for_backward: bool
) -> Any:
    steps, kept = x.shape[0], x.shape[0] if for_backward else 1
    hidden = x.new_empty(0) if last_steps == steps else x.new_empty(steps, *h0.shape)
    gates = x.new_empty(kept, h0.shape[0], bias.shape[0])
    return x.new_empty(last_steps, *h0.shape), x.new_empty(h0.shape), hidden, x.new_empty(kept, *h0.shape), gates


@torch.library.custom_op("safeops::lstm_backward", mutates_args=())
def _lstm_backward(grad: Tensor, cell_grad: Tensor, inputs: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
    x, w_x, w_h, bias, h0, c0 = inputs
    by_row = _launch.allocate(x, *x.shape), h0.new_zeros(h0.shape), cell_grad.new_empty(h0.shape).copy_(cell_grad)
    arguments = *_arrays(x), _panels(w_x), _panels(w_h), *_arrays(h0, c0, *saved, grad, *by_row)

    def work(share: list[tuple[int, int]]) -> list[Any]:
        sums = [np.zeros(like.shape, np.float32) for like in (w_x, w_h, bias)]
        for block in share:
            _cpu.backward(*block, *arguments, *sums)
        return sums

    totals = (torch.from_numpy(sum(parts)) for parts in zip(*_threads.run(work, _shares(len(h0))), strict=True))
    return [by_row[0], *totals, *by_row[1:]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    shown, _, hidden, c, gates = output
    ctx.mark_non_differentiable(hidden, c, gates)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], hidden if hidden.numel() else shown, c, gates)


def _backward(ctx: Any, grad: Tensor | None, cell_grad: Tensor | None, *unused: None) -> tuple[Any, ...]:
    *inputs, h, c, gates = ctx.saved_tensors
    if len(c) < len(h):  # A graph that was traced without gradients keeps `for_backward=False`.
        with torch.no_grad():
            h, _, _, c, gates = lstm(*inputs, len(h), True)
    grad, cell_grad = h[:0] if grad is None else grad, torch.zeros_like(c[0]) if cell_grad is None else cell_grad
    return *_lstm_backward(grad, cell_grad, inputs, [h, c, gates]), None, None


_lstm_backward.register_fake(lambda grad, cell_grad, inputs, saved: [like.new_empty(like.shape) for like in inputs])
_lstm_backward.register_autograd(_launch.no_second_derivative)
lstm.register_autograd(_backward, setup_context=_save)
