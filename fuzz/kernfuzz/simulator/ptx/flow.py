"""From runs of steps and the jumps between them to the scheduler's blocks, in order, with their loops."""

import collections
import functools
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import attrs
import numpy as np

from kernfuzz.simulator.code import GROUP, NOWHERE, Block, Code, Edge, Loop, Step, assemble, live_registers
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.ptx.choices import choosing
from kernfuzz.simulator.ptx.gates import Gate
from kernfuzz.simulator.ptx.registers import Registers
from kernfuzz.simulator.report import Line

Gated = tuple[Gate, tuple[int, ...]]  # with the registers of its values
Node = TypeVar("Node", "Run", Block)


@attrs.define(eq=False)
class Run:
    line: Line
    steps: list[Step] = attrs.field(factory=list)
    gate: Gated | None = None  # before its first step
    condition: int | None = None
    targets: list["Run"] = attrs.field(factory=list)  # for true, and for false
    effect: Line | None = None  # of its first load that is `common`
    polls: bool = False
    results: list[int] = attrs.field(factory=list)  # where it has no target


@attrs.frozen(eq=False)
class Program:
    code: Code
    gates: dict[Block, Gated]
    effects: dict[Block, Line]
    loops: list[Loop]
    _reached: dict[Block, set[Block]] = attrs.field(factory=dict)

    def _reaches(self, block: Block) -> set[Block]:
        if block not in self._reached:
            self._reached[block] = set(_reachable(block, lambda each: [edge.target for edge in each.edges]))
        return self._reached[block]

    def follows(self, block: Block, other: Block) -> bool:
        """Whether it can run after the other, and never before."""
        return block in self._reaches(other) and other not in self._reaches(block)

    def are_alternatives(self, one: Block, other: Block) -> bool:
        """Whether neither leads to the other, but by another round of a loop that holds both."""
        first, last = sorted((one.position, other.position))

        def onward(block: Block) -> list[Block]:
            targets = (edge.target for edge in block.edges)
            return [each for each in targets if not (each.position <= first and last <= block.position)]

        return other not in _reachable(one, onward) and one not in _reachable(other, onward)


def _reachable(start: Node, targets: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found, seen = [start], {start}
    for each in found:
        for target in targets(each):
            if target not in seen:
                seen.add(target)
                found.append(target)
    return found


def _runs_from(entry: Run) -> list[Run]:
    return _reachable(entry, lambda run: run.targets)


def _reads(runs: Sequence[Run]) -> collections.Counter[int]:
    reads = collections.Counter(number for run in runs for step in run.steps for number in step.reads)
    reads.update(run.condition for run in runs if run.condition is not None)
    reads.update(number for run in runs for number in run.results)
    return reads


def _past_empty(run: Run) -> Run:
    seen = set()
    while len(run.targets) == 1 and not run.steps and run not in seen:
        seen.add(run)
        run = run.targets[0]
    return run


class _Straightener:
    """Joins runs that always follow each other, and makes a step of each branch that has straight sides."""

    def __init__(self, entry: Run, registers: Registers) -> None:
        for run in _runs_from(entry):
            run.targets = [_past_empty(target) for target in run.targets]
        self._entry, self._registers, runs = entry, registers, _runs_from(entry)
        self._entries = collections.Counter([entry, *(target for run in runs for target in run.targets)])
        self._reads = _reads(runs)

    def _is_inner(self, run: Run) -> bool:
        return self._entries[run] == 1 and run.gate is None

    def _absorb(self, run: Run, other: Run) -> None:
        run.effect, run.polls = run.effect or other.effect, run.polls or other.polls
        self._entries[other] = 0

    def _join(self, run: Run) -> bool:
        if len(run.targets) != 1 or not self._is_inner(after := run.targets[0]):
            return False
        run.steps += after.steps
        run.results = after.results
        run.condition, run.targets, run.line = after.condition, after.targets, after.line
        self._absorb(run, after)
        return True

    def _choose(self, run: Run) -> bool:
        if run.condition is None:
            return False
        straight = [self._is_inner(each) and len(each.targets) == 1 for each in run.targets]
        after, other = (
            each.targets[0] if own else each for each, own in zip(run.targets, straight, strict=True)
        )
        if after is not other:
            return False
        sides = [each for each in run.targets if each is not after]
        self._reads.subtract(_reads(sides))
        bodies = [each.steps if each is not after else [] for each in run.targets]
        steps = choosing(run.condition, bodies, self._reads, self._registers.add(None))
        self._reads.update(number for step in steps for number in step.reads)
        self._reads[run.condition] -= 1
        run.steps += steps
        run.condition, run.targets = None, [after]
        self._entries[after] -= 1
        for side in sides:
            self._absorb(run, side)
        return True

    def apply(self) -> None:
        changed = True
        while changed:
            changed = False
            for run in _runs_from(self._entry):
                while self._entries[run] and (self._join(run) or self._choose(run)):
                    changed = True


def _loops(entry: Run) -> dict[Run, tuple[Run, set[Run]]]:
    """By its head, each loop's latch and body. The latch is a new run, and the only one that jumps back."""
    latches: dict[Run, Run] = {}
    seen, path, open_runs = {entry}, [(entry, iter(range(len(entry.targets))))], {entry}
    while path:
        run, positions = path[-1]
        if (position := next(positions, None)) is None:
            open_runs.remove(path.pop()[0])
        elif (target := run.targets[position]) in open_runs:
            run.targets[position] = latches.setdefault(target, Run(run.line, targets=[target]))
        elif target not in seen:
            seen.add(target)
            open_runs.add(target)
            path.append((target, iter(range(len(target.targets)))))
    sources = collections.defaultdict(list)
    for run in _runs_from(entry):
        for target in run.targets:
            sources[target].append(run)

    def body(head: Run, latch: Run) -> set[Run]:
        return set(_reachable(latch, lambda run: [] if run is head else sources[run]))

    return {head: (latch, body(head, latch)) for head, latch in latches.items()}


def _in_order(entry: Run, loops: dict[Run, tuple[Run, set[Run]]]) -> Iterator[Run]:
    """Each run after all that jump forward to it, and a loop's runs before those that it leaves for."""
    latches, runs = {latch for latch, _ in loops.values()}, _runs_from(entry)
    depth = collections.Counter(run for _, body in loops.values() for run in body)
    depth.subtract(list(loops))  # entering a loop is no more urgent than staying outside it
    awaited = collections.Counter(target for run in runs if run not in latches for target in run.targets)
    numbers = {run: number for number, run in enumerate(runs)}
    ready = [(0, 0)]
    while ready:
        yield (run := runs[heapq.heappop(ready)[1]])
        for target in () if run in latches else run.targets:
            awaited[target] -= 1
            if not awaited[target]:
                heapq.heappush(ready, (-depth[target], numbers[target]))


def _enter(loop: Loop, group: Group) -> None:
    group.scheduler.enter(loop)


def _unwritten(held: np.dtype | None, group: Group) -> np.ndarray:
    return np.full(8, group.scheduler.unwritten, np.uint8).view(np.uint64).astype(held)


def _compared(loop: Loop, dtype: np.dtype, group: Group, left: np.ndarray, right: np.ndarray) -> None:
    group.scheduler.note_comparison(loop, left.view(dtype), right.view(dtype))


def _with_comparisons(steps: Sequence[Step], loop: Loop) -> Iterator[Step]:
    for step in steps:
        if step.op is not None and step.op.name == "setp" and step.op.type.packed == 1:
            yield Step(
                functools.partial(_compared, loop, step.op.type.dtype), (GROUP, *step.reads[:2]), NOWHERE
            )
        yield step


def program_of(entry: Run, parameters: list[int], registers: Registers) -> Program:
    _Straightener(entry, registers).apply()
    bodies = _loops(entry)
    blocks = {
        run: Block(steps=run.steps, condition=run.condition, results=run.results)
        for run in _in_order(entry, bodies)
    }
    for run, block in blocks.items():
        block.edges = [Edge(blocks[target], []) for target in run.targets]
    ordered, loops = list(blocks.values()), []
    live = live_registers(ordered) if bodies else {}
    for head, (latch, body) in bodies.items():
        loops.append(loop := Loop(latch.line, counted=False, polls=any(run.polls for run in body)))
        # The scheduler tells a loop that waits by its parameters: they hold what the last round began with.
        carried = sorted({step.write for run in body for step in run.steps} & live[blocks[head]] - {NOWHERE})
        blocks[head].parameters = [registers.add(registers.held[number]) for number in carried]
        for run, block in blocks.items():
            if run in body and not body.issuperset(run.targets):
                block.steps = list(_with_comparisons(block.steps, loop))
            for edge in (edge for edge in block.edges if edge.target is blocks[head]):
                edge.values, edge.repeats = carried, loop if run is latch else None
                if run is not latch:
                    block.steps = [*block.steps, Step(functools.partial(_enter, loop), (GROUP,), NOWHERE)]
    ordered[0].parameters = parameters
    # A register may be read before it is written: where its value does not matter, or by mistake.
    for number in live_registers(ordered)[ordered[0]] - {GROUP, *parameters}:
        if registers.initial[number] is None:
            ordered[0].steps.insert(
                0, Step(functools.partial(_unwritten, registers.held[number]), (GROUP,), number)
            )
    gates = {block: run.gate for run, block in blocks.items() if run.gate}
    effects = {block: run.effect for run, block in blocks.items() if run.effect}
    return Program(assemble(ordered, registers.initial), gates, effects, loops)
