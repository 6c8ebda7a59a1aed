"""Lanes that a load masks off with no `other`. Triton leaves them undefined, and NVIDIA's code zeroes them.

They are zero here too. The steps between such a load and anything that could show it run a second time, on
a twin in which those lanes hold another value. Where the two differ, an undefined lane has reached a result.
Most kernels need no twin: their lanes stay apart, and are stored under the very mask that loaded them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernfuzz.simulator.code import GROUP, NOWHERE, Block, Step
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.report import Line
from kernfuzz.simulator.ttir.flatten import Flattener
from kernfuzz.simulator.ttir.flow import Facts, of_reads, spread
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops import OPS, Nature
from kernfuzz.simulator.ttir.ops.memory import mask_position

# Large enough to win most maxima, and finite in every float format, so that a product with zero is zero.
TWIN_FLOAT, TWIN_INTEGER = 384.0, 1


class Source(NamedTuple):
    line: Line  # of the load
    mask: int | None  # a register that is false in all the lanes that are affected, while that is known


def _mixed(sources: frozenset[Source]) -> frozenset[Source]:
    return frozenset(Source(source.line, None) for source in sources)


def _outside(sources: frozenset[Source], mask: int | None) -> frozenset[Source]:
    """Those that may affect a lane in which `mask` is true."""
    return frozenset(source for source in sources if mask is None or source.mask != mask)


def _is_memory(step: Step) -> bool:
    return step.op is not None and step.op.name in OPS and OPS[step.op.name].in_memory


def _through(step: Step, facts: Facts[Source]) -> frozenset[Source]:
    op, reads = step.op, step.reads
    if op is not None and op.name == "tt.load" and len(op.operands) > 1:
        return facts[reads[3]] if len(op.operands) > 2 else frozenset([Source(op.line, reads[2])])
    if GROUP in reads and not (op and op.regions):
        return frozenset()
    if op is None or OPS[op.name].nature is not Nature.LANEWISE:
        return _mixed(of_reads(step, facts))
    if op.name == "arith.select":
        return facts[reads[0]] | _outside(facts[reads[1]], reads[0]) | facts[reads[2]]
    if op.name == "arith.andi" and op.type.element == "i1":
        return _outside(facts[reads[0]], reads[1]) | _outside(facts[reads[1]], reads[0])
    return of_reads(step, facts)


def _filled(fill: np.ndarray, loaded: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return loaded if np.count_nonzero(mask) == mask.size else np.where(mask, loaded, fill)


def _again(function: Callable[..., Any], count: int, result: Any, *operands: Any) -> Any:
    """The first `count` operands are the twins, and the rest those that gave `result`."""
    twins = operands[:count]
    return result if all(map(operator.is_, twins, operands[count:])) else function(*twins)


def _compare(warning: str, group: Group, value: np.ndarray, twin: np.ndarray, mask: Any = True) -> None:
    warnings = group.scheduler.memory.report.warnings
    if value is not twin and warning not in warnings:
        bits = BITS[value.itemsize]
        if ((value != twin) & (value.view(bits) != twin.view(bits)) & mask).any():
            warnings.add(warning)


def _warning(sources: frozenset[Source], reached: str) -> str:
    lines = " or ".join(map(str, sorted({source.line for source in sources})))
    return (
        f"lanes that the load at {lines} masks off, with no `other`, reach {reached}:"
        " Triton leaves them undefined, though NVIDIA's code makes them zero"
    )


class _Twinning:
    def __init__(self, flat: Flattener) -> None:
        self._flat, self._facts = flat, spread(flat.blocks, {}, _through, _mixed)
        self._twins: dict[int, int] = {}

    def _twin(self, number: int) -> int:
        """Asking for one is what has it computed."""
        if self._facts[number] and number not in self._twins:
            self._twins[number] = self._flat.register()
        return self._twins.get(number, number)

    def _check(self, number: int, mask: int | None, reached: str) -> list[Step]:
        if not (sources := _outside(self._facts[number], mask)):
            return []
        reads = (GROUP, number, self._twin(number), *([] if mask is None else [mask]))
        return [Step(functools.partial(_compare, _warning(sources, reached)), reads, NOWHERE)]

    def _checks_of(self, step: Step) -> list[Step]:
        op: Op = step.op
        position = mask_position(op)
        operands = step.reads[1 : 3 if op.name == "tt.load" else None]
        mask = None if position is None else operands[position]
        reached = f"the {'load' if op.name == 'tt.load' else 'write'} at {op.line}"
        return [
            check for each in operands for check in self._check(each, None if each == mask else mask, reached)
        ]

    def _twin_step(self, step: Step) -> Step:
        op, write = step.op, self._twins[step.write]
        if op is None or op.name != "tt.load":
            function = functools.partial(_again, step.function, len(step.reads))
            return Step(function, (step.write, *map(self._twin, step.reads), *step.reads), write)
        if len(op.operands) > 2:
            return Step(np.where, (step.reads[2], step.write, self._twin(step.reads[3])), write)
        dtype = op.type.dtype
        fill = np.array(TWIN_INTEGER if dtype.kind in "ib" else TWIN_FLOAT).astype(dtype)
        return Step(functools.partial(_filled, fill), (step.write, step.reads[2]), write)

    def _with_checks(self, block: Block) -> list[Step]:
        steps = []
        for step in block.steps:
            steps += [*self._checks_of(step), step] if _is_memory(step) else [step]
        if block.condition is not None and (way := block.edges[0].way):
            steps += self._check(block.condition, None, f"the condition at {way[0]}")
        return steps

    def apply(self) -> None:
        blocks, twins = self._flat.blocks, self._twins
        for block in blocks:
            block.steps = self._with_checks(block)
        makers = {step.write: step for block in blocks for step in block.steps}
        edges = [edge for block in blocks for edge in block.edges]
        made: dict[int, Step | None] = {}
        while waiting := twins.keys() - made.keys():
            for number in waiting:
                made[number] = self._twin_step(makers[number]) if number in makers else None
            for edge in edges:
                for parameter, value in zip(edge.target.parameters, edge.values, strict=True):
                    if parameter in waiting:
                        self._twin(value)
        for edge in edges:
            pairs = zip(edge.target.parameters, edge.values, strict=True)
            edge.values = [*edge.values, *(self._twin(value) for each, value in pairs if each in twins)]
        for block in blocks:
            block.parameters = [
                *block.parameters,
                *(twins[each] for each in block.parameters if each in twins),
            ]
            block.steps = [each for step in block.steps for each in (step, made.get(step.write)) if each]


def watch_undefined_lanes(flat: Flattener) -> None:
    _Twinning(flat).apply()
