"""From nested ops to the scheduler's blocks: calls are inlined, and loops and branches become edges."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from kernfuzz.simulator.code import (
    GROUP,
    NOWHERE,
    RESERVED_REGISTERS,
    Block,
    Code,
    Edge,
    Loop,
    Step,
    assemble,
)
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.report import Line, NotModelled
from kernfuzz.simulator.scheduler import MOST_ROUNDS, too_long
from kernfuzz.simulator.ttir.ir import BasicBlock, Op, Value
from kernfuzz.simulator.ttir.ops import OPS, Nature
from kernfuzz.simulator.ttir.ops.memory import polls

Registers = list[int]
_COMPARISONS = ("arith.cmpi", "arith.cmpf")


def _refuse(reason: str, *operands: Any) -> NoReturn:
    raise NotModelled(reason)


def _enter(loop: Loop, group: Group) -> None:
    group.scheduler.enter(loop)


def _enter_counted(loop: Loop, group: Group, start: np.ndarray, stop: np.ndarray, step: np.ndarray) -> None:
    group.scheduler.enter(loop)
    beyond = np.subtract(stop, start, dtype=float) > np.maximum(step, 0.0) * MOST_ROUNDS
    if np.count_nonzero(beyond):
        if (beyond & (step == 0)).any():
            group.scheduler.hang(loop.line, f"the loop at {loop.line} is endless: its step is 0")
        raise too_long(loop)


def _compared(loop: Loop, group: Group, left: np.ndarray, right: np.ndarray) -> None:
    group.scheduler.note_comparison(loop, left, right)


def _is_false_anywhere(done: np.ndarray) -> np.ndarray:
    return np.asarray(~done.reshape(len(done), -1).all(1))


def _in_order(region: Sequence[BasicBlock]) -> list[BasicBlock]:
    """Each block after all that jump to it. Triton's front end makes no cycle of blocks."""
    by_label, order = {block.label: block for block in region}, []

    def visit(block: BasicBlock) -> None:
        for label in reversed(block.ops[-1].successors):
            if label in by_label:
                visit(by_label.pop(label))
        order.append(block)

    visit(region[0])
    return order[::-1]


class Flattener:
    def __init__(self, functions: dict[str, Op], constants: dict[Value, np.ndarray] | None = None) -> None:
        self.blocks: list[Block] = []
        self.registers: list[Any] = [None] * RESERVED_REGISTERS
        self.lanes = 1  # of the largest value
        self._functions, self._constants = functions, {} if constants is None else constants
        self._numbers: dict[Value, int] = {}
        self._loops: list[Loop] = []  # the `while` loops around the present op
        self._callers: tuple[Line, ...] = ()

    def function(self, region: Sequence[BasicBlock]) -> None:
        entry = self._open(Block(self._fresh(region[0].parameters)))
        self._region(region, entry.parameters, None)

    def register(self, constant: np.ndarray | None = None) -> int:
        self.registers.append(constant)
        return len(self.registers) - 1

    def _fresh(self, values: Sequence[Value]) -> Registers:
        return [self.register() for _ in values]

    def _bind(self, values: Sequence[Value], numbers: Sequence[int]) -> None:
        self._numbers.update(zip(values, numbers, strict=True))

    def _read(self, op: Op) -> Registers:
        for value in op.operands:
            if value not in self._numbers:  # from outside a combiner, where constants are moved to
                if value not in self._constants:
                    raise op.refused("a combiner that uses a value from outside it")
                self._numbers[value] = self.register(self._constants[value])
        return [self._numbers[value] for value in op.operands]

    def _open(self, block: Block) -> Block:
        self.blocks.append(block)
        return block

    def _emit(self, function: Callable[..., Any], *reads: int, op: Op | None = None) -> int:
        write = self.register() if op is None or op.results else NOWHERE
        self.blocks[-1].steps.append(Step(function, reads, write, op))
        return write

    def _jump(self, target: Block, values: Registers, repeats: Loop | None = None) -> None:
        self.blocks[-1].edges = [Edge(target, values, repeats)]

    def _branch(self, op: Op, condition: int, yes: Edge, no: Edge) -> None:
        yes.way, no.way = (op.line, True), (op.line, False)
        self.blocks[-1].condition, self.blocks[-1].edges = condition, [yes, no]

    def _body(self, block: BasicBlock, arguments: Sequence[int]) -> Registers:
        """All but its last op, whose operands it gives."""
        self._bind(block.parameters, arguments)
        for op in block.ops[:-1]:
            op.callers = self._callers
            _STRUCTURES.get(op.name, Flattener._plain)(self, op)
        return self._read(block.ops[-1])

    def _region(self, region: Sequence[BasicBlock], arguments: Registers, after: Block | None) -> None:
        """A function's blocks. It returns to `after`, or else ends the program."""
        blocks = {block.label: Block(self._fresh(block.parameters)) for block in region[1:]}
        for source in _in_order(region):
            if source is not region[0]:
                arguments = self._open(blocks[source.label]).parameters
            values, last = self._body(source, arguments), source.ops[-1]
            targets = [blocks[label] for label in last.successors]
            self.blocks[-1].lines.update(last.lines)
            if len(targets) == 2:
                cut = 1 + len(targets[0].parameters)
                self._branch(last, values[0], Edge(targets[0], values[1:cut]), Edge(targets[1], values[cut:]))
            elif target := targets[0] if targets else after:
                self._jump(target, values)
            else:
                self.blocks[-1].results = values

    def _after(self, op: Op) -> Block:
        """The block that takes an op's results. It is opened once the op's own blocks are."""
        self.blocks[-1].lines.update(op.lines)
        block = Block(self._fresh(op.results))
        self._bind(op.results, block.parameters)
        return block

    def _call(self, op: Op) -> None:
        after, outer = self._after(op), self._callers
        self._callers = op.lines
        self._region(
            self._functions[op.attributes["callee"].removeprefix("@")].regions[0], self._read(op), after
        )
        self._callers = outer
        self._open(after)

    def _if(self, op: Op) -> None:
        after = self._after(op)
        arms = [Block() if region else after for region in op.regions]
        self._branch(op, self._read(op)[0], Edge(arms[0], []), Edge(arms[1], []))
        for arm, region in zip(arms, op.regions, strict=True):
            if region:
                self._open(arm)
                self._jump(after, self._body(region[0], []))
        self._open(after)

    def _for(self, op: Op) -> None:
        (start, stop, step, *initial), source = self._read(op), op.regions[0][0]
        after, head, body = self._after(op), Block(self._fresh(source.parameters)), Block()
        loop, (counter, *carried) = Loop(op.line, counted=True), head.parameters
        self._emit(functools.partial(_enter_counted, loop), GROUP, start, stop, step)
        self._jump(head, [start, *initial])
        self._open(head)
        self._branch(op, self._emit(np.less, counter, stop), Edge(body, []), Edge(after, carried))
        self._open(body)
        yielded = self._body(source, head.parameters)
        self._jump(head, [self._emit(np.add, counter, step), *yielded], loop)
        self._open(after)

    def _start_waiting(self, op: Op, head: Block, initial: Registers) -> Loop:
        loop = Loop(op.line, counted=False)
        self._emit(functools.partial(_enter, loop), GROUP)
        self._jump(head, initial)
        self._open(head)
        self._loops.append(loop)
        return loop

    def _while(self, op: Op) -> None:
        (test,), (source,) = op.regions
        after, head, body = self._after(op), Block(self._fresh(op.operands)), Block()
        loop = self._start_waiting(op, head, self._read(op))
        condition, *passed = self._body(test, head.parameters)
        self._branch(op, condition, Edge(body, []), Edge(after, passed))
        self._open(body)
        self._jump(head, self._body(source, passed), loop)
        self._loops.pop()
        self._open(after)

    def _poll(self, op: Op) -> None:
        """With a timeout it looks once, as if the other programs were slow."""
        if len(op.operands) > 2:
            self._plain(op)
            return
        head, again, after = Block(), Block(), Block()
        loop = self._start_waiting(op, head, [])
        self._plain(op)
        head.condition = self._emit(_is_false_anywhere, self._numbers[op.results[0]])
        head.edges = [Edge(again, []), Edge(after, [])]
        self._open(again)
        self._jump(head, [], loop)
        self._loops.pop()
        self._open(after)

    def _plain(self, op: Op) -> None:
        """An op that is not modelled is refused only if a program reaches it."""
        reads = self._read(op)
        self.lanes = max([self.lanes, *(value.type.lanes for value in op.results)])
        self.blocks[-1].lines.update(op.lines)
        try:
            if op.name not in OPS:
                raise op.refused()
            if op.regions:
                op.combiner = self._combiner(op)
            nature, function = OPS[op.name].nature, OPS[op.name].build(op)
        except NotModelled as error:
            nature, function = Nature.EFFECT, functools.partial(_refuse, str(error))
        if nature is Nature.EFFECT or op.regions:
            reads = [GROUP, *reads]
        if len(op.results) == 1 and all(self.registers[number] is not None for number in reads):
            constant = self._constants[op.results[0]] = function(*(self.registers[each] for each in reads))
            self._bind(op.results, [self.register(constant)])
            return
        write = self._emit(function, *reads, op=op)
        if len(op.results) == 1:
            self._bind(op.results, [write])
        else:
            self._bind(
                op.results, [self._emit(operator.itemgetter(n), write) for n in range(len(op.results))]
            )
        for loop in self._loops:
            loop.polls |= polls(op)
            if op.name in _COMPARISONS and not op.type.shape:
                self._emit(functools.partial(_compared, loop), GROUP, *reads)

    def _combiner(self, op: Op) -> Code:
        inner = Flattener(self._functions, self._constants)
        inner.function(op.regions[0])
        for block in inner.blocks:
            if any(step.op and OPS.get(step.op.name, OPS["tt.load"]).in_memory for step in block.steps):
                raise op.refused("a combiner that touches memory, or has an op that is not modelled")
            self.blocks[-1].lines |= block.lines
        return assemble(inner.blocks, inner.registers)


_STRUCTURES: dict[str, Callable[[Flattener, Op], None]] = {
    "tt.call": Flattener._call,
    "scf.if": Flattener._if,
    "scf.for": Flattener._for,
    "scf.while": Flattener._while,
    "tt.atomic_poll": Flattener._poll,
}
