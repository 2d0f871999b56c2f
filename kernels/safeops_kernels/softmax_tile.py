"""The softmax work on one tile of logits: running sums on the way forward, the gradient on the way back."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import _launch
from safeops_kernels._operator import operator


@triton.jit  # type: ignore[untyped-decorator]
def _tanh(x: tl.tensor) -> Any:
    # The series serves near 0, where the quotient cancels. Unlike libdevice, this also runs interpreted.
    e, square = tl.exp(-2 * tl.abs(x)), x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


# fmt: off
@triton.jit(do_not_specialize=["first", "state_stride"])  # type: ignore[untyped-decorator]
def _softmax_tile(
    logits: tl.tensor, out: tl.tensor, target: tl.tensor, smoothing: tl.tensor, state: tl.tensor,
    width: tl.tensor, stride: tl.tensor, state_stride: tl.tensor, first: tl.tensor, softcap: tl.tensor,
    BLOCK: tl.constexpr, SMOOTHED: tl.constexpr, CAPPED: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:
    # fmt: on
    row = tl.program_id(0).to(tl.int64)
    target_column = tl.load(target + row) - first
    state += row * state_stride
    # Forward: peak, sum of exponentials, target logit, smoothed logit. Backward: peak and three factors.
    peak, a, b, c = tl.load(state), tl.load(state + 1), tl.load(state + 2), tl.load(state + 3)
    block = 0
    while block * BLOCK < width:
        column = block * BLOCK + tl.arange(0, BLOCK)
        inside = column < width
        z = tl.load(logits + row * stride + column, mask=inside, other=0.0).to(tl.float32)
        if CAPPED:
            squashed = _tanh(z / softcap)
            z = softcap * squashed
        if SMOOTHED:
            share = tl.load(smoothing + column, mask=inside, other=0.0)
        if BACKWARD:
            grad = a * tl.exp(z - peak) - tl.where(column == target_column, b, 0.0)
            if SMOOTHED:
                grad -= c * share
            if CAPPED:
                grad *= 1 - squashed * squashed
            tl.store(out + row * width + column, grad, mask=inside)
        else:
            b += tl.sum(tl.where(column == target_column, z, 0.0))
            if SMOOTHED:
                c += tl.sum(share * z)
            z = tl.where(inside, z, -float("inf"))
            higher = tl.maximum(peak, tl.max(z))
            a = a * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher))
            peak = higher
        block += 1
    if not BACKWARD:
        tl.debug_barrier()  # Every warp has read the old state.
        tl.store(state, peak)
        tl.store(state + 1, a)
        tl.store(state + 2, b)
        tl.store(state + 3, c)


def _run(
    logits: Tensor,
    out: Tensor | None,
    target: Tensor,
    smoothing: Tensor | None,
    state: Tensor,
    first: int,
    softcap: float,
) -> None:
    logits = _launch.unit_stride(logits)
    _launch.launch(
        _softmax_tile,
        len(logits),
        logits.device,
        *(logits, logits if out is None else out, target, state if smoothing is None else smoothing, state),
        *(logits.shape[1], logits.stride(0), state.stride(0), first, float(softcap)),
        BLOCK=16 * _launch.THREADS,
        SMOOTHED=smoothing is not None,
        CAPPED=softcap > 0,
        BACKWARD=out is not None,
    )


@operator("safeops::softmax_tile_sums", mutates_args=("sums",))
def accumulate(
    logits: Tensor, target: Tensor, smoothing: Tensor | None, sums: Tensor, first: int, softcap: float
) -> None:
    """Add [T, W] logits, for the classes from `first` on, to each row's [T, 4] float32 running sums."""
    _run(logits, None, target, smoothing, sums, first, softcap)


@operator("safeops::softmax_tile_gradient")
def gradient(
    logits: Tensor, target: Tensor, smoothing: Tensor | None, factors: Tensor, first: int, softcap: float
) -> Tensor:
    """The gradient of those logits, from each row's peak and its factors on softmax, target and smoothing."""
    out = _launch.allocate(logits, *logits.shape)
    _run(logits, out, target, smoothing, factors, first, softcap)
    return out


@operator("safeops::softmax_tile_gradient_", mutates_args=("logits",))
def gradient_(
    logits: Tensor, target: Tensor, smoothing: Tensor | None, factors: Tensor, first: int, softcap: float
) -> None:
    """The same in place of the logits, which must be contiguous."""
    _run(logits, logits.view(-1), target, smoothing, factors, first, softcap)


@gradient.register_fake
def _fake(
    logits: Tensor, target: Tensor, smoothing: Tensor | None, factors: Tensor, first: int, softcap: float
) -> Tensor:
    return logits.new_empty(logits.shape)
