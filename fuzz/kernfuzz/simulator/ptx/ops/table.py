"""The table of opcodes. An entry turns an op into a function of its sources' arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernfuzz.simulator.ptx.gates import Gate
from kernfuzz.simulator.ptx.ir import Op, Type

Function = Callable[..., Any]
# They steer caches, or say what the simulator checks anyway.
_HINTS = ("L1::", "L2::", "shared::cta")
_IGNORED = {"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "uni", "weak", "sync", "aligned"}


class Form(NamedTuple):
    function: Function  # with several results it returns a sequence of them, of which the op may take fewer
    takes: Sequence[Type | None]  # the last stands for all later sources. None is a register as it is.
    gives: Sequence[Type]
    with_group: bool = False  # it takes the group first
    on_bits: bool = False  # it takes and gives registers as they are held, whatever the types
    gate: Gate | None = None


Builder = Callable[[Op], Form]
# By the opcode's first word, and whether its type is a float; None is for either.
OPCODES: dict[tuple[str, bool | None], Builder] = {}


def models(*names: str, floats: bool | None = None) -> Callable[[Builder], Builder]:
    def add(build: Builder) -> Builder:
        OPCODES.update({(name, floats): build for name in names})
        return build

    return add


def form_of(op: Op) -> Form:
    """Raises NotModelled for an opcode that is not listed, or has a word that its entry does not know."""
    build = OPCODES.get((op.name, bool(op.types) and op.type.is_float)) or OPCODES.get((op.name, None))
    if build is None:
        raise op.refused()
    form = build(op)
    if any(not word.startswith(_HINTS) for word in op.unread - _IGNORED):
        raise op.refused()
    return form


def alike(op: Op, function: Function) -> Form:
    """For sources and a result that all have the op's type."""
    if len(op.types) > 1:
        raise op.refused()
    return Form(function, [op.type], [op.type])
