"""The Numba kernels. Each call takes one block of rows through every step, so threads never wait for each other."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from safeops_kernels._numba import Array, njit
from safeops_kernels.lstm._matmul import PANEL, add_product, new_panels, pack

_ONE, _TWO, _LIMIT, _TINY = np.float32(1), np.float32(2), np.float32(87), np.float32(1e-30)
_ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's lowest bits.
_LOG2_E, _LN2_HIGH, _LN2_LOW = np.float32(1 / np.log(2)), np.float32(355 / 512), np.float32(np.log(2) - 355 / 512)
_C2, _C3, _C4, _C5, _C6, _C7 = (np.float32(1 / n) for n in (2, 6, 24, 120, 720, 5040))


@intrinsic  # type: ignore[untyped-decorator]
def _two_to_the(typing: Any, rounded: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        exponent = builder.add(builder.bitcast(args[0], int32), int32(127))
        return builder.bitcast(builder.shl(exponent, int32(23)), ir.FloatType())

    return numba.float32(numba.float32), generate


@njit(forceinline=True)
def _expm1(x: Any) -> Any:
    """Unlike the C library's, it vectorises. NaN passes through."""
    x = _LIMIT if x > _LIMIT else x
    x = -_LIMIT if x < -_LIMIT else x
    rounded = x * _LOG2_E + _ROUNDER
    n, scale = rounded - _ROUNDER, _two_to_the(rounded)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return scale * (r + r * r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * (_C6 + r * _C7)))))) + (scale - _ONE)


@njit(forceinline=True)
def _tanh(x: Any) -> Any:
    grown = _expm1(_TWO * x)
    return grown / (grown + _TWO)


@njit(forceinline=True)
def _flushed(x: Any) -> Any:
    """A gradient that fades over the steps would turn subnormal, which slows a processor several times."""
    return np.float32(0) if abs(x) < _TINY else x


# fmt: off
@njit()
def forward(
    low: int, high: int, x: Array, w_x: Array, w_h: Array, bias: Array, h0: Array, c0: Array, h: Array, c: Array,
    gates: Array,
) -> None:
    # fmt: on
    """Fill `h`, and `c` and `gates`, which may hold only the latest step. The weights are panels."""
    size = h.shape[2]
    for t in range(len(x)):
        now, before = t % len(c), (t - 1) % len(c)
        own, cell = gates[now, low:high], c0 if t == 0 else c[before]
        for r in range(high - low):
            for n in range(4 * size):
                own[r, n] = bias[n]
        add_product(own, x[t, low:high], w_x)
        add_product(own, (h0 if t == 0 else h[t - 1])[low:high], w_h)
        for r in range(low, high):
            z = gates[now, r].reshape(4, size)
            for gate in (0, 1, 3):
                for n in range(size):
                    z[gate, n] = _ONE / (_TWO + _expm1(-z[gate, n]))
            for n in range(size):
                z[2, n] = _tanh(z[2, n])
            for n in range(size):
                c[now, r, n] = z[1, n] * cell[r, n] + z[0, n] * z[2, n]
            for n in range(size):
                h[t, r, n] = z[3, n] * _tanh(c[now, r, n])


# fmt: off
@njit()
def backward(
    low: int, high: int, x: Array, w_x: Array, w_h: Array, h0: Array, c0: Array, h: Array, c: Array, gates: Array,
    grad: Array, x_grad: Array, h_grad: Array, c_grad: Array, w_x_grad: Array, w_h_grad: Array, bias_grad: Array,
) -> None:
    # fmt: on
    """`grad` covers the last steps. The state's gradients go from its end to its start; the weights' are added."""
    rows, size, unseen = high - low, h.shape[2], len(x) - len(grad)
    # The spare columns keep a strip's rows out of one cache set.
    room, squashed = np.empty((rows, 4 * size + PANEL), np.float32), np.empty(size, np.float32)
    pushed, own_bias = room[:, : 4 * size], np.empty(4 * size, np.float32)
    x_panels, h_panels = new_panels(rows, x.shape[2]), new_panels(rows, size)
    for t in range(len(x) - 1, -1, -1):
        cell = c0 if t == 0 else c[t - 1]
        own_bias[:] = 0
        for r in range(low, high):
            z, dz = gates[t, r].reshape(4, size), room[r - low, : 4 * size].reshape(4, size)
            dh, dc = h_grad[r], c_grad[r]
            if t >= unseen:
                for n in range(size):
                    dh[n] += grad[t - unseen, r, n]
            for n in range(size):
                squashed[n] = _tanh(c[t, r, n])
            for n in range(size):
                dz[3, n] = _flushed(dh[n] * squashed[n] * z[3, n] * (_ONE - z[3, n]))
            for n in range(size):
                dc[n] = _flushed(dc[n] + dh[n] * z[3, n] * (_ONE - squashed[n] * squashed[n]))
            for n in range(size):
                dz[0, n] = _flushed(dc[n] * z[2, n] * z[0, n] * (_ONE - z[0, n]))
            for n in range(size):
                dz[1, n] = _flushed(dc[n] * cell[r, n] * z[1, n] * (_ONE - z[1, n]))
            for n in range(size):
                dz[2, n] = _flushed(dc[n] * z[0, n] * (_ONE - z[2, n] * z[2, n]))
            for n in range(size):
                dc[n] *= z[1, n]
            for n in range(4 * size):
                own_bias[n] += room[r - low, n]
            dh[:], x_grad[t, r] = 0, 0
        bias_grad += own_bias
        add_product(x_grad[t, low:high], pushed, w_x)
        add_product(h_grad[low:high], pushed, w_h)
        add_product(w_x_grad, pushed.T, pack(x[t, low:high], x_panels))
        add_product(w_h_grad, pushed.T, pack((h0 if t == 0 else h[t - 1])[low:high], h_panels))
