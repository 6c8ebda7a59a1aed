"""Running a launch's programs: which group goes next, and when none can go on.

The programs of a wave run in step, so all of them load before any stores, which is the order that loses most
updates. A group that may be waiting for another steps aside after each round of its loop. When a whole turn
leaves memory as it was, the next wave starts; a launch hangs only if it is stuck with every program started.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.simulator.code import Block, Code, Edge, Loop
from kernfuzz.simulator.group import Group, merged
from kernfuzz.simulator.memory import Memory
from kernfuzz.simulator.report import Line, NotModelled, Stopped

STUCK = "stuck"  # the symptom of a hang that is seen, not timed
# After this many rounds, a loop is endless if that is also more than the square of all that it could be
# counting: elements, programs, and the distance between any two numbers that it compared at first.
SUSPECT_ROUNDS = 2**15
# Some seconds' worth.
MOST_ROUNDS = 2**18

Waiting = dict[Block, list[Group]]


def _position(block: Block) -> int:
    return block.position


def _same(old: np.ndarray, new: np.ndarray) -> bool:
    return old is new or (old.shape == new.shape and old.tobytes() == new.tobytes())


class Scheduler:
    unwritten = 0  # the byte that fills a register until it is written

    def __init__(self, code: Code, memory: Memory) -> None:
        self.code, self.memory = code, memory
        self.taken: set[Edge] = set()
        self.ended: list[tuple[np.ndarray, list[np.ndarray]]] = []  # programs, and their results
        self._ready: Waiting = collections.defaultdict(list)
        self._aside: Waiting = collections.defaultdict(list)
        self._moved = False  # in this turn, some program got further or changed its loop's values
        self._rounds: dict[Loop, int] = {}
        self._distances: dict[Loop, float] = {}

    def run(self, waves: Iterator[np.ndarray], arguments: Sequence[np.ndarray]) -> None:
        memory, changes = self.memory, self.memory.changes
        while True:
            if not self._aside or memory.changes == changes:
                if (programs := next(waves, None)) is not None:
                    self._start(programs, arguments)
                elif not self._aside:
                    return
                elif not self._moved:
                    self._deadlock()
            for block, groups in self._aside.items():
                self._ready[block] += groups
            self._aside.clear()
            self._moved, changes = False, memory.changes
            while self._ready or self._resume():
                block = min(self._ready, key=_position)
                self._run_block(block, merged(self._ready.pop(block), block.live))

    def _resume(self) -> bool:
        """When nothing is ready: whether programs that an executor held back now are."""
        return False

    def _start(self, programs: np.ndarray, arguments: Sequence[np.ndarray]) -> None:
        entry, registers = self.code.blocks[0], self.code.registers.copy()
        for number, value in zip(entry.parameters, arguments, strict=True):
            registers[number] = value
        self._ready[entry].append(Group(self, programs, registers))

    def _run_block(self, block: Block, group: Group) -> None:
        group.run(block.plan)
        if not block.edges:
            self._moved = True
            if block.results:
                self.ended.append((group.programs, [group.registers[number] for number in block.results]))
        elif block.condition is None:
            self._follow(block.edges[0], group)
        else:
            condition = group.registers[block.condition]
            count = np.count_nonzero(condition)
            if count in (0, len(condition)):
                self._follow(block.edges[not count], group)
                return
            for edge, chosen in zip(block.edges, (condition, ~condition), strict=True):
                needed = {*edge.target.live}.difference(edge.target.parameters).union(edge.values)
                self._follow(edge, group.part(np.flatnonzero(chosen), tuple(needed)))

    def _follow(self, edge: Edge, group: Group) -> None:
        self.taken.add(edge)
        registers, target, waiting = group.registers, edge.target, self._ready
        values = [registers[number] for number in edge.values]
        if loop := edge.repeats:
            self._count_round(loop)
            if not loop.counted:
                still = all(map(_same, (registers[number] for number in target.parameters), values))
                self._moved |= not still
                self.memory.compares_stores |= still
                if still or loop.polls:
                    waiting, self._waits_at = self._aside, loop
        for number, value in zip(target.parameters, values, strict=True):
            registers[number] = value
        waiting[target].append(group)

    def enter(self, loop: Loop) -> None:
        self._rounds[loop] = 0

    def note_comparison(self, loop: Loop, left: np.ndarray, right: np.ndarray) -> None:
        """Floats may be any number of steps apart."""
        if not self._rounds[loop]:
            apart = np.abs(left.astype(float) - right).max() if left.dtype.kind in "ib" else np.inf
            self._distances[loop] = max(self._distances.get(loop, 0.0), float(apart))

    def _count_round(self, loop: Loop) -> None:
        rounds = self._rounds[loop] = self._rounds[loop] + 1
        if rounds == SUSPECT_ROUNDS and not loop.counted:
            if faults := self.memory.report.faults:  # which may be why it does not end
                raise Stopped(faults[0].message)
            countable = self._distances.get(loop, np.inf) + self.memory.elements + self.memory.grid.count
            if countable**2 < rounds:
                self.hang(
                    loop.line,
                    f"the loop at {loop.line} is endless: it went round {rounds:,} times on a tiny case",
                )
        if rounds > MOST_ROUNDS:
            raise too_long(loop)

    def _deadlock(self) -> NoReturn:
        programs = np.concatenate([group.programs for groups in self._aside.values() for group in groups])
        who = self.memory.grid.name(int(programs.min()))
        if len(programs) > 1:
            who += f" and {len(programs) - 1} more"
        self.hang(
            self._waits_at.line,
            f"no program can go on: nothing changes for {who} in the loop at {self._waits_at.line}",
        )

    def hang(self, line: Line, message: str) -> NoReturn:
        self.memory.report.faults.append(Failure(Kind.HANG, STUCK, message, place=str(line)))
        raise Stopped(message)


def too_long(loop: Loop) -> NotModelled:
    return NotModelled(
        f"the loop at {loop.line} passes the simulator's limit of {MOST_ROUNDS:,} rounds, and may be endless"
    )


def evaluate(code: Code, arguments: Sequence[np.ndarray], memory: Memory, count: int = 0) -> list[Any]:
    """A function of scalars on each element of flat arrays, which take the place of programs."""
    scheduler, count = Scheduler(code, memory), count or len(arguments[0])
    scheduler.run(iter([np.arange(count)]), arguments)
    results = [np.empty(count, value.dtype) for value in scheduler.ended[0][1]]
    for elements, values in scheduler.ended:
        for result, value in zip(results, values, strict=True):
            result[elements] = value
    return results
