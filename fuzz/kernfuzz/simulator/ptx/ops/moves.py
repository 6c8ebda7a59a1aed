"""Moves, comparisons and selections."""

import numpy as np

from kernfuzz.simulator.numbers import widened
from kernfuzz.simulator.ptx.ir import PRED, Op, Type
from kernfuzz.simulator.ptx.ops.floats import flushed
from kernfuzz.simulator.ptx.ops.table import Form, Function, alike, models
from kernfuzz.simulator.regions import BITS

_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
# Each is true where its opposite is not, and so for NaN too.
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_JOINS: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@models("mov")
def _move(op: Op) -> Form:
    count = max(len(op.results), len(op.sources))
    if count == 1:
        return alike(op, np.asarray)._replace(on_bits=True)
    if op.type.size // count not in BITS or len(op.results) == len(op.sources):
        raise op.refused()
    part = Type(BITS[op.type.size // count])
    whole = Type(part.dtype, count)
    if len(op.results) > 1:
        return Form(lambda parts: list(parts.T), [whole], [part] * count)
    return Form(lambda *parts: np.stack(np.broadcast_arrays(*parts), 1), [part], [whole])


def _comparison(op: Op) -> Function:
    word, flushes = op.word(*_ORDERED, *_OPPOSITES, *_UNSIGNED), op.word("ftz")
    if not op.type.is_float:
        return np.not_equal if word == "ne" else _ORDERED[_UNSIGNED.get(word, word)]
    function, opposite = _ORDERED[_OPPOSITES.get(word, word)], word in _OPPOSITES

    def compare(*values: np.ndarray) -> np.ndarray:
        holds = function(*(widened(flushed(x) if flushes else x) for x in values))
        return ~holds if opposite else holds

    return compare


@models("setp")
def _set_predicate(op: Op) -> Form:
    compare, join = _comparison(op), _JOINS.get(op.word(*_JOINS))
    if not join and len(op.results) == 1:
        return Form(compare, [op.type], [PRED], on_bits=op.type.dtype == op.type.held)

    def both(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> list[np.ndarray]:
        holds = compare(a, b)
        pair = list(holds.T) if op.type.packed > 1 else [holds, ~holds]
        return [join(each, *other) for each in pair] if join else pair

    return Form(both, [op.type, op.type, PRED], [PRED, PRED])


@models("set")
def _set(op: Op) -> Form:
    """True is 1 as a float, and all ones as an integer."""
    compare, join, (result, source) = _comparison(op), _JOINS.get(op.word(*_JOINS)), op.types
    if source.packed > result.packed:
        result = Type(BITS[2], 2)
    true = np.array(1 if result.is_float else -1).astype(result.dtype)

    def chosen(a: np.ndarray, b: np.ndarray, *other: np.ndarray) -> np.ndarray:
        holds = join(compare(a, b).T, *other).T if join else compare(a, b)
        return np.where(holds, true, np.zeros_like(true))

    return Form(chosen, [source, source, PRED], [result])


@models("selp")
def _select(op: Op) -> Form:
    return Form(lambda a, b, holds: np.where(holds, a, b), [op.type, op.type, PRED], [op.type], on_bits=True)


@models("slct")
def _select_by_sign(op: Op) -> Form:
    result, sign = op.types
    return Form(lambda a, b, c: np.where(c >= 0, a, b), [result, result, sign], [result])
