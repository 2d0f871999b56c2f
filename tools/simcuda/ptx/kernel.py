"""Lays a kernel out for runtime.c, and launches it."""

import ctypes
import functools
import re
import threading
from collections.abc import Sequence
from ctypes import c_int, c_uint32, c_uint64, c_void_p

from tools.simcuda.ptx import build
from tools.simcuda.ptx.parse import Program, parse
from tools.simcuda.ptx.translate import translate

SPECIAL_REGISTERS = [
    *("%tid.x", "%laneid", "%warpid", "%ntid.x"),
    *("%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"),
]
_FAULTS = {
    1: "an illegal memory access was encountered",
    2: "misaligned address",
    3: "threads wait at different barriers",
    4: "the kernel trapped",
}
_ROW_BYTES = 32 * 8
_ONE_AT_A_TIME = threading.Lock()


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("operation", c_void_p),
        *((name, c_int) for name in ("flow", "line", "target", "guard", "guard_is_negated")),
        ("operands", c_int * 24),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        *((name, c_uint32) for name in ("warps", "shared_bytes", "span_count")),
        *((name, ctypes.POINTER(c_uint64)) for name in ("spans", "parameters", "shared")),
        *((name, c_uint32) for name in ("reversed", "fault", "fault_line", "fault_program")),
        *((name, c_uint64) for name in ("instructions", "longest_program")),
    )


def _words(values: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(values))(*values)


@functools.cache
def _scratch(size_class: int) -> ctypes.Array[ctypes.c_char]:
    """Room for registers, which all kernels of about one size share."""
    return ctypes.create_string_buffer(1 << size_class)


def _constant(name: str, program: Program) -> int | None:
    """The bits of an operand that is a number or a fixed address, and None for a register."""
    if name in program.named_registers or re.fullmatch(r"%[a-z]+\d+|_", name):
        return None
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", name):
        return int(name[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", name):
        return int(name.removesuffix("U"), 0) % 2**64
    if name in program.parameters:
        return 8 * program.parameters.index(name)
    if name in program.labels:
        return program.labels[name]
    if name == "global_smem":
        return 0
    raise NotImplementedError(
        f"The simulator does not know the PTX operand {name}. Add it to tools/simcuda/ptx/kernel.py."
    )


class Kernel:
    def __init__(self, name: str, ptx: str) -> None:
        self.name, self._lines, self._launches = name, ptx.splitlines(), 0
        program = parse(ptx)
        translated = [translate(each.opcode, tuple(map(len, each.operands))) for each in program.instructions]
        addresses = build.operations(body for body, _ in translated)

        # Every operand is a row of 32 lanes: first the special registers, then the constants, then the registers.
        operands = [[part for parts in each.operands for part in parts] for each in program.instructions]
        guards = [each.guard.lstrip("!") for each in program.instructions if each.guard]
        used = dict.fromkeys([*(name for names in operands for name in names), *guards])
        values = {name: _constant(name, program) for name in used if name not in SPECIAL_REGISTERS}
        constants = {name: value for name, value in values.items() if value is not None}
        rows = {name: row for row, name in enumerate(dict.fromkeys([*SPECIAL_REGISTERS, *constants, *used]))}
        self._constants, self._row_count = _words(list(constants.values())), len(rows)

        self._code = (_Instruction * len(translated))()
        for slot, each, names, (body, flow) in zip(self._code, program.instructions, operands, translated, strict=True):
            slot.operation, slot.flow, slot.line = addresses[body], flow, each.line
            slot.target = program.labels.get(names[0], 0) if names else 0
            slot.guard = rows[each.guard.lstrip("!")] if each.guard else -1
            slot.guard_is_negated = bool(each.guard and each.guard.startswith("!"))
            slot.operands[: len(names)] = [rows[name] for name in names]

    def run(
        self,
        grid: tuple[int, int, int],
        warps: int,
        shared_bytes: int,
        parameters: Sequence[int],
        spans: Sequence[tuple[int, int]],
    ) -> tuple[int, int]:
        """Returns the instructions that all warps executed, and the most that one did."""
        launch = _Launch(
            grid=grid,
            warps=warps,
            shared_bytes=shared_bytes,
            span_count=len(spans),
            spans=_words([address for span in spans for address in span]),
            parameters=_words([*parameters, 0, 0]),  # Triton appends two pointers to scratch memory.
            shared=(c_uint64 * (shared_bytes // 8 + 1))(),
        )
        with _ONE_AT_A_TIME:
            launch.reversed, self._launches = self._launches % 2, self._launches + 1
            rows = _scratch((warps * self._row_count * _ROW_BYTES).bit_length())
            constants = self._constants
            build.runtime().run(ctypes.byref(launch), self._code, constants, len(constants), rows, self._row_count)
        if launch.fault:
            raise RuntimeError(
                f"CUDA error: {_FAULTS[launch.fault]} in program {launch.fault_program} of {self.name}, "
                f"at line {launch.fault_line} of its PTX: {' '.join(self._lines[launch.fault_line - 1].split())}"
            )
        return launch.instructions, launch.longest_program
