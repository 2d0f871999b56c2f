"""A float32 matmul that Numba kernels can call, which BLAS is not without SciPy.

A strip of 6 rows by one panel of 16 columns fills AVX2's registers. Weights are packed into panels once for
a whole series, where BLAS would pack them anew at every step.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from safeops_kernels._numba import Array, njit

PANEL = 16
_DEPTH, _BLOCK_BYTES = 256, 2**17  # A strip stays in the first-level cache, and a block of panels in the second.


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _strip(typing: Any, rows: Any, depth: Any, a: Any, a_row: Any, a_step: Any, b: Any, c: Any, c_row: Any) -> Any:
    """c[rows, PANEL] += a[rows, depth] @ b[depth, PANEL], given addresses and strides in bytes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, depth, a, a_row, a_step, b, c, c_row = args
        vector, lanes = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(ir.IntType(32), PANEL)
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{PANEL}f32"
        )

        def at(base: Any, index: Any, stride: Any) -> Any:
            return builder.add(base, builder.mul(index, stride))

        def pointer(address: Any, kind: Any) -> Any:
            return builder.inttoptr(address, kind.as_pointer())

        numbers = [depth.type(row) for row in range(rows.literal_value)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in numbers]
        with cgutils.for_range(builder, depth) as loop:
            column = builder.load(pointer(at(b, loop.index, depth.type(4 * PANEL)), vector), align=4)
            for row, total in zip(numbers, sums, strict=True):
                value = builder.load(pointer(at(at(a, row, a_row), loop.index, a_step), ir.FloatType()))
                first = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
                spread = builder.shuffle_vector(first, first, ir.Constant(lanes, None))
                builder.store(builder.call(fma, (spread, column, builder.load(total))), total)
        for row, total in zip(numbers, sums, strict=True):
            target = pointer(at(c, row, c_row), vector)
            builder.store(builder.fadd(builder.load(target, align=4), builder.load(total)), target, align=4)

    return (numba.void(rows, *[numba.intp] * 7), generate) if hasattr(rows, "literal_value") else None


@njit()
def new_panels(depth: int, columns: int) -> Array:
    """Room for a [depth, columns] right operand, aligned to a cache line."""
    room = np.empty(depth * columns + PANEL, np.float32)
    start = -(np.intp(room.ctypes.data) // 4) % PANEL
    return room[start : start + depth * columns].reshape(columns // PANEL, depth, PANEL)


@njit()
def pack(b: Array, panels: Array) -> Array:
    """Copy a dense matrix into the first rows of `panels`."""
    for k in range(len(b)):
        for p in range(len(panels)):
            for n in range(PANEL):
                panels[p, k, n] = b[k, np.uintp(p * PANEL + n)]
    return panels


@njit()
def add_product(c: Array, a: Array, panels: Array) -> None:
    """c += a @ b, for `a` with any strides and `c` with dense rows."""
    (rows, depth), (a_row, a_step), c_row = a.shape, a.strides, c.strides[0]
    if len(c) != rows or c.shape[1] != len(panels) * PANEL or depth > panels.shape[1] or c.strides[1] != 4:
        raise ValueError("The operands do not fit each other.")
    for k in range(0, depth, _DEPTH):
        deep = min(depth - k, _DEPTH)
        block = _BLOCK_BYTES // (4 * PANEL * deep)
        for first in range(0, len(panels), block):
            row = 0
            while row < rows:
                height = 6 if rows - row >= 6 and rows - row != 8 else 4 if rows - row >= 4 else 1
                left = np.intp(a.ctypes.data) + row * a_row + k * a_step
                for p in range(first, min(first + block, len(panels))):
                    right = np.intp(panels.ctypes.data) + p * panels.strides[0] + 4 * PANEL * k
                    out = np.intp(c.ctypes.data) + row * c_row + 4 * PANEL * p
                    if height == 6:
                        _strip(6, deep, left, a_row, a_step, right, out, c_row)
                    elif height == 4:
                        _strip(4, deep, left, a_row, a_step, right, out, c_row)
                    else:
                        _strip(1, deep, left, a_row, a_step, right, out, c_row)
                row += height
