"""Arithmetic on integers. It wraps, unless the op saturates."""

import functools
from typing import Any

import numpy as np

from kernfuzz.simulator.numbers import high_product, signed_high_product, unsigned
from kernfuzz.simulator.ptx.ir import PRED, S32, U32, Op, Type
from kernfuzz.simulator.ptx.ops.table import Form, Function, alike, models

integer = functools.partial(models, floats=False)


def _wider(type: Type) -> Type:
    return Type(np.dtype(f"{type.dtype.kind}{2 * type.size}"))


def _saturating(function: Function) -> Function:
    return lambda a, b: np.clip(function(a.astype(np.int64), b), -(2**31), 2**31 - 1)


def _with_carry(a: np.ndarray, b: np.ndarray, carry: Any = False) -> tuple[np.ndarray, np.ndarray]:
    total = a + b + carry
    return total, (total < a) | ((total == a) & carry)


def _with_borrow(a: np.ndarray, b: np.ndarray, borrow: Any = False) -> tuple[np.ndarray, np.ndarray]:
    return a - b - borrow, (a < b) | ((a == b) & borrow)


@integer("add", "sub", "addc", "subc")
def _sum(op: Op) -> Form:
    adds, bits = op.name.startswith("add"), Type(op.type.held)
    if op.word("cc") or op.name.endswith("c"):
        return Form(_with_carry if adds else _with_borrow, [bits, bits, PRED], [bits, PRED])
    function = np.add if adds else np.subtract
    return alike(op, _saturating(function)) if op.word("sat") else alike(op, function)._replace(on_bits=True)


def _product(op: Op) -> tuple[Function, Type]:
    """A function of the op's type that gives bits, and the type of those."""
    half, wide = op.word("lo", "hi", "wide"), _wider(op.type) if op.type.size < 8 else op.type
    if op.name.endswith("24"):
        shift = 16 if half == "hi" else 0
        return lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(
            np.uint32
        ), U32
    if half == "wide":
        return lambda a, b: unsigned(np.multiply(a, b, dtype=wide.dtype)), Type(wide.held)
    high = signed_high_product if op.type.dtype.kind == "i" else high_product
    return lambda a, b: unsigned(high(a, b) if half == "hi" else a * b), Type(op.type.held)


@integer("mul", "mul24")
def _multiply(op: Op) -> Form:
    product, result = _product(op)
    if op.name == "mul" and op.word("lo"):
        return alike(op, np.multiply)._replace(on_bits=True)
    return Form(product, [op.type], [result])


@integer("mad", "mad24", "madc")
def _multiply_and_add(op: Op) -> Form:
    product, result = _product(op)
    takes = [op.type, op.type, result, PRED]
    if op.word("cc") or op.name == "madc":
        return Form(lambda a, b, *rest: _with_carry(product(a, b), *rest), takes, [result, PRED])
    if op.name == "mad" and op.word("lo"):
        return alike(op, lambda a, b, c: a * b + c)._replace(on_bits=True)
    return Form(lambda a, b, c: product(a, b) + c, takes, [result])


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Towards zero."""
    return a // b if a.dtype.kind == "u" or min(a.min(), b.min()) >= 0 else (a - np.fmod(a, b)) // b


_PLAIN: dict[str, Function] = {
    "div": _quotient,
    "rem": lambda a, b: a - _quotient(a, b) * b,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "sad": lambda a, b, c: c + np.maximum(a, b) - np.minimum(a, b),
}


@integer(*_PLAIN)
def _plain(op: Op) -> Form:
    return alike(op, _PLAIN[op.name])


@integer("vabsdiff4")
def _differences_of_bytes(op: Op) -> Form:
    """The one op on bytes in a word that the compiler does not write out. It is unsigned there."""
    if op.types != [U32] * 3:
        raise op.refused()
    four = Type(np.dtype(np.uint8), 4)
    if op.word("add"):
        return Form(lambda a, b, c: _PLAIN["sad"](a, b, 0).sum(1) + c, [four, four, U32], [U32])
    return Form(lambda a, b, c: _PLAIN["sad"](a, b, 0), [four, four, U32], [four])


@integer("dp4a", "dp2a")
def _dot_of_bytes(op: Op) -> Form:
    count, start = int(op.name[2]), 2 if op.word("lo", "hi") == "hi" else 0
    left, right = (type.dtype.kind for type in op.types)
    takes = [Type(np.dtype(f"{left}{4 // count}"), count), Type(np.dtype(f"{right}1"), 4), S32]
    return Form(
        lambda a, b, c: np.multiply(a, b[:, start : start + count], dtype=int).sum(1) + c, takes, [S32]
    )
