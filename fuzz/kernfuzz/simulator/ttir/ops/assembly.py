"""Inline PTX that computes on registers, with no memory and no other thread. A lane stands for a thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfuzz.simulator.code import Code
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.memory import Memory
from kernfuzz.simulator.ptx import ir, text
from kernfuzz.simulator.ptx.link import Named, linked
from kernfuzz.simulator.ptx.lower import Lowering
from kernfuzz.simulator.ptx.ops import form_of
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.report import NotModelled, Report
from kernfuzz.simulator.scheduler import evaluate
from kernfuzz.simulator.ttir.ir import Op, Type
from kernfuzz.simulator.ttir.ops.arithmetic import lanewise
from kernfuzz.simulator.ttir.ops.table import Function, whole

# By the letter of a constraint.
_HELD = {
    "b": np.dtype(bool),
    "c": BITS[2],
    "h": BITS[2],
    "r": BITS[4],
    "f": BITS[4],
    "l": BITS[8],
    "d": BITS[8],
}


class _Unknown(Exception):
    """Its argument is the part of the assembly that is not modelled."""


def _packed(type: Type, pack: int) -> int:
    """Triton puts up to 32 bits of an operand's lanes into one register."""
    if type.is_pointer or (type.element == "i1" and pack > 1):
        raise _Unknown(f"an operand of type {type.element}")
    return min(max(4 // type.dtype.itemsize, 1), pack)


def _registers(op: Op, count: int) -> list[ir.Register]:
    constraints = [each.strip("=& ") for each in op.attributes["constraints"].split(",") if "~" not in each]
    if len(constraints) != count or not all(each in _HELD or each.isdigit() for each in constraints):
        raise _Unknown(f"the constraints {op.attributes['constraints']}")
    registers: list[ir.Register] = []
    for each in constraints:  # an operand whose constraint is a number shares that result's register
        registers.append(registers[int(each)] if each.isdigit() else ir.Register(_HELD[each]))
    return registers


def _require_lanewise(instruction: ir.Op) -> None:
    for operand in ir.flat(instruction.operands):
        if isinstance(operand, ir.Special):
            raise _Unknown(operand.name)
    try:
        if instruction.name == "bra" or (not (form := form_of(instruction)).with_group and not form.gate):
            return
    except NotModelled:
        pass
    raise _Unknown(instruction.opcode)


def _code(op: Op, registers: Sequence[ir.Register], results: int) -> Code:
    module = text.read(f".func assembly {{\n{op.attributes['asm_string']}\n;}}")
    names: dict[str, Named] = {f"${number}": each for number, each in enumerate(registers)}
    code = linked(module, module.functions["assembly"], lambda path: False, names)
    for instruction in code:
        if isinstance(instruction, ir.Op):
            instruction.line = op.line
            _require_lanewise(instruction)
    return Lowering(code, op.line).program(registers[results:], registers[:results]).code


@lanewise("tt.elementwise_inline_asm")
def _assembly(op: Op) -> Function:
    """Triton does not say which lanes are packed together. Here they are neighbours."""
    pack, tile, count = op.attributes["packed_element"], op.type.shape, len(op.results)

    def run(*operands: np.ndarray) -> Any:
        programs = max(map(len, operands), default=1)
        rows, columns = programs * op.type.lanes // pack, []
        for array, lanes in zip(operands, packed[count:], strict=True):
            bits = np.ascontiguousarray(whole(array, tile, programs)).reshape(rows, pack)
            columns += list(bits.view(BITS[lanes * array.itemsize]).T)
        inputs = [x.astype(each.held) for x, each in zip(columns, registers[outputs:], strict=True)]
        found, results = iter(evaluate(code, inputs, Memory(Grid((1, 1, 1)), Report()), rows)), []
        for value, lanes in zip(op.results, packed, strict=False):
            dtype = value.type.dtype
            bits = np.stack([next(found) for _ in range(pack // lanes)], 1).astype(
                BITS[lanes * dtype.itemsize]
            )
            results.append(bits.view(dtype).reshape(programs, *tile))
        return results[0] if count == 1 else results

    try:
        packed = [_packed(value.type, pack) for value in (*op.results, *op.operands)]
        registers = _registers(op, sum(pack // lanes for lanes in packed))
        outputs = sum(pack // lanes for lanes in packed[:count])
        code = _code(op, registers, outputs)
    except _Unknown as part:
        shown = " ".join(str(op.attributes["asm_string"]).split()).strip("{} ")[:60]
        raise op.refused(f"{part} in the inline assembly {shown!r}") from None
    return run
