"""What each PTX instruction does, in C. To add one, append a row to FORMULAS or to STATEMENTS.

A row's pattern must match the whole opcode, after translate.py has taken out the modifiers that it handles itself:
rounding modes, .ftz, .sat, .approx, cache hints and memory orders. In the C, `{name}` is the pattern's group of that
name, `{type}` is the opcode's last type and `{width}` that type's bits. instructions.h has the helpers.
"""

import dataclasses
import enum
from collections.abc import Callable


class Flow(enum.IntEnum):
    """What the runtime does around an instruction."""

    NEXT = 0
    BRANCH = 1
    RETURN = 2
    WHOLE_WARP = 3
    BARRIER = 4


@dataclasses.dataclass(frozen=True)
class Formula:
    """One result from the operands `a`, `b`, `c` and `d`, in each lane. For a type such as f16x2, on both halves."""

    pattern: str
    expression: str
    result: str = "{type}"
    operands: tuple[str, ...] = ()
    """The types of the first operands. The rest have the opcode's type."""


@dataclasses.dataclass(frozen=True)
class Statement:
    """Anything else. A function is given those names, and `sizes`: the number of parts in each operand."""

    pattern: str
    code: str | Callable[..., str]
    flow: Flow = Flow.NEXT


_INTEGER = r"[bsu](?:8|16|32|64)"
_FLOAT = r"(?:b?f16(?:x2)?|f32|f64|f32x2)"
_NUMBER = rf"(?:{_INTEGER}|{_FLOAT})"
_BITS = rf"(?:{_INTEGER}|pred)"
_SPACE = r"(?P<space>global|shared|param)"

_COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "(?:lt|lo)": "a < b",
    "(?:le|ls)": "a <= b",
    "(?:gt|hi)": "a > b",
    "(?:ge|hs)": "a >= b",
    # These are also true of NaN.
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}
_TO_WHOLE_NUMBER = {"rni": "rint(a)", "rzi": "trunc(a)", "rmi": "floor(a)", "rpi": "ceil(a)"}

FORMULAS = [
    Formula(rf"mov\.(?:{_NUMBER}|pred)", "a", result="b64", operands=("b64",)),
    Formula(r"cvta(?:\.to)?\.global\.u64", "a"),
    Formula(rf"selp\.{_NUMBER}", "c ? a : b", result="b64", operands=("b64", "b64", "pred")),
    # Arithmetic.
    Formula(rf"add\.{_NUMBER}", "a + b"),
    Formula(rf"sub\.{_NUMBER}", "a - b"),
    Formula(rf"mul(?:\.lo)?\.{_NUMBER}", "a * b"),
    Formula(rf"neg\.{_NUMBER}", "-a"),
    # Integers.
    Formula(rf"mad\.lo\.{_INTEGER}", "a * b + c"),
    Formula(r"mul\.hi\.[su](?:16|32)|mul\.hi\.s64", "(__int128)a * b >> {width}"),
    Formula(r"mul\.hi\.u64", "(unsigned __int128)a * b >> 64"),
    Formula(r"mad\.hi\.[su](?:16|32)", "((__int128)a * b >> {width}) + c"),
    Formula(r"mul\.wide\.[su](?:16|32)", "(s64)a * b", result="b64"),
    Formula(r"mad\.wide\.[su](?:16|32)", "(s64)a * b + c", result="b64", operands=("{type}", "{type}", "b64")),
    # A GPU does not trap on these, and masked-off lanes do divide by zero.
    Formula(r"div\.u\d+", "b ? a / b : -1"),
    Formula(r"rem\.u\d+", "b ? a % b : -1"),
    Formula(r"div\.s\d+", "b == 0 ? -1 : b == -1 ? -a : a / b"),
    Formula(r"rem\.s\d+", "b == 0 ? -1 : b == -1 ? 0 : a % b"),
    Formula(rf"abs\.{_INTEGER}", "a < 0 ? -a : a"),
    Formula(rf"min\.{_INTEGER}", "MIN(a, b)"),
    Formula(rf"max\.{_INTEGER}", "MAX(a, b)"),
    # Floats. An approximate instruction gives the accurate result.
    Formula(r"(?:fma|mad)\.f32(?:x2)?", "fmaf(a, b, c)"),
    Formula(rf"(?:fma|mad)\.{_FLOAT}", "fma(a, b, c)"),
    Formula(rf"div\.{_FLOAT}", "a / b"),
    Formula(rf"rcp\.{_FLOAT}", "1 / a"),
    Formula(r"ex2\.f32", "exp2f(a)"),
    Formula(rf"ex2\.{_FLOAT}", "exp2(a)"),
    Formula(rf"lg2\.{_FLOAT}", "log2(a)"),
    Formula(rf"rsqrt\.{_FLOAT}", "1 / sqrt(a)"),
    Formula(rf"(?P<function>sqrt|sin|cos|tanh)\.{_FLOAT}", "{function}(a)"),
    Formula(rf"abs\.{_FLOAT}", "fabs(a)"),
    Formula(rf"copysign\.{_FLOAT}", "copysign(b, a)"),
    Formula(rf"(?P<which>min|max)\.{_FLOAT}", "f{which}(a, b)"),
    Formula(rf"(?P<which>min|max)\.NaN\.{_FLOAT}", "a != a || b != b ? NAN : f{which}(a, b)"),
    Formula(r"(?P<which>min|max)\.f32", "f{which}(f{which}(a, b), c)"),
    Formula(rf"(?P<which>min|max)\.xorsign\.abs\.{_FLOAT}", "copysign(f{which}(fabs(a), fabs(b)), xor_sign(a, b))"),
    Formula(rf"testp\.(?P<kind>finite|normal)\.{_FLOAT}", "is{kind}(a)", result="pred"),
    Formula(rf"testp\.infinite\.{_FLOAT}", "isinf(a)", result="pred"),
    Formula(rf"testp\.notanumber\.{_FLOAT}", "a != a", result="pred"),
    # Bits.
    Formula(rf"and\.{_BITS}", "a & b"),
    Formula(rf"or\.{_BITS}", "a | b"),
    Formula(rf"xor\.{_BITS}", "a ^ b"),
    Formula(rf"not\.pred|cnot\.{_INTEGER}", "!a"),
    Formula(rf"not\.{_INTEGER}", "~a"),
    Formula(r"shl\.b\d+", "b < {width} ? a << b : 0", operands=("{type}", "u32")),
    Formula(r"shr\.[bu]\d+", "b < {width} ? a >> b : 0", operands=("{type}", "u32")),
    Formula(r"shr\.s\d+", "a >> MIN(b, {width} - 1)", operands=("{type}", "u32")),
    Formula(r"shf\.l\.wrap\.b32", "((u64)b << 32 | a) << c % 32 >> 32"),
    Formula(r"shf\.l\.clamp\.b32", "((u64)b << 32 | a) << MIN(c, 32) >> 32"),
    Formula(r"shf\.r\.wrap\.b32", "((u64)b << 32 | a) >> c % 32"),
    Formula(r"shf\.r\.clamp\.b32", "((u64)b << 32 | a) >> MIN(c, 32)"),
    Formula(r"bfe\.u\d+", "extract_bits(a, b, c, {width}, 0)", operands=("{type}", "u8", "u8")),
    Formula(r"bfe\.s\d+", "extract_bits(a, b, c, {width}, 1)", operands=("{type}", "u8", "u8")),
    Formula(r"bfi\.b\d+", "insert_bits(a, b, c, d)", operands=("{type}", "{type}", "u8", "u8")),
    Formula(r"lop3\.b32", "look_up_bits(a, b, c, d)"),
    Formula(r"prmt\.b32", "permute_bytes(a, b, c)"),
    Formula(r"brev\.b\d+", "reverse_bits(a, {width})"),
    Formula(r"popc\.b\d+", "__builtin_popcountll(a)", result="u32"),
    Formula(r"clz\.b\d+", "a ? __builtin_clzll(a) - (64 - {width}) : {width}", result="u32"),
    Formula(r"bfind\.u\d+", "a ? 63 - __builtin_clzll(a) : -1", result="u32"),
    Formula(r"bfind\.shiftamt\.u\d+", "a ? __builtin_clzll(a) - (64 - {width}) : -1", result="u32"),
    Formula(r"activemask\.b32", "lanes"),
    # Comparisons.
    *(Formula(rf"setp\.{name}\.{_NUMBER}", test, result="pred") for name, test in _COMPARISONS.items()),
    *(
        Formula(rf"setp\.{name}\.{join}\.{_NUMBER}", f"({test}) {sign} c", "pred", ("{type}", "{type}", "pred"))
        for name, test in _COMPARISONS.items()
        for join, sign in (("and", "&"), ("or", "|"), ("xor", "^"))
    ),
    # Conversions. From a float to an integer they saturate.
    Formula(rf"cvt\.(?P<to>{_INTEGER})\.{_INTEGER}", "a", result="{to}"),
    Formula(rf"cvt\.(?P<to>b?f16|t?f32|f64)\.{_NUMBER}", "a", result="{to}"),
    *(
        Formula(rf"cvt\.{mode}\.(?P<to>{_FLOAT})\.{_FLOAT}", whole, result="{to}")
        for mode, whole in _TO_WHOLE_NUMBER.items()
    ),
    *(
        Formula(rf"cvt\.{mode}\.{sign}(?P<bits>\d+)\.{_FLOAT}", f"clamp({whole}, {limits})", result=sign + "{bits}")
        for mode, whole in _TO_WHOLE_NUMBER.items()
        for sign, limits in (("s", "INT{bits}_MIN, INT{bits}_MAX"), ("u", "0, UINT{bits}_MAX"))
    ),
    Formula(r"cvt\.(?P<half>b?f16)x2\.f32", "write_{half}(a) << 16 | write_{half}(b)", result="b32"),
]


def _address(space: str, first: int, count: int | str) -> str:
    """C for a checked pointer to `count` bytes, at the address whose base is operand `first`."""
    return f"{space}_memory(launch, OPERAND({first}) + OPERAND({first + 1}), {count})"


def _pack_or_unpack(width: int, sizes: tuple[int, ...], **_: object) -> str:
    step = width // max(sizes)
    if sizes[0] > 1:
        parts = "; ".join(f"OPERAND({n}) = read_b{step}(whole >> {n * step})" for n in range(sizes[0]))
        return f"EACH_LANE(u64 whole = OPERAND({sizes[0]}); {parts})"
    parts = " | ".join(f"(u64)read_b{step}(OPERAND({n + 1})) << {n * step}" for n in range(sizes[1]))
    return f"EACH_LANE(OPERAND(0) = {parts})"


def _load(space: str, type: str, width: int, sizes: tuple[int, ...], **_: object) -> str:
    size, extend = width // 8, f"read_{type}" if type.startswith("s") else ""
    loads = "; ".join(f"OPERAND({n}) = {extend}(load(from + {n * size}, {size}))" for n in range(sizes[0]))
    return f"EACH_LANE(u8 *from = {_address(space, sizes[0], sizes[0] * size)}; {loads})"


def _store(space: str, width: int, sizes: tuple[int, ...], **_: object) -> str:
    size = width // 8
    stores = "; ".join(f"store(to + {n * size}, {size}, OPERAND({n + 2}))" for n in range(sizes[1]))
    return f"EACH_LANE(u8 *to = {_address(space, 0, sizes[1] * size)}; {stores})"


_UPDATES = {
    "add": "old + given",
    "min": "MIN(old, given)",
    "max": "MAX(old, given)",
    "and": "old & given",
    "or": "old | given",
    "xor": "old ^ given",
    "inc": "old >= given ? 0 : old + 1",
    "dec": "old == 0 || old > given ? given : old - 1",
    "exch": "given",
    "cas": "old == given ? OPERAND(4) : old",
}
_UPDATE = rf"(?P<update>{'|'.join(_UPDATES)})"


def _atomic(kind: str, space: str, update: str, type: str, width: int, sizes: tuple[int, ...], **_: object) -> str:
    """`atom` returns what was there, and `red` does not."""
    results, count = (sizes[0], sizes[0]) if kind == "atom" else (0, sizes[1])
    part, halves = type.removesuffix("x2"), 2 if type.endswith("x2") else 1
    size = width // 8
    return f"""EACH_LANE(
        u8 *at = {_address(space, results, count * halves * size)};
        for (int n = 0; n < {count}; n++) {{
          u64 before = load(at, {halves * size});
          for (int half = 0; half < {halves}; half++, at += {size}) {{
            __auto_type old = read_{part}(load(at, {size}));
            __auto_type given = read_{part}(OPERAND({results + 2} + n) >> half * {width});
            store(at, {size}, write_{part}({_UPDATES[update]}));
          }}
          if ({results}) OPERAND(n) = before;
        }})"""


def _copy_async(sizes: tuple[int, ...], **_: object) -> str:
    """Done at once. Bytes beyond those to read are zeros."""
    return f"""EACH_LANE(
        u32 size = OPERAND(4); u32 read = OPERAND({5 if len(sizes) > 3 else 4});
        u8 *to = {_address("shared", 0, "size")};
        memset(to, 0, size);
        if (read) memcpy(to, {_address("global", 2, "size")}, read))"""


def _shuffle(mode: str, sizes: tuple[int, ...], **_: object) -> str:
    first = sizes[0]  # A second result says whether the source lane exists.
    source = {"up": "lane - by", "down": "lane + by", "bfly": "lane ^ by", "idx": "(lane & segment) | (by & ~segment)"}
    return f"""Row before;
        memcpy(before, rows[operands[{first}]], sizeof before);
        EACH_LANE(
          int by = OPERAND({first + 1}) & 31; int segment = OPERAND({first + 2}) >> 8 & 31;
          int limit = (lane & segment) | (OPERAND({first + 2}) & 31 & ~segment);
          int source = {source[mode]};
          int exists = source {">=" if mode == "up" else "<="} limit;
          OPERAND(0) = before[exists ? source : lane];
          if ({first} > 1) OPERAND(1) = exists)"""


def _vote(mode: str, **_: object) -> str:
    result = {"ballot": "yes", "any": "yes != 0", "all": "yes == voters", "uni": "yes == 0 || yes == voters"}[mode]
    return f"""u32 votes = 0;
        EACH_LANE(votes |= (u32)read_pred(OPERAND(1)) << lane)
        EACH_LANE(u32 voters = lanes & OPERAND(2); u32 yes = votes & voters; OPERAND(0) = {result})"""


def _reduce_warp(update: str, type: str, **_: object) -> str:
    combined = f"f{update}(old, given)" if type == "f32" else _UPDATES[update]
    return f"""Row before;
        memcpy(before, rows[operands[1]], sizeof before);
        EACH_LANE(
          __auto_type old = read_{type}(before[lane]);
          for (u32 others = lanes & OPERAND(2) & ~(1u << lane); others; others &= others - 1) {{
            __auto_type given = read_{type}(before[__builtin_ctz(others)]);
            old = {combined};
          }}
          OPERAND(0) = write_{type}(old))"""


def _move_matrices(direction: str, transposed: str | None, sizes: tuple[int, ...], **_: object) -> str:
    """8x8 matrices of 16-bit values. Lane 8m + r has the address of row r of matrix m; each lane holds two values."""
    count, address, first = (sizes[0], sizes[0], 0) if direction == "ld" else (sizes[1], 0, 2)
    row, column = ("across", "down") if transposed else ("down", "across")
    held = f"(u8 *)&OPERAND({first} + matrix) + 2 * half"
    return f"""u8 *starts[LANES];
        for (int lane = 0; lane < {8 * count}; lane++) starts[lane] = {_address("shared", address, 16)};
        EACH_LANE(for (int matrix = 0; matrix < {count}; matrix++) for (int half = 0; half < 2; half++) {{
          int down = lane / 4; int across = lane % 4 * 2 + half;
          u8 *value = starts[8 * matrix + {row}] + 2 * {column};
          memcpy({f"{held}, value" if direction == "ld" else f"value, {held}"}, 2);
        }})"""


def _multiply_matrices(depth: str, factor: str, sizes: tuple[int, ...], **_: object) -> str:
    """D = A B + C for A of 16 x depth and B of depth x 8, each spread over the lanes as the PTX manual draws it."""
    packed = 1 if factor == "tf32" else 2  # Values in a register.
    a, b, c = sizes[0], sum(sizes[:2]), sum(sizes[:3])
    return f"""float sums[LANES][4];
        EACH_LANE(for (int n = 0; n < 4; n++) {{
          int column = lane % 4 * 2 + n % 2;
          double sum = read_f32(OPERAND({c} + n));
          for (int k = 0; k < {depth}; k++) {{
            int shift = k % {packed} * 16; int holder = k / {packed} % 4; int block = k / {packed} / 4;
            sum += (double)read_{factor}(OPERAND_IN({a} + 2 * block + n / 2, lane / 4 * 4 + holder) >> shift) *
                   read_{factor}(OPERAND_IN({b} + block, column * 4 + holder) >> shift);
          }}
          sums[lane][n] = sum;
        }})
        EACH_LANE(for (int n = 0; n < 4; n++) OPERAND(n) = write_f32(sums[lane][n]))"""


STATEMENTS = [
    Statement(r"mov\.b(?:32|64)", _pack_or_unpack),
    # Memory.
    Statement(rf"ld\.{_SPACE}(?:\.v\d)?\.{_NUMBER}", _load),
    Statement(rf"st\.{_SPACE}(?:\.v\d)?\.{_NUMBER}", _store),
    Statement(rf"(?P<kind>atom|red)\.{_SPACE}\.{_UPDATE}(?:\.v\d)?\.{_NUMBER}", _atomic),
    Statement(r"cp\.async\.shared\.global", _copy_async),
    Statement(r"cp\.async\.(?:commit_group|wait_group|wait_all)|membar.*|fence.*|prefetch.*|nanosleep.*", ""),
    Statement(r"createpolicy.*", ""),
    # Between the lanes of a warp.
    Statement(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", _shuffle, Flow.WHOLE_WARP),
    Statement(r"vote\.sync\.(?P<mode>ballot|any|all|uni)\.(?:pred|b32)", _vote, Flow.WHOLE_WARP),
    Statement(rf"redux\.sync\.{_UPDATE}\.[bsuf]32", _reduce_warp, Flow.WHOLE_WARP),
    Statement(
        r"elect\.sync",
        "EACH_LANE(OPERAND(0) = __builtin_ctz(lanes); OPERAND(1) = lane == __builtin_ctz(lanes))",
        Flow.WHOLE_WARP,
    ),
    Statement(
        r"(?P<direction>ld|st)matrix\.sync\.m8n8\.x[124](?P<transposed>\.trans)?\.shared\.b16",
        _move_matrices,
        Flow.WHOLE_WARP,
    ),
    Statement(
        r"mma\.sync\.m16n8k(?P<depth>4|8|16)\.row\.col\.f32\.(?P<factor>b?f16|tf32)\.(?P=factor)\.f32",
        _multiply_matrices,
        Flow.WHOLE_WARP,
    ),
    # Control.
    Statement(r"bar\.warp\.sync", "", Flow.WHOLE_WARP),
    Statement(r"bar(?:rier)?\.sync", "", Flow.BARRIER),
    Statement(r"bra(?:\.uni)?", "", Flow.BRANCH),
    Statement(r"ret|exit", "", Flow.RETURN),
    Statement(r"trap", "launch->fault = TRAPPED;"),
]
