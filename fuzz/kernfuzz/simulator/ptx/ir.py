"""A kernel's instructions, with every name resolved."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kernfuzz.simulator.ptx.text import Variable
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.report import Line, NotModelled
from kernfuzz_oracles import numpy_dtype


class Type(NamedTuple):
    dtype: np.dtype
    packed: int = 1  # elements in a register. A function of such a type sees them along axis 1.

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.packed

    @property
    def held(self) -> np.dtype:
        """A register holds bits, or else truth."""
        return self.dtype if self.dtype.kind == "b" else BITS[self.size]

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"


_NARROW = {"f16": "float16", "bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
TYPES = {
    "pred": Type(np.dtype(bool)),
    **{
        f"{letter}{8 * size}": Type(np.dtype(f"{kind}{size}"))
        for letter, kind in ("bu", "uu", "si")
        for size in BITS
    },
    **{name: Type(numpy_dtype(full)) for name, full in _NARROW.items()},
    **{f"{name}x2": Type(numpy_dtype(full), 2) for name, full in _NARROW.items()},
    **{name: Type(np.dtype(np.float32)) for name in ("f32", "tf32")},
    "f64": Type(np.dtype(np.float64)),
}
PRED, U32, S32, U64 = (TYPES[name] for name in ("pred", "u32", "s32", "u64"))


@attrs.frozen(eq=False)
class Register:
    held: np.dtype


class Negated(NamedTuple):
    register: Register


@attrs.frozen
class Number:
    text: str

    def __int__(self) -> int:
        text = self.text.rstrip("Uu")
        return int(text, 8) if text.lstrip("-")[:1] == "0" and text.lstrip("-").isdecimal() else int(text, 0)

    def bits(self, type: Type) -> np.ndarray:
        sign, text = (-1, self.text[1:]) if self.text[0] == "-" else (1, self.text)
        if code := {"0f": ">f", "0d": ">d"}.get(text[:2].lower()):
            raw = bytes.fromhex(text[2:])
            if len(raw) == type.size and sign > 0:
                return np.array([int.from_bytes(raw)], type.held)
            value = sign * struct.unpack(code, raw)[0]
        elif "." in text or (type.is_float and type.size >= 4 and type.packed == 1):
            value = float(self.text) if "." in text else float(int(self))
        else:
            return np.array([int(self) % 2**64], np.uint64).astype(type.held)
        return np.array([value], type.dtype if type.is_float else f"f{type.size}").view(type.held)


@attrs.frozen
class Special:
    """One of the machine's own registers, such as %tid.x, or any other name that nothing declares."""

    name: str


@attrs.frozen
class Address:
    base: Register | Variable | Number | Special
    offset: int


@attrs.define(eq=False)
class Label:
    targets: list["Label"] = attrs.field(factory=list)  # where it names a table of jumps


# None is `_`, a result that nobody wants. A list is a vector in braces, or two results that `|` joins.
Scalar = Register | Negated | Number | Special | Variable | Address | Label | None
Operand = Scalar | list[Scalar]


def flat(operands: Iterable[Operand]) -> Iterator[Scalar]:
    for operand in operands:
        yield from operand if isinstance(operand, list) else [operand]


def registers_in(operands: Iterable[Operand]) -> Iterator[Register]:
    for each in flat(operands):
        inner = (
            each.base if isinstance(each, Address) else each.register if isinstance(each, Negated) else each
        )
        if isinstance(inner, Register):
            yield inner


@attrs.define(eq=False)
class Op:
    opcode: str  # whole, as "ld.global.f32"
    operands: list[Operand]
    line: Line
    guard: Register | Negated | None = None
    observed: bool = False  # something reads its result
    used: tuple[bool, ...] = ()  # for each result of a load, whether something reads it
    atomic: bool = False  # a load or a store that is meant to meet those of other threads
    common: bool = False  # a load that the compiler cannot have merged from the ends of two paths
    name: str = attrs.field(init=False)
    words: list[str] = attrs.field(init=False)
    types: list[Type] = attrs.field(init=False)
    # The words that no entry has asked about. One that is left may change the meaning, so the op is refused.
    unread: set[str] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.name, *self.words = self.opcode.split(".")
        self.types = [TYPES[word] for word in self.words if word in TYPES]
        self.unread = {word for word in self.words if word not in TYPES}

    @property
    def type(self) -> Type:
        if not self.types:
            raise self.refused()
        return self.types[-1]

    @property
    def has_result(self) -> bool:
        if self.name in ("bar", "barrier"):
            return "red" in self.words
        first = self.operands[0] if self.operands else None
        if self.name == "mbarrier":  # its result may be `_`
            return not isinstance(first, Address)
        return isinstance(first, Register | list) and self.name not in ("brx", "nanosleep")

    @property
    def results(self) -> list[Scalar]:
        return list(flat(self.operands[: self.has_result]))

    @property
    def sources(self) -> list[Scalar]:
        return list(flat(self.operands[self.has_result :]))

    @property
    def address(self) -> Address:
        return next(each for each in self.operands if isinstance(each, Address))

    def word(self, *choices: str) -> str:
        """The first of its words that is among these, or none."""
        self.unread.difference_update(choices)
        return next((word for word in self.words if word in choices), "")

    def refused(self) -> NotModelled:
        return NotModelled(f"the simulator does not model {self.opcode} at {self.line}")
