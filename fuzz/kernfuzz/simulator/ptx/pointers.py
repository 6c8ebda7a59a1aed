"""What a kernel's text says of its accesses: where they may point, and which are meant to meet others."""

import collections
from collections.abc import Hashable, Sequence

from kernfuzz.simulator.ptx.ir import Address, Label, Number, Op, Register, Scalar, registers_in
from kernfuzz.simulator.ptx.text import Variable

# Where a pointer comes from: a variable, or the bytes at an offset in a parameter. None is anywhere.
Source = tuple[Variable, int] | None
_WRITING = ("st", "atom", "red")
# What they make of a pointer is none.
_SCALING = ("mul", "shl", "shr", "div", "rem", "setp", "cvt")
# A plain load is a first guess for these, or a test of whether they are needed at all.
_RETRIED = {"cas", "min", "max"}
_DEEPEST = 12


def _writes(op: Op) -> bool:
    return op.name in _WRITING or op.opcode.startswith("wmma.store")


def _sources_of(operand: Scalar, known: dict[Register, set[Source]]) -> set[Source]:
    base = operand.base if isinstance(operand, Address) else operand
    return {(base, 0)} if isinstance(base, Variable) else known[base] if isinstance(base, Register) else set()


def _made_by(op: Op, position: int, known: dict[Register, set[Source]]) -> set[Source]:
    if op.name in ("ld", "ldu", "atom") and any(isinstance(each, Address) for each in op.operands):
        base = op.address.base
        if isinstance(base, Variable) and base.space == "param":
            return {(base, op.address.offset + 8 * position)}
        return {None}
    if op.name in _SCALING:
        return set()
    if op.name == "mov" and len(op.sources) > 1:
        return {None}
    return set().union(*(_sources_of(each, known) for each in op.sources[2 if op.name == "mad" else 0 :]))


def written_through(ops: Sequence[Op]) -> set[Source]:
    """Loads from all else cannot race, and are not recorded."""
    known: dict[Register, set[Source]] = collections.defaultdict(set)
    wide = [
        (op, position, result)
        for op in ops
        for position, result in enumerate(op.results)
        if isinstance(result, Register) and result.held.itemsize == 8
    ]
    growing = True
    while growing:
        growing = False
        for op, position, result in wide:
            if not (arriving := _made_by(op, position, known)) <= known[result]:
                known[result] |= arriving
                growing = True
    writes = [op for op in ops if _writes(op) and not {"shared", "local", "param"} & set(op.words)]
    addresses = [each for op in writes for each in op.operands if isinstance(each, Address)]
    return set().union(*(_sources_of(each, known) or {None} for each in addresses))


class _Values:
    """Equal for registers that are computed alike, whichever space their address is of."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._makers: dict[Register, list[Op]] = collections.defaultdict(list)
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Register, Hashable] = {}
        for op in ops:
            for result in registers_in(op.results):
                self._makers[result].append(op)

    def _maker(self, operand: Scalar) -> Op | None:
        """The only op that writes it, unless that reads it too."""
        makers = self._makers[operand] if isinstance(operand, Register) else []
        return makers[0] if len(makers) == 1 and operand not in makers[0].sources else None

    def is_fixed(self, operand: Scalar, depth: int = 0) -> bool:
        """Whether it is computed in one way, whichever path a thread took."""
        operand = operand.base if isinstance(operand, Address) else operand
        if not isinstance(operand, Register):
            return True
        op = self._maker(operand)
        return bool(op and depth < _DEEPEST // 2 and all(self.is_fixed(x, depth + 1) for x in op.sources))

    def of(self, operand: Scalar, depth: int = 0) -> Hashable:
        if isinstance(operand, Address):
            op = self._maker(operand.base)
            if op and op.name == "add" and isinstance(step := op.sources[1], Number):
                return self.of(Address(op.sources[0], operand.offset + int(step)))  # type: ignore[arg-type]
            if op and op.name == "cvta":
                return self.of(Address(op.sources[0], operand.offset))  # type: ignore[arg-type]
            return self.of(operand.base), operand.offset
        if not (isinstance(operand, Register) and (op := self._maker(operand))) or depth > _DEEPEST:
            return operand
        if operand not in self._known:
            if op.name in ("mov", "cvta") and len(op.sources) == len(op.results) == 1:
                self._known[operand] = self.of(op.sources[0], depth + 1)
            else:
                key = (
                    op.opcode,
                    op.results.index(operand),
                    *(self.of(each, depth + 1) for each in op.sources),
                )
                self._known[operand] = self._numbers.setdefault(key, len(self._numbers))
        return self._known[operand]


def _waits_on_shared_memory(code: Sequence[Op | Label]) -> bool:
    """Whether some loop loads volatile shared memory, stores none, and has no arithmetic on floats."""
    positions = {each: position for position, each in enumerate(code) if isinstance(each, Label)}
    for end, op in enumerate(code):
        if isinstance(op, Op) and op.name == "bra" and isinstance(label := op.operands[0], Label):
            body = [each for each in code[positions[label] : end] if isinstance(each, Op)]
            volatile = {each.name for each in body if {"volatile", "shared"} <= set(each.words)}
            if volatile == {"ld"} and not any(type.is_float for each in body for type in each.types):
                return True
    return False


def mark_accesses(code: Sequence[Op | Label]) -> None:
    """Volatile shared memory counts only where threads wait on it. Otherwise it assumes a warp is in step."""
    ops = [each for each in code if isinstance(each, Op)]
    read = {register for op in ops for register in registers_in([*op.sources, op.guard])}
    waits = any("volatile" in op.words for op in ops) and _waits_on_shared_memory(code)
    values, retried = _Values(ops), set()
    for op in reversed(ops):
        words = set(op.words)
        op.observed = any(result in read for result in registers_in(op.results))
        if not any(isinstance(each, Address) for each in op.operands):
            continue
        op.used = tuple(result in read for result in op.results if op.name == "ld")
        op.common = op.name == "ld" and (
            "shared" in words or ("global" in words and values.is_fixed(op.address))
        )
        if op.name in ("atom", "red") and words & _RETRIED:
            retried.add(values.of(op.address))
        elif op.name == "mbarrier":
            op.atomic = "test_wait" in words
        elif op.name in ("ld", "st"):
            op.atomic = bool(words & {"relaxed", "acquire", "release"}) or (
                "volatile" in words and (waits or "shared" not in words)
            )
            if op.name == "ld" and retried and not op.atomic and values.of(op.address) in retried:
                op.atomic, op.observed = True, False


def swaps_words(ops: Sequence[Op]) -> bool:
    """An atomic on fewer than 32 bits is often a swap of the word around them."""
    return any(op.name == "atom" and "cas" in op.words and "b32" in op.words for op in ops)
