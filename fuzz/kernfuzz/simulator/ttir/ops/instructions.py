"""PTX's instructions on registers. A register has 64 bits a lane, and an opcode says how to read them.

Approximate forms are computed in float64 and rounded once, so a GPU's may be a few ulps off.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import ml_dtypes
import numpy as np

from kernfuzz.simulator.numbers import (
    TO_WHOLE,
    as_tf32,
    directed,
    high_product,
    leading_zeros,
    permuted_bytes,
    reversed_bits,
    saturated,
    signed_high_product,
    sticky_sum,
    unsigned,
)
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ops.table import Function


class Unknown(Exception):
    """Assembly that is not modelled. Its argument is the part that is not."""


@attrs.frozen
class Format:
    dtype: np.dtype = attrs.field(converter=np.dtype)
    width: int  # of one value, in bits
    count: int = 1  # of values in a register, the first in its lowest bits

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    def read(self, register: np.ndarray) -> np.ndarray:
        """With one more axis, along the register."""
        parts = register[..., None] >> self._shifts & np.uint64(2**self.width - 1)
        return parts.astype(BITS[self.dtype.itemsize]).view(self.dtype)

    def written(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(self.dtype, copy=False)
        if self.dtype.kind == "i" and self.count == 1:  # its sign fills a wider register
            return values[..., 0].astype(np.uint64)
        return np.asarray(np.bitwise_or.reduce(unsigned(values).astype(np.uint64) << self._shifts, -1))

    @property
    def _shifts(self) -> np.ndarray:
        return np.arange(self.count, dtype=np.uint64) * np.uint64(self.width)


FORMATS = {
    **{f"{kind}{8 * size}": Format(f"u{size}", 8 * size) for kind in "bu" for size in BITS},
    **{f"s{8 * size}": Format(f"i{size}", 8 * size) for size in BITS},
    **{f"f{8 * size}": Format(f"f{size}", 8 * size) for size in (2, 4, 8)},
    "pred": Format(bool, 1),
    "bf16": Format(ml_dtypes.bfloat16, 16),
    "tf32": Format(np.float32, 32),
    "f16x2": Format(np.float16, 16, 2),
    "f32x2": Format(np.float32, 32, 2),
    "bf16x2": Format(ml_dtypes.bfloat16, 16, 2),
    "e4m3x2": Format(ml_dtypes.float8_e4m3fn, 8, 2),
    "e5m2x2": Format(ml_dtypes.float8_e5m2, 8, 2),
    "e2m1x2": Format(ml_dtypes.float4_e2m1fn, 4, 2),
}
_ROUNDINGS = {"rn": "rn", "rz": "rz", "rp": "ru", "rm": "rd"}


class Opcode:
    """Such as `cvt.rn.f16.f32`. A modifier that no one takes makes the instruction unknown."""

    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = [part for part in parts if part in FORMATS]
        self.modifiers = {part for part in parts if part not in FORMATS}
        if not self.types:
            raise Unknown(text)
        self.format = FORMATS[self.types[-1]]  # of the operands

    def take(self, *modifiers: str) -> str:
        found = next((each for each in modifiers if each in self.modifiers), "")
        self.modifiers.discard(found)
        return found


Builder = Callable[[Opcode], Function | None]


def _typed(function: Function, source: Format, result: Format | None = None) -> Function:
    return lambda *registers: (result or source).written(function(*map(source.read, registers)))


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal, np.copysign(np.zeros_like(x), x), x)


def _to_unit(x: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(x, 0), 1)


_OF_FLOATS: dict[str, Function] = {
    "add": sticky_sum,
    "sub": lambda a, b: sticky_sum(a, -b),
    "mul": np.multiply,
    "fma": lambda a, b, c: sticky_sum(a * b, c),
    "mad": lambda a, b, c: sticky_sum(a * b, c),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
    "abs": np.abs,
    "neg": np.negative,
    "min": lambda *parts: functools.reduce(np.fmin, parts),
    "max": lambda *parts: functools.reduce(np.fmax, parts),
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_WITH_NAN: dict[str, Function] = {
    "min": lambda *parts: functools.reduce(np.minimum, parts),
    "max": lambda *parts: functools.reduce(np.maximum, parts),
}
_OF_INTEGERS: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": np.logical_not,
    "popc": np.bitwise_count,
    "clz": leading_zeros,
    "brev": reversed_bits,
}


def _arithmetic(opcode: Opcode) -> Function | None:
    form = opcode.format
    function = (_WITH_NAN if opcode.take("NaN") else _OF_FLOATS if form.is_float else _OF_INTEGERS).get(
        opcode.name
    )
    if function is None or not form.is_float:
        return function and _typed(function, form)
    mode = _ROUNDINGS.get(opcode.take(*_ROUNDINGS, "approx", "full"), "rn")
    flush: Function = _flushed if opcode.take("ftz") else np.asarray
    limit: Function = _to_unit if opcode.take("sat") else np.asarray
    wide = float if mode == "rn" and (form.width < 64 or opcode.name not in ("fma", "mad")) else np.longdouble

    def compute(*operands: np.ndarray) -> Any:
        exact = function(*(flush(x).astype(float).astype(wide) for x in operands))
        return flush(directed(limit(exact), form.dtype, mode))

    return _typed(compute, form)


def _product(opcode: Opcode) -> Function | None:
    form, part = opcode.format, opcode.take("lo", "hi", "wide")
    if form.is_float:
        return _arithmetic(opcode)
    result = FORMATS.get(f"{opcode.types[0][0]}{2 * form.width}") if part == "wide" else form
    if not part or result is None:
        return None
    high: Function = signed_high_product if form.dtype.kind == "i" else high_product
    multiply = high if part == "hi" else functools.partial(np.multiply, dtype=result.dtype)
    product = _typed(multiply, form, result)
    return product if opcode.name == "mul" else lambda a, b, c: product(a, b) + c


def _shift(opcode: Opcode) -> Function:
    """numpy, as PTX, shifts everything out by an amount that is too large."""
    form, shift = opcode.format, np.left_shift if opcode.name == "shl" else np.right_shift
    return lambda a, by: form.written(
        shift(form.read(a), np.minimum(_word(by), 64).astype(form.dtype)[..., None])
    )


def _word(register: np.ndarray) -> np.ndarray:
    return register & np.uint64(0xFFFFFFFF)


def _funnel(opcode: Opcode) -> Function:
    left, wraps = opcode.take("l", "r") == "l", opcode.take("wrap", "clamp") == "wrap"

    def shift(low: np.ndarray, high: np.ndarray, by: np.ndarray) -> np.ndarray:
        both, by = high << 32 | _word(low), by & 31 if wraps else np.minimum(_word(by), 32)
        return both << by >> 32 if left else _word(both >> by)

    return shift


def _by_table(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    rows = [
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) * (table >> n & 1)
        for n in range(8)
    ]
    return functools.reduce(np.bitwise_or, rows)


def _ones(count: np.ndarray) -> np.ndarray:
    return ~(~np.uint64(0) << (count & 255))


def _field(opcode: Opcode) -> Function:
    form = opcode.format

    def extract(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        wide = form.read(x)[..., 0].astype(f"{form.dtype.kind}8")
        moved, kept = (wide >> (start & 255).astype(wide.dtype)).view(np.uint64), _ones(length)
        negative = (moved & kept & ~(kept >> 1) != 0) & (form.dtype.kind == "i")
        return np.where(negative, moved | ~kept, moved & kept)

    return extract


def _inserted(field: np.ndarray, x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    place = _ones(length) << (start & 255)
    return np.asarray(x & ~place | field << (start & 255) & place)


_ORDERS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda a, b: (a == a) & (b == b),
}
# These also hold where an operand is NaN.
_NEGATION_OF = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def _compare(opcode: Opcode) -> Function | None:
    form, order = opcode.format, opcode.take(*_ORDERS, *_NEGATION_OF)
    if not order or form.count > 1:
        return None
    holds = _ORDERS[_NEGATION_OF.get(order, order)]
    return _typed(lambda a, b: holds(a, b) != (order in _NEGATION_OF), form, FORMATS["pred"])


def _to_floats(opcode: Opcode, result: Format) -> Function | None:
    if opcode.types[0] == "tf32":
        return (
            (lambda x: as_tf32(unsigned(x) + np.uint32(0x1000) * np.isfinite(x)))
            if opcode.take("rna")
            else None
        )
    mode = _ROUNDINGS.get(opcode.take(*_ROUNDINGS), "rn")
    to_whole = opcode.take(*(f"{each}i" for each in _ROUNDINGS))
    steps: list[Function] = [TO_WHOLE[_ROUNDINGS[to_whole[:2]]]] if to_whole else []
    largest = float(ml_dtypes.finfo(result.dtype).max)
    limits: dict[str, Function] = {
        "relu": lambda x: np.maximum(x, 0),
        "sat": _to_unit,
        "satfinite": lambda x: np.clip(x, -largest, largest),
    }
    steps += [limit for name, limit in limits.items() if opcode.take(name)]
    if result.width < 8:  # the format has no NaN
        steps.append(lambda x: np.where(np.isnan(x), largest, x))
    wide = float if opcode.format.is_float or opcode.format.width < 64 else np.longdouble
    return lambda x: directed(
        functools.reduce(lambda x, step: step(x), steps, x.astype(wide)), result.dtype, mode
    )


def _to_integers(opcode: Opcode, result: Format) -> Function | None:
    if not opcode.format.is_float:
        ends = np.iinfo(result.dtype)
        return (lambda x: np.clip(x, ends.min, ends.max)) if opcode.take("sat") else np.asarray
    opcode.take("sat")  # as it does anyway
    mode = _ROUNDINGS.get(opcode.take(*(f"{each}i" for each in _ROUNDINGS))[:2])
    return (lambda x: saturated(TO_WHOLE[mode](x.astype(float)), result.dtype)) if mode else None


def _convert(opcode: Opcode) -> Function | None:
    result, source = FORMATS[opcode.types[0]], opcode.format
    convert = (_to_floats if result.is_float else _to_integers)(opcode, result)
    if convert is None:
        return None
    flushes = bool(opcode.take("ftz"))
    before, after = (
        _flushed if flushes and each == FORMATS["f32"] else np.asarray for each in (source, result)
    )

    def compute(*parts: np.ndarray) -> Any:
        """Of two operands, the first goes to the upper half."""
        return after(convert(before(np.concatenate(np.broadcast_arrays(*parts[::-1]), -1))))

    return _typed(compute, source, result)


INSTRUCTIONS: dict[str, Builder] = {
    **dict.fromkeys((*_OF_FLOATS, *_OF_INTEGERS), _arithmetic),
    "mul": _product,
    "mad": _product,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel,
    "bfe": _field,
    "bfi": lambda opcode: _inserted,
    "lop3": lambda opcode: _by_table,
    "prmt": lambda opcode: permuted_bytes,
    "mov": lambda opcode: np.asarray,
    "selp": lambda opcode: lambda yes, no, condition: np.where(condition & 1, yes, no),
    "setp": _compare,
    "cvt": _convert,
}


def instruction(text: str) -> tuple[Function, Format]:
    """The function of an opcode on registers, and the format of its operands."""
    opcode = Opcode(text)
    function = INSTRUCTIONS[opcode.name](opcode) if opcode.name in INSTRUCTIONS else None
    if function is None or opcode.modifiers or len(opcode.types) != 1 + (opcode.name == "cvt"):
        raise Unknown(text)
    return function, opcode.format
