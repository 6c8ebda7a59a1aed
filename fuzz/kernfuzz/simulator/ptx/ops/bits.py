"""Logic, shifts and fields of bits. numpy, like PTX, shifts every bit out by a count that is too large."""

import numpy as np

from kernfuzz.simulator.numbers import leading_zeros, permuted_bytes, reversed_bits
from kernfuzz.simulator.ptx.ir import S32, U32, Number, Op
from kernfuzz.simulator.ptx.ops.table import Form, Function, alike, models

_LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_NONE = 2**32 - 1


@models(*_LOGIC)
def _logic(op: Op) -> Form:
    return alike(op, _LOGIC[op.name])._replace(on_bits=True)


@models("cnot")
def _is_zero(op: Op) -> Form:
    return alike(op, lambda a: a == 0)


@models("lop3")
def _by_table(op: Op) -> Form:
    if not isinstance(table := op.sources[3], Number) or len(op.sources) > 4:
        raise op.refused()
    rows = [row for row in range(8) if int(table) >> row & 1]

    def combined(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = a & 0
        for row in rows:
            result = result | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
        return result

    return alike(op, combined)


@models("shl", "shr")
def _shift(op: Op) -> Form:
    function, dtype = np.left_shift if op.name == "shl" else np.right_shift, op.type.dtype
    if dtype == np.uint32 or dtype == np.uint64:
        return Form(function, [op.type, U32], [op.type], on_bits=True)
    return Form(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), [op.type, U32], [op.type])


@models("shf")
def _funnel(op: Op) -> Form:
    left, clamps = op.word("l", "r") == "l", op.word("clamp", "wrap") == "clamp"

    def shifted(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        both, count = high.astype(np.uint64) << 32 | low, np.minimum(count, 32) if clamps else count & 31
        return both << count >> 32 if left else both >> count

    return alike(op, shifted)


@models("popc", "clz", "bfind")
def _count(op: Op) -> Form:
    width, as_shift = 8 * op.type.size, op.word("shiftamt")

    def highest(a: np.ndarray) -> np.ndarray:
        length = width - leading_zeros(np.where(a < 0, ~a, a)).astype(np.uint32)
        return np.where(length == 0, _NONE, width - length if as_shift else length - 1)

    functions = {"popc": np.bitwise_count, "clz": leading_zeros, "bfind": highest}
    return Form(functions[op.name], [op.type], [U32])  # type: ignore[arg-type]


@models("brev")
def _reverse(op: Op) -> Form:
    return alike(op, reversed_bits)


def _ones(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (dtype.type(1) << count.astype(dtype)) - dtype.type(1)


@models("bfe")
def _extract(op: Op) -> Form:
    width, dtype = 8 * op.type.size, op.type.dtype

    def field(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (width - np.minimum(length & 255, width)).astype(dtype)
        return a >> (start & 255).astype(dtype) << spare >> spare

    return Form(field, [op.type, U32], [op.type])


@models("bfi")
def _insert(op: Op) -> Form:
    def inserted(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _ones(length & 255, b.dtype) << (start & 255)
        return b & ~mask | a << (start & 255) & mask

    return Form(inserted, [op.type, op.type, U32], [op.type])


@models("bmsk", "szext")
def _by_length(op: Op) -> Form:
    clamps, dtype = op.word("clamp", "wrap") == "clamp", op.type.dtype

    def limited(count: np.ndarray) -> np.ndarray:
        return np.minimum(count, 32) if clamps else count & 31

    def extended(a: np.ndarray, length: np.ndarray) -> np.ndarray:
        spare = (32 - limited(length)).astype(dtype)
        return a << spare >> spare

    if op.name == "szext":
        return Form(extended, [op.type, U32], [op.type])
    return alike(op, lambda start, length: _ones(limited(length), dtype) << limited(start))


@models("fns")
def _find_nth_set(op: Op) -> Form:
    positions = np.arange(32, dtype=np.uint32)

    def found(mask: np.ndarray, base: np.ndarray, offset: np.ndarray) -> np.ndarray:
        mask, base, offset = (each[:, None] for each in np.broadcast_arrays(mask, base, offset))
        side = np.where(
            offset > 0, positions >= base, np.where(offset < 0, positions <= base, positions == base)
        )
        ones = (mask >> positions & 1).astype(bool) & side
        rank = np.where(offset < 0, np.cumsum(ones[:, ::-1], 1)[:, ::-1], np.cumsum(ones, 1))
        hits = ones & (rank == np.maximum(np.abs(offset), 1))
        return np.where(hits.any(1), hits.argmax(1), _NONE)

    return Form(found, [U32, U32, S32], [U32])


@models("prmt")
def _permute(op: Op) -> Form:
    return alike(op, lambda *words: permuted_bytes(*(each.astype(np.uint64) for each in words)))
