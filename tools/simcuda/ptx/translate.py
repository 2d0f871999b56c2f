"""Turns one kind of instruction into the body of a C function, by the tables in instructions.py."""

import functools
import re

from tools.simcuda.ptx.instructions import FORMULAS, STATEMENTS, Flow, Formula

_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_HANDLED_HERE = {*_ROUNDING, "ftz", "sat", "relu"}
# Nothing here is approximate, cached or reordered, and rounding to nearest is the default.
_WITHOUT_EFFECT = re.compile(
    r"rna?|approx|full|noftz|aligned|ca|cg|cs|cv|lu|wb|wt|nc|L[12]::.*"
    r"|volatile|weak|relaxed|acquire|release|acq_rel|cta|gpu|sys"
)


def _formula(formula: Formula, names: dict[str, object], operand_count: int, modifiers: set[str]) -> str:
    result = formula.result.format(**names)
    types = [type.format(**names) for type in formula.operands] + [names["type"]] * operand_count
    value = f"({formula.expression.format(**names)})"
    if "ftz" in modifiers and result == "f32":
        value = f"flush_to_zero{value}"
    if "sat" in modifiers:
        bits = result[1:]
        limits = {"s": f"INT{bits}_MIN, INT{bits}_MAX", "u": f"0, UINT{bits}_MAX"}.get(result[0], "0, 1")
        value = f"clamp({value}, {limits})"
    if "relu" in modifiers:
        value = f"MAX({value}, 0)"

    code = "u64 bits = 0;"
    for shift in (0, names["width"]) if result.endswith("x2") else (0,):
        code += "{"
        for position, (name, type) in enumerate(zip("abcd"[:operand_count], types, strict=False), start=1):
            flush = "flush_to_zero" if "ftz" in modifiers and type == "f32" else ""
            code += f"__auto_type {name} = {flush}(read_{type.removesuffix('x2')}(OPERAND({position}) >> {shift}));"
        code += f"bits |= write_{result.removesuffix('x2')}({value}) << {shift};}}"
    code = f"EACH_LANE({code} OPERAND(0) = bits)"
    for mode in modifiers & _ROUNDING.keys():
        code = f"fesetround({_ROUNDING[mode]}); {code} fesetround(FE_TONEAREST);"
    return code


def _fits(formula: Formula, opcode: str, sizes: tuple[int, ...], modifiers: set[str]) -> bool:
    """Whether the formula is the whole truth about this form of its instruction."""
    used = len(set(re.findall(r"\b[abcd]\b", formula.expression)))
    if set(sizes) != {1} or len(sizes) != used + 1:
        return False
    if opcode.startswith("cvt") and "x2" in opcode:
        return not modifiers & {"sat", "relu"}
    if "sat" in modifiers and not opcode.startswith("cvt") and not re.search(r"f\d+$", opcode):
        return False  # The integer result would wrap before it was clamped.
    return not (formula.result == "pred" and opcode.endswith("x2"))


@functools.cache
def translate(opcode: str, sizes: tuple[int, ...]) -> tuple[str, Flow]:
    """The C for an opcode whose operands have `sizes` parts each, and what the runtime does around it."""
    parts = [part.removesuffix("::cta").removesuffix("::entry") for part in opcode.split(".")]
    modifiers = _HANDLED_HERE.intersection(parts)
    plain = ".".join(part for part in parts if part not in modifiers and not _WITHOUT_EFFECT.fullmatch(part))
    type = plain.rpartition(".")[2]
    width = re.search(r"\d+", type)
    names = {"type": type, "width": int(width[0]) if width else 0}

    for formula in FORMULAS:
        if (match := re.fullmatch(formula.pattern, plain)) and _fits(formula, plain, sizes, modifiers):
            return _formula(formula, names | match.groupdict(), len(sizes) - 1, modifiers), Flow.NEXT
    for statement in STATEMENTS:
        if (match := re.fullmatch(statement.pattern, plain)) and not modifiers:
            code, names = statement.code, names | match.groupdict()
            return code(sizes=sizes, **names) if callable(code) else code.format(**names), statement.flow
    raise NotImplementedError(
        f"The simulator does not know the PTX instruction {opcode} with {len(sizes)} operands. "
        f"Add a row that matches {plain!r} to tools/simcuda/ptx/instructions.py."
    )
