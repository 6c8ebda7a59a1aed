"""TTIR as data."""

import math
import re
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from kernfuzz.simulator.report import Line, NotModelled

# Integers have no sign in the IR: the op says how to read them.
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "i1": np.bool_,
        "i8": np.int8,
        "i16": np.int16,
        "i32": np.int32,
        "i64": np.int64,
        "f16": np.float16,
        "f32": np.float32,
        "f64": np.float64,
        "bf16": ml_dtypes.bfloat16,
        "f8E4M3FN": ml_dtypes.float8_e4m3fn,
        "f8E5M2": ml_dtypes.float8_e5m2,
    }.items()
}
_POINTER = "!tt.ptr<"
_ADDRESS_SPACE = re.compile(r', "?\d+"?$')  # a number, or a name that the parser has set aside
UNKNOWN_LINE = Line("an unknown line", 0)


@attrs.frozen
class Type:
    shape: tuple[int, ...]
    element: str

    @property
    def is_pointer(self) -> bool:
        return self.element.startswith(_POINTER)

    @property
    def pointee(self) -> "Type":
        return Type(self.shape, _ADDRESS_SPACE.sub("", self.element[len(_POINTER) : -1]))

    @property
    def dtype(self) -> np.dtype:
        if self.is_pointer:
            return DTYPES["i64"]
        if self.element not in DTYPES:
            raise NotModelled(f"the simulator does not model the type {self.element}")
        return DTYPES[self.element]

    @property
    def lanes(self) -> int:
        return math.prod(self.shape)


@attrs.define(eq=False)
class Value:
    type: Type
    used: bool = False


@attrs.define(eq=False)
class BasicBlock:
    label: str
    parameters: list[Value] = attrs.field(factory=list)
    ops: list["Op"] = attrs.field(factory=list)


@attrs.define(eq=False)
class Op:
    name: str
    operands: list[Value]
    results: list[Value] = attrs.field(factory=list)
    attributes: dict[str, Any] = attrs.field(factory=dict)
    regions: list[list[BasicBlock]] = attrs.field(factory=list)
    successors: list[str] = attrs.field(factory=list)
    # Its own, and then those of the calls that Triton has inlined. Lines of Triton's library are left out.
    located: tuple[Line, ...] = ()
    callers: tuple[Line, ...] = ()  # of the call of its function that is being flattened
    combiner: Any = None  # the code of its region, if that is a function of scalars

    @property
    def lines(self) -> tuple[Line, ...]:
        return self.located + self.callers

    @property
    def line(self) -> Line:
        return self.lines[0] if self.lines else UNKNOWN_LINE

    @property
    def type(self) -> Type:
        return self.results[0].type

    def operand(self, position: int) -> Type:
        return self.operands[position].type

    def refused(self, what: str = "") -> NotModelled:
        return NotModelled(f"the simulator does not model {what or self.name} (at {self.line})")
