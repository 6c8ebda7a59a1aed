"""Where a kernel's pointers come from, before it runs.

One from an argument has its tensor's number in its top bits, which must go when it becomes a number. One that
was made from an integer, or loaded, has no such tag, and must keep every bit.
"""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from kernfuzz.simulator.code import NOWHERE, Block, Step
from kernfuzz.simulator.memory import tags_of
from kernfuzz.simulator.ttir.flow import Facts, of_reads, spread
from kernfuzz.simulator.ttir.ir import Op, Type, Value
from kernfuzz.simulator.ttir.ops import OPS

ANYWHERE = -1
# The ops that turn their operand at this position into a number, if it is a pointer.
_REVEALING = {"tt.ptr_to_int": 0, "tt.store": 1}


def _makes_pointers(step: Step) -> bool:
    return step.op is not None and step.op.name in ("tt.int_to_ptr", "tt.load") and step.op.type.is_pointer


def _pointed_into(step: Step, facts: Facts[int]) -> frozenset[int]:
    if step.op is None or any(result.type.is_pointer for result in step.op.results):
        return frozenset([ANYWHERE]) if _makes_pointers(step) else of_reads(step, facts)
    return frozenset()


def origins(blocks: Sequence[Block]) -> Facts[int]:
    """For each pointer, the positions of the arguments that it may come from, or ANYWHERE."""
    own = {number: frozenset([position]) for position, number in enumerate(blocks[0].parameters)}
    return spread(blocks, own, _pointed_into)


def _revealed(step: Step, facts: Facts[int]) -> frozenset[int]:
    op = step.op
    if op is None or op.name not in _REVEALING or not op.operand(_REVEALING[op.name]).is_pointer:
        return frozenset()
    return facts[step.reads[_REVEALING[op.name] - len(op.operands)]]


def _of_integers(step: Step) -> Step:
    operands, position = list(step.op.operands), _REVEALING[step.op.name]
    operands[position] = Value(Type(operands[position].type.shape, "i64"))
    return step._replace(function=OPS[step.op.name].build(attrs.evolve(step.op, operands=operands)))


def _require_untagged(op: Op, pointers: np.ndarray) -> None:
    if tags_of(pointers).any():
        raise op.refused("a pointer that is no address, among pointers to tensors that become integers")


def keep_made_pointers_whole(blocks: Sequence[Block], facts: Facts[int]) -> None:
    """Where both kinds may reach one op, only the top bits tell them apart, so those must be free."""
    revealed = [_revealed(step, facts) for block in blocks for step in block.steps]
    mixed = any(ANYWHERE in each and len(each) > 1 for each in revealed)
    for block in blocks:
        steps = []
        for step in block.steps:
            steps.append(_of_integers(step) if _revealed(step, facts) == {ANYWHERE} else step)
            if mixed and _makes_pointers(step):
                steps.append(Step(functools.partial(_require_untagged, step.op), (step.write,), NOWHERE))
        block.steps = steps
