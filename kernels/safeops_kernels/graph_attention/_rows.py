"""Vector loops over a row of channels, for the Numba kernels.

A head has only a few vectors' worth of channels. LLVM's own loops would spend longer on their alias checks and
remainders than on that work.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

_WIDTHS = (16, 4, 1)
_INT32 = ir.IntType(32)
_FLAGS = ("contract",)


@intrinsic  # type: ignore[untyped-decorator]
def at(typing: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[index]`, with zeros for the axes that `index` leaves out. A view would count references."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        places = [context.cast(builder, value, kind, numba.intp) for value, kind in given]
        places += [context.get_constant(numba.intp, 0)] * (array.ndim - len(places))
        return cgutils.get_item_pointer(
            context, builder, array, context.make_array(array)(context, builder, args[0]), places
        )

    return numba.types.CPointer(array.dtype)(array, index), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, row: Any, offset: Any) -> Any:
    """Ask for the cache line that lies `offset` bytes into `row`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        address = builder.gep(builder.bitcast(args[0], cgutils.voidptr_t), [args[1]])
        builder.call(function, (address, _INT32(0), _INT32(3), _INT32(1)))  # For reading data, into every level.

    return numba.void(row, numba.intp), generate


class _Lanes:
    """A vector whose operators emit LLVM. One that was loaded from a row can be stored back."""

    def __init__(self, builder: Any, value: Any, pointer: Any = None) -> None:
        self.builder, self.value, self.pointer = builder, value, pointer

    def __add__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fadd(self.value, other.value, flags=_FLAGS))

    def __sub__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fsub(self.value, other.value, flags=_FLAGS))

    def __mul__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fmul(self.value, other.value, flags=_FLAGS))

    def if_positive(self, then: "_Lanes", otherwise: "_Lanes") -> "_Lanes":
        is_positive = self.builder.fcmp_ordered(">", self.value, ir.Constant(self.value.type, None))
        return _Lanes(self.builder, self.builder.select(is_positive, then.value, otherwise.value))

    def constant(self, number: float) -> "_Lanes":
        return _Lanes(self.builder, ir.Constant(self.value.type, [float(number)] * self.value.type.count))

    def store(self, other: "_Lanes") -> None:
        self.builder.store(other.value, self.pointer, align=1)


def _lanes(builder: Any, argument: Any, vector: Any, start: Any) -> _Lanes:
    """A row's channels from `start`, or a number in every lane."""
    if isinstance(argument.type, ir.PointerType):
        pointer = builder.bitcast(builder.gep(argument, [start]), vector.as_pointer())
        return _Lanes(builder, builder.load(pointer, align=1), pointer)
    first = builder.insert_element(ir.Constant(vector, None), argument, _INT32(0))
    return _Lanes(builder, builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, vector.count), None)))


def _sum(builder: Any, value: Any) -> Any:
    while (half := value.type.count // 2) > 0:
        halves = (ir.Constant(ir.VectorType(_INT32, half), list(range(n, n + half))) for n in (0, half))
        value = builder.fadd(*(builder.shuffle_vector(value, value, lanes) for lanes in halves))
    return builder.extract_element(value, _INT32(0))


def _exp(x: _Lanes) -> _Lanes:
    """For x <= 0, or NaN. The C library would take a call for each lane."""
    builder, vector = x.builder, x.value.type
    if vector.element != ir.FloatType():
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector]), f"llvm.exp.v{vector.count}f64"
        )
        return _Lanes(builder, builder.call(function, [x.value]))
    # x = n log(2) + r. Adding `rounder` leaves n + 127, the exponent of 2^n, in a float's lowest bits.
    rounder = x.constant(1.5 * 2**23 + 127)
    rounded = x * x.constant(1 / math.log(2)) + rounder
    n = rounded - rounder
    r, series = x - n * x.constant(355 / 512) - n * x.constant(math.log(2) - 355 / 512), x.constant(1 / 5040)
    for power in range(6, -1, -1):
        series = series * r + x.constant(1 / math.factorial(power))
    integers = ir.VectorType(_INT32, vector.count)
    exponent = builder.shl(builder.bitcast(rounded.value, integers), ir.Constant(integers, [23] * vector.count))
    return (x.constant(-87) - x).if_positive(x.constant(0), series * _Lanes(builder, builder.bitcast(exponent, vector)))


def _over_channels(step: Callable[..., _Lanes | None]) -> Any:
    """Makes `f(size, arguments)`, which runs `step` along rows of `size` and sums what it returns.

    The arguments are a row and then more rows or numbers, all of one dtype. Rows that are written overlap no other.
    """

    def typed(typing: Any, size: Any, arguments: Any) -> Any:
        dtype = arguments[0].dtype

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scalar, index, given = context.get_value_type(dtype), args[0].type, cgutils.unpack_tuple(builder, args[1])
            total, start = cgutils.alloca_once_value(builder, scalar(0)), index(0)
            for width in _WIDTHS:
                vector, stop = ir.VectorType(scalar, width), builder.and_(args[0], index(-width))
                with builder.if_then(builder.icmp_signed("<", start, stop)):
                    sums = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
                    with cgutils.for_range_slice(builder, start, stop, index(width)) as (channel, _):
                        if term := step(*(_lanes(builder, operand, vector, channel) for operand in given)):
                            builder.store((_Lanes(builder, builder.load(sums)) + term).value, sums)
                    builder.store(builder.fadd(builder.load(total), _sum(builder, builder.load(sums))), total)
                start = stop
            return builder.load(total)

        return (
            (dtype(numba.intp, arguments), generate)
            if all(getattr(operand, "dtype", operand) == dtype for operand in arguments)
            else None
        )

    return intrinsic(typed)


@_over_channels
def fill(out: _Lanes, value: _Lanes) -> None:
    """From a number, or from another row."""
    out.store(value)


@_over_channels
def multiply(out: _Lanes, factor: _Lanes) -> None:
    out.store(out * factor)


@_over_channels
def exponentiate(scores: _Lanes, peak: _Lanes, total: _Lanes) -> None:
    """Turns the scores into weights, and adds those to `total`."""
    weights = _exp(scores - peak)
    scores.store(weights)
    total.store(total + weights)


@_over_channels
def add_scaled(out: _Lanes, x: _Lanes, factor: _Lanes) -> None:
    out.store(out + factor * x)


@_over_channels
def add_scaled_backward(grad: _Lanes, x: _Lanes, factor: _Lanes, x_grad: _Lanes) -> _Lanes:
    """Adds to `x_grad`, and returns the factor's gradient."""
    x_grad.store(x_grad + factor * grad)
    return grad * x


@_over_channels
def dot(a: _Lanes, b: _Lanes) -> _Lanes:
    return a * b


@_over_channels
def two_dots(a: _Lanes, b: _Lanes, c: _Lanes, d: _Lanes) -> _Lanes:
    return a * b + c * d


@_over_channels
def dot_backward(a: _Lanes, b: _Lanes, grad: _Lanes, a_grad: _Lanes, b_grad: _Lanes) -> None:
    """Adds to the last two."""
    a_grad.store(a_grad + grad * b)
    b_grad.store(b_grad + grad * a)


@_over_channels
def gatv2(src: _Lanes, dst: _Lanes, att: _Lanes, slope: _Lanes) -> _Lanes:
    z = src + dst
    return att * z.if_positive(z, slope * z)


# fmt: off
@_over_channels
def gatv2_backward(
    src: _Lanes, dst: _Lanes, att: _Lanes, slope: _Lanes, grad: _Lanes, src_grad: _Lanes, dst_grad: _Lanes,
    att_grad: _Lanes,
) -> None:
    # fmt: on
    """Adds to the last three."""
    z = src + dst
    through = z.if_positive(grad, slope * grad)
    att_grad.store(att_grad + through * z)
    src_grad.store(src_grad + through * att)
    dst_grad.store(dst_grad + through * att)
