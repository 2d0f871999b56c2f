"""Small kernels that between them use most of what Triton emits, and some that are wrong on purpose."""

import triton
import triton.language as tl


@triton.jit
def copy(source, out, offset, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + offset + at))


@triton.jit(do_not_specialize=["offset"])
def copy_claiming_alignment(source, out, offset, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + tl.multiple_of(offset + at, 16)))


@triton.jit
def reverse_in_place(x, BLOCK: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + BLOCK - 1 - at, values)


@triton.jit
def number_programs(out):
    place = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.store(out + place, place)


@triton.jit
def loop(steps, out):
    value = 1.0
    for _ in range(tl.load(steps + tl.program_id(0))):
        value = tl.sqrt(value + 2)
    tl.store(out + tl.program_id(0), value)


@triton.jit
def convert(source, out, BLOCK: tl.constexpr, ROUNDING: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@triton.jit
def store_rows(out, rows, BLOCK: tl.constexpr):
    for n in tl.static_range(len(rows)):
        tl.store(out + n * BLOCK + tl.arange(0, BLOCK), rows[n])


@triton.jit
def arithmetic(left, right, out, BLOCK: tl.constexpr):
    x, y = tl.load(left + tl.arange(0, BLOCK)), tl.load(right + tl.arange(0, BLOCK))
    rows = (x + y, x - y, x * y, -x, tl.abs(x), tl.minimum(x, y), tl.maximum(x, y), tl.where(x < y, x, 1), x != y)
    store_rows(out, rows, BLOCK)


@triton.jit
def integer_functions(left, right, out, BLOCK: tl.constexpr):
    x, y = tl.load(left + tl.arange(0, BLOCK)), tl.load(right + tl.arange(0, BLOCK))
    rows = (x // y, x % y, x // 7, x & y, x | y, ~x ^ y, x << (y & 7), x >> (y & 7), x >> 2 & 15)
    store_rows(out, rows, BLOCK)


@triton.jit
def float_functions(source, out, BLOCK: tl.constexpr):
    x = tl.load(source + tl.arange(0, BLOCK))
    rows = (tl.exp(x), tl.log(x), tl.log2(x), tl.sqrt(x), tl.rsqrt(x), 1 / x, tl.floor(x), tl.ceil(x), tl.erf(x))
    store_rows(out, rows, BLOCK)


@triton.jit
def clamp_and_peak(source, out, BLOCK: tl.constexpr):
    x = tl.load(source + tl.arange(0, BLOCK))
    store_rows(out, (tl.clamp(x, -0.5, 0.5), x - tl.max(x)), BLOCK)


@triton.jit
def reductions(source, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(source + at[:, None] * BLOCK + at)
    rows = (tl.sum(x, 0), tl.sum(x, 1), tl.max(x, 1), tl.argmin(x, 0), tl.cumsum(tl.max(x, 0)), tl.sum(x) + at)
    store_rows(out, rows, BLOCK)


@triton.jit
def transpose(source, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.trans(tl.load(source + at)))


@triton.jit
def product(left, right, out, depth, BLOCK: tl.constexpr):
    at, total = tl.arange(0, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, depth, BLOCK):
        a = tl.load(left + at[:, None] * depth + first + at)
        total = tl.dot(a, tl.load(right + (first + at[:, None]) * BLOCK + at), total)
    tl.store(out + at[:, None] * BLOCK + at, total)


@triton.jit
def scatter(source, index, sums, peaks, counter, tickets, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, slot = tl.load(source + at), tl.load(index + at)
    tl.atomic_add(sums + slot, x)
    tl.atomic_max(peaks + slot, x.to(tl.float32))
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


@triton.jit
def random_bits(out, seed, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.randint(seed, tl.arange(0, BLOCK)))


@triton.jit
def unknown_instruction(x):
    tl.store(x, tl.inline_asm_elementwise("dp4a.u32.u32 $0, $1, $1, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))
