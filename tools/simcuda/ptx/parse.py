"""Reads the text of one PTX kernel."""

import dataclasses
import re

_COMMENT_OR_SOURCE_LINE = re.compile(r"//.*|^[ \t]*\.loc\s.*", re.MULTILINE)
_STATEMENT = re.compile(r"[\s{}]*(?:(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,]+")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instruction:
    line: int
    guard: str | None
    """The predicate register, with "!" before it if it is negated."""
    opcode: str
    operands: tuple[tuple[str, ...], ...]
    """Each has one part, except a vector `{a, b}`, a pair `a|b` and an address `[base+offset]`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    parameters: list[str]
    named_registers: set[str]
    """Those that inline assembly declares. The compiler's own begin with "%"."""
    instructions: list[Instruction]
    labels: dict[str, int]
    """The index of the instruction after each."""


def _parts(operand: str) -> tuple[str, ...]:
    if operand.startswith("["):
        base, _, offset = operand.strip("[]").partition("+")
        return base, offset or "0"
    return tuple(re.split(r"[,|]", operand.strip("{}")))


def parse(ptx: str) -> Program:
    ptx = _COMMENT_OR_SOURCE_LINE.sub("", ptx)
    entry = re.search(r"\.entry\s+[\w$]+\s*\(([^)]*)\)[^{]*\{", ptx)
    body = ptx[entry.end() : ptx.rindex(";") + 1]
    program = Program(
        parameters=[declaration.split()[-1] for declaration in entry[1].split(",") if declaration.strip()],
        named_registers=set(),
        instructions=[],
        labels={},
    )
    line = ptx.count("\n", 0, entry.end()) + 1
    for statement in _STATEMENT.finditer(body):
        line += statement[0].count("\n")
        if label := statement["label"]:
            if label in program.labels:
                raise NotImplementedError(f"The simulator has no scopes for labels, and {label} is defined twice.")
            program.labels[label] = len(program.instructions)
        elif statement["text"].startswith(".reg"):
            program.named_registers.update(re.findall(r"(?<=[\s,])[a-zA-Z_]\w*", statement["text"]))
        elif not statement["text"].startswith("."):
            guard, opcode, rest = _INSTRUCTION.match(statement["text"]).groups()
            operands = tuple(map(_parts, _OPERAND.findall("".join(rest.split()))))
            program.instructions.append(Instruction(line=line, guard=guard, opcode=opcode, operands=operands))
    return program
