"""A kernel as the scheduler runs it: blocks of steps over numbered registers.

A register holds one value for each program of a group, along axis 0. Any axis may have length 1 where the
values along it are equal, so what all programs share is computed once. No step writes into an array.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from kernfuzz.simulator.report import Line

# A step that needs more than values reads the first. A step without a result writes the second.
GROUP, NOWHERE = 0, 1
RESERVED_REGISTERS = 2

Plan = tuple[tuple[Callable[..., Any], tuple[int, ...], int, tuple[int, ...]], ...]


class Step(NamedTuple):
    function: Callable[..., Any]
    reads: tuple[int, ...]
    write: int
    op: Any = None  # what the front end made it from


@attrs.define(eq=False)
class Loop:
    line: Line
    counted: bool  # its rounds are known when it starts
    polls: bool = False  # it may be waiting for another program


@attrs.define(eq=False)
class Edge:
    target: "Block"
    values: list[int]  # the registers that become the target's parameters
    repeats: Loop | None = None
    way: tuple[Line, bool] | None = None  # as in `Report.branches`


@attrs.define(eq=False)
class Block:
    parameters: list[int] = attrs.field(factory=list)
    steps: list[Step] = attrs.field(factory=list)
    # With a condition, the first edge is for true and the second for false. With none, the program ends.
    condition: int | None = None
    edges: list[Edge] = attrs.field(factory=list)
    results: list[int] = attrs.field(factory=list)
    lines: set[Line] = attrs.field(factory=set)
    # `assemble` fills in the rest.
    position: int = 0
    live: tuple[int, ...] = ()  # the registers that hold something needed on entry, constants aside
    plan: Plan = ()


@attrs.frozen(eq=False)
class Code:
    # In the order of the source, so that programs which have parted meet again if the earliest runs first.
    blocks: Sequence[Block]
    registers: list[Any]  # as a program starts: the constants, and None
    polls: bool


def _needed_at_end(block: Block, live: dict[Block, set[int]]) -> set[int]:
    needed = {*block.results} if block.condition is None else {block.condition}
    for edge in block.edges:
        target = edge.target
        needed |= live[target].difference(target.parameters) if target.parameters else live[target]
        needed.update(edge.values)
        if edge.repeats and not edge.repeats.counted:  # the scheduler looks whether the round changed them
            needed.update(target.parameters)
    return needed


def live_registers(blocks: Sequence[Block]) -> dict[Block, set[int]]:
    live: dict[Block, set[int]] = {block: set() for block in blocks}
    growing = True
    while growing:
        growing, consulted = False, set[Block]()
        for block in reversed(blocks):
            needed = _needed_at_end(block, live)
            consulted.update(edge.target for edge in block.edges)
            for step in reversed(block.steps):
                needed.discard(step.write)
                needed.update(step.reads)
            needed.update(block.parameters)
            # Only a jump backwards consults a block before its turn, so code without one takes one round.
            growing |= block in consulted and len(needed) > len(live[block])
            live[block] = needed
    return live


def planned(steps: Sequence[Step], needed: set[int]) -> Plan:
    """Each step also lists what it was the last to read: freed at once, that memory is reused."""
    plan = []
    for function, reads, write, _ in reversed(steps):
        plan.append((function, reads, write, tuple(set(reads) - needed)))
        needed.update(reads)
    return tuple(reversed(plan))


def assemble(blocks: Sequence[Block], registers: Iterable[Any]) -> Code:
    registers, live = list(registers), live_registers(blocks)
    kept = {GROUP, *(number for number, value in enumerate(registers) if value is not None)}
    for position, block in enumerate(blocks):
        needed = _needed_at_end(block, live)
        needed |= kept
        block.plan = planned(block.steps, needed)
        block.position, block.live = position, tuple(live[block] - kept)
    polls = any(edge.repeats and edge.repeats.polls for block in blocks for edge in block.edges)
    return Code(blocks, registers, polls)
