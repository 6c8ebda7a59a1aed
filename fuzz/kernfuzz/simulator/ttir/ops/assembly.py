"""Inline PTX that computes on registers, with no branch, no memory and no other thread."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op, Type
from kernfuzz.simulator.ttir.ops.arithmetic import lanewise
from kernfuzz.simulator.ttir.ops.instructions import Format, Unknown, instruction
from kernfuzz.simulator.ttir.ops.table import Function, whole

Registers = dict[str, np.ndarray]
Reader = Callable[[Registers], np.ndarray]
Statement = Callable[[Registers], None]

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_STATEMENT = re.compile(r"(?:@(!?)(\S+) )?([\w.]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_REGISTER = re.compile(r"[\w$%]+")
_INTEGER = re.compile(r"(-?)(0x[\da-f]+|0b[01]+|\d+)u?", re.IGNORECASE)
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.IGNORECASE)
_FLOAT_BITS = re.compile(r"0f[\da-f]{8}|0d[\da-f]{16}", re.IGNORECASE)
_ZERO = np.zeros(1, np.uint64)


def _literal(text: str, form: Format) -> np.ndarray | None:
    value: Any
    if match := _INTEGER.fullmatch(text):
        digits = match[2]
        value = int(match[1] + digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
        if not form.is_float:
            return np.array([value % 2**64], np.uint64)
    elif _FLOAT_BITS.fullmatch(text):
        if not form.is_float or form.width == 4 * len(text[2:]):
            return np.array([int(text[2:], 16)], np.uint64)
        value = np.frombuffer(bytes.fromhex(text[2:]), f">f{len(text[2:]) // 2}")[0]
    elif _DECIMAL.fullmatch(text) and form.is_float:
        value = float(text)
    else:
        return None
    return form.written(np.full((1, form.count), value, float))


def _parts(operand: str, form: Format) -> tuple[list[str], Format]:
    """`{a, b}` is one register in parts, with `a` in the lowest bits."""
    parts = [part.strip() for part in operand.strip("{}").split(",")]
    width = form.width * form.count // len(parts)
    if width < 8:
        raise Unknown(operand)
    return parts, Format(f"u{width // 8}", width, len(parts))


class _Assembler:
    def __init__(self, given: Sequence[str]) -> None:
        self.written = set(given)
        self._declared: set[str] = set()

    def statement(self, text: str) -> Statement | None:
        if text.startswith(".reg"):
            declared = set(re.findall(r"(?<![.\w<])[%a-zA-Z_][\w$]*", text))
            if declared & self._declared:  # it may hide one of an outer scope
                raise Unknown(text)
            self._declared |= declared
            return None
        if (match := _STATEMENT.fullmatch(text)) is None:
            raise Unknown(text)
        negated, guard, opcode, operands = match.groups()
        function, form = instruction(opcode)
        target, *sources = [each.strip() for each in _OPERAND.findall(operands)] or [""]
        readers = [self._reader(each, form) for each in sources]
        holds = self._reader(guard, form) if guard else None
        names, layout = _parts(target, form) if target.startswith("{") else ([target], None)
        if not all(map(_REGISTER.fullmatch, names)):
            raise Unknown(target)
        self.written.update(names)

        def run(registers: Registers) -> None:
            result = function(*(read(registers) for read in readers))
            values = np.moveaxis(layout.read(result), -1, 0).astype(np.uint64) if layout else [result]
            taken = holds(registers) & 1 != bool(negated) if holds else None
            for name, value in zip(names, values, strict=True):
                registers[name] = (
                    value if taken is None else np.where(taken, value, registers.get(name, _ZERO))
                )

        return run

    def _reader(self, operand: str, form: Format) -> Reader:
        if operand.startswith("{"):
            parts, layout = _parts(operand, form)
            readers = [self._reader(part, Format(layout.dtype, layout.width)) for part in parts]
            return lambda registers: layout.written(
                np.stack(np.broadcast_arrays(*(read(registers) for read in readers)), -1)
            )
        if (literal := _literal(operand, form)) is not None:
            return lambda registers: literal
        if operand not in self.written:  # such as %laneid
            raise Unknown(operand)
        return lambda registers: registers[operand]


def _layout(type: Type, pack: int) -> Format:
    """Triton puts up to 32 bits of an operand's lanes into one register."""
    size = type.dtype.itemsize
    if type.is_pointer or (type.element == "i1" and pack > 1):
        raise Unknown(f"an operand of type {type.element}")
    if type.element == "i1":
        return Format(bool, 1)
    return Format(
        type.dtype if type.dtype.kind != "i" else BITS[size], 8 * size, min(max(4 // size, 1), pack)
    )


def _program(
    op: Op, text: str, layouts: Sequence[Format], pack: int
) -> tuple[list[Statement], list[list[str]]]:
    """Also the registers of each result, and then of each operand."""
    numbers = iter(range(pack * len(layouts)))
    groups = [[next(numbers) for _ in range(pack // layout.count)] for layout in layouts]
    constraints = [each.strip() for each in op.attributes["constraints"].split(",") if "~" not in each]
    if len(constraints) != sum(map(len, groups)):
        raise Unknown(f"the constraints {op.attributes['constraints']}")
    # An operand whose constraint is a number shares that result's register.
    names = [f"${each if each.isdigit() else number}" for number, each in enumerate(constraints)]
    text = re.sub(r"\$(\d+)", lambda match: names[int(match[1])] if int(match[1]) < len(names) else "?", text)
    registers = [[names[number] for number in group] for group in groups]
    assembler = _Assembler([name for group in registers[len(op.results) :] for name in group])
    lines = [line.lstrip("{} ").rstrip() for line in text.split(";")]
    statements = [statement for line in lines if line and (statement := assembler.statement(line))]
    if unset := {name for group in registers for name in group} - assembler.written:
        raise Unknown(f"{min(unset)}, which nothing writes")
    return statements, registers


@lanewise("tt.elementwise_inline_asm")
def _assembly(op: Op) -> Function:
    """Triton does not say which lanes are packed together. Here they are neighbours."""
    text = " ".join(_COMMENT.sub(" ", str(op.attributes["asm_string"])).split())
    pack, tile, count = op.attributes["packed_element"], op.type.shape, len(op.results)

    def run(*operands: np.ndarray) -> Any:
        programs = max(map(len, operands), default=1)
        registers: Registers = {}
        for array, layout, group in zip(operands, layouts[count:], names[count:], strict=True):
            packed = layout.written(whole(array, tile, programs).reshape(-1, len(group), layout.count))
            registers.update(zip(group, packed.T, strict=True))
        for statement in statements:
            statement(registers)
        results, rows = [], programs * op.type.lanes // pack
        for layout, group in zip(layouts[:count], names[:count], strict=True):
            packed = np.stack([np.broadcast_to(registers[name], rows) for name in group], -1)
            results.append(layout.read(packed).reshape(programs, *tile))
        results = [array.view(value.type.dtype) for array, value in zip(results, op.results, strict=True)]
        return results[0] if count == 1 else results

    try:
        layouts = [_layout(value.type, pack) for value in (*op.results, *op.operands)]
        statements, names = _program(op, text, layouts, pack)
    except Unknown as part:
        raise op.refused(f"{part} in the inline assembly {text.strip('{} ')[:60]!r}") from None
    return run
