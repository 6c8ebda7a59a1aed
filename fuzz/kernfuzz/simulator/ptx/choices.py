"""A branch whose sides are straight code, as one step.

The threads never part, so their order stays, and only the registers that the sides use are copied.
"""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfuzz.simulator.code import GROUP, NOWHERE, Step, planned
from kernfuzz.simulator.group import Group


def _exposed(steps: Sequence[Step]) -> tuple[set[int], set[int]]:
    """The registers that it reads before it writes them, and those that it writes."""
    reads: set[int] = set()
    writes: set[int] = set()
    for step in steps:
        reads.update(number for number in step.reads if number not in writes)
        writes.add(step.write)
    return reads - {GROUP}, writes - {NOWHERE}


class _Choice:
    def __init__(self, sides: Sequence[Sequence[Step]], is_read_outside: Callable[[int], bool]) -> None:
        (one, first), (other, second) = self._sides = [_exposed(steps) for steps in sides]
        # In a loop, what a side reads may be what it wrote in the last round.
        self.writes = [
            each for each in first | second if is_read_outside(each) or each in one or each in other
        ]
        self.reads = [*one | other | {*self.writes} - (first & second)]
        self._plans = [planned(steps, {GROUP, *self.writes}) for steps in sides]

    def _run(
        self, side: int, group: Group, programs: np.ndarray, registers: dict[int, Any]
    ) -> dict[int, Any]:
        Group(group.scheduler, programs, registers).run(self._plans[side])
        return registers

    def __call__(self, group: Group, condition: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
        given, count = dict(zip(self.reads, values, strict=True)), np.count_nonzero(condition)
        if count in (0, len(condition)):
            registers = self._run(not count, group, group.programs, given)
            return [registers[number] for number in self.writes]
        results: dict[int, np.ndarray] = {}
        for side, (reads, writes) in enumerate(self._sides):
            if not self._plans[side]:
                continue
            chosen = (~condition if side else condition).nonzero()[0]
            own = {each: value if len(value := given[each]) == 1 else value.take(chosen) for each in reads}
            self._run(side, group, group.programs.take(chosen), own)
            for number in writes.intersection(self.writes):
                if number not in results:
                    results[number] = np.empty(len(condition), own[number].dtype)
                    if number in given:
                        results[number][:] = given[number]
                results[number][chosen] = own[number]
        return [results[number] for number in self.writes]


def choosing(
    condition: int, sides: Sequence[Sequence[Step]], outside: collections.Counter[int], spare: int
) -> list[Step]:
    """The first side is for true. `outside` counts the reads of each register by all other steps."""
    choice = _Choice(sides, lambda number: outside[number] > 0)
    picks = [
        Step(operator.itemgetter(position), (spare,), each) for position, each in enumerate(choice.writes)
    ]
    return [Step(choice, (GROUP, condition, *choice.reads), spare if picks else NOWHERE), *picks]
