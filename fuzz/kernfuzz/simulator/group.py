"""Programs that are at the same place in the code, and so run as one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernfuzz.simulator.code import GROUP, Plan

if TYPE_CHECKING:
    from kernfuzz.simulator.scheduler import Scheduler


class Group:
    __slots__ = ("programs", "registers", "scheduler")

    def __init__(self, scheduler: "Scheduler", programs: np.ndarray, registers: Any) -> None:
        self.scheduler, self.programs, self.registers = scheduler, programs, registers

    def run(self, plan: Plan) -> None:
        registers = self.registers
        registers[GROUP], read = self, registers.__getitem__
        for function, reads, write, spent in plan:
            registers[write] = function(*map(read, reads))
            for number in spent:
                registers[number] = None
        registers[GROUP] = None  # a cycle would keep the arrays until the next collection

    def part(self, chosen: np.ndarray, needed: Sequence[int]) -> "Group":
        registers = self.scheduler.code.registers.copy()
        for number in needed:
            value = self.registers[number]
            registers[number] = value if len(value) == 1 else value[chosen]
        return Group(self.scheduler, self.programs[chosen], registers)


def joined(values: Sequence[np.ndarray], counts: Sequence[int]) -> np.ndarray:
    """One register of several groups, which have `counts` programs."""
    if len(values[0]) == 1 and all(value is values[0] for value in values):
        return values[0]
    tile = map(max, zip(*(value.shape[1:] for value in values), strict=True))
    whole, start = np.empty((sum(counts), *tile), values[0].dtype), 0
    for value, count in zip(values, counts, strict=True):
        whole[start : start + count] = value
        start += count
    return whole


def merged(groups: Sequence[Group], needed: Sequence[int]) -> Group:
    first = groups[0]
    if len(groups) == 1:
        return first
    registers, counts = first.scheduler.code.registers.copy(), [len(group.programs) for group in groups]
    for number in needed:
        registers[number] = joined([group.registers[number] for group in groups], counts)
    return Group(first.scheduler, np.concatenate([group.programs for group in groups]), registers)
