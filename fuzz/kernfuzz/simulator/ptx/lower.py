"""From ops to runs of steps. Registers hold bits, and each step reads them as its op's types."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from kernfuzz.simulator.code import GROUP, NOWHERE, Step
from kernfuzz.simulator.ptx.flow import Program, Run, program_of
from kernfuzz.simulator.ptx.ir import (
    PRED,
    U32,
    U64,
    Address,
    Label,
    Negated,
    Number,
    Op,
    Register,
    Scalar,
    Special,
    Type,
)
from kernfuzz.simulator.ptx.ops import Form, form_of
from kernfuzz.simulator.ptx.ops.device import special_register
from kernfuzz.simulator.ptx.registers import Registers
from kernfuzz.simulator.ptx.spaces import address_in_window
from kernfuzz.simulator.ptx.text import Variable
from kernfuzz.simulator.report import Line, NotModelled

Function = Callable[..., Any]


def _refuse(reason: str) -> NoReturn:
    raise NotModelled(reason)


def _reading(type: Type | None) -> Function:
    if type is None or type.dtype == type.held:
        return np.asarray
    return (
        (lambda x: x[:, None].view(type.dtype))
        if type.packed > 1
        else operator.methodcaller("view", type.dtype)
    )


def _writing(type: Type) -> Function:
    """It rounds a result that was computed in a wider type."""
    dtype, held = type.dtype, type.held
    if type.packed > 1:
        return lambda x: np.ascontiguousarray(x, dtype).view(held)[:, 0]
    return lambda x: x.astype(dtype, copy=False).view(held)


def _on_bits(form: Form, takes: Sequence[Type | None]) -> Function:
    function, reads, writes = form.function, [*map(_reading, takes)], [*map(_writing, form.gives)]
    if form.on_bits:
        return function
    if form.with_group:
        reads.insert(0, lambda group: group)
    if len(writes) != 1:
        return lambda *values: [
            *map(operator.call, writes, function(*map(operator.call, reads, values)) or ())
        ]
    write = writes[0]
    return lambda *values: write(function(*map(operator.call, reads, values)))


class Lowering:
    def __init__(self, code: Sequence[Op | Label], line: Line) -> None:
        self.windows: dict[str, list[Variable]] = {"shared": [], "local": []}
        # What only a launch knows: a variable's address, or a value in a parameter. Each is a register.
        self.arguments: dict[tuple[Variable, int, np.dtype] | Variable, int] = {}
        self._registers = Registers()
        self._runs: dict[Label, Run] = collections.defaultdict(lambda: Run(line))
        self._end, self._entry, self._run = Run(line), Run(line), Run(line)
        self._entry.targets = [self._run]
        # The guard of the run that is open, and where its threads meet the others.
        self._guarded: tuple[Register | Negated, Run] | None = None
        for each in code:
            if isinstance(each, Label):
                self._unguard()
                self._open(self._runs[each])
            else:
                self._op(each)
        self._unguard()
        self._open(self._end)

    def program(self, inputs: Sequence[Register] = (), outputs: Sequence[Register] = ()) -> Program:
        self._end.results = [*map(self._registers.of, outputs)]
        self._entry.steps.append(Step(tuple, (), NOWHERE))  # so that no loop begins with the entry
        return program_of(
            self._entry, [*self.arguments.values(), *map(self._registers.of, inputs)], self._registers
        )

    def _open(self, run: Run) -> None:
        self._run.targets, self._run = self._run.targets or [run], run

    def _branch(self, guard: Register | Negated, taken: Run, otherwise: Run) -> None:
        negated = isinstance(guard, Negated)
        self._run.condition = self._registers.of(guard.register if isinstance(guard, Negated) else guard)
        self._run.targets = [otherwise, taken] if negated else [taken, otherwise]

    def _unguard(self) -> None:
        if self._guarded:
            self._open(self._guarded[1])
            self._guarded = None

    def _op(self, op: Op) -> None:
        jumps = op.name in ("bra", "exit")
        if self._guarded and (jumps or self._guarded[0] != op.guard):
            self._unguard()
        self._run.line = op.line
        if jumps:
            target = (
                self._runs[op.operands[0]] if op.operands and isinstance(op.operands[0], Label) else self._end
            )
            after = Run(op.line)
            if op.guard:
                self._branch(op.guard, target, after)
            else:
                self._run.targets = [target]
            self._run = after
            return
        if op.guard and not self._guarded:
            inside, self._guarded = Run(op.line), (op.guard, Run(op.line))
            self._branch(op.guard, inside, self._guarded[1])
            self._run = inside
        try:
            self._jump_by_index(op) if op.name == "brx" else self._plain(op)
        except NotModelled as error:  # only if a thread comes here
            self._run.steps.append(Step(functools.partial(_refuse, str(error)), (), NOWHERE))
        if (op.guard.register if isinstance(op.guard, Negated) else op.guard or op) in op.results:
            self._unguard()

    def _jump_by_index(self, op: Op) -> None:
        index, table = self._read(op, op.sources[0], U32), op.operands[1]
        assert isinstance(table, Label)
        for position, label in enumerate(table.targets):
            after = Run(op.line)
            self._run.condition = self._emit(np.uint32(position).__eq__, (index,), PRED.held)
            self._run.targets, self._run = [self._runs[label], after], after

    def _emit(self, function: Function, reads: Sequence[int], held: np.dtype | None) -> int:
        write = self._registers.add(held)
        self._run.steps.append(Step(function, tuple(reads), write))
        return write

    def _argument(self, key: tuple[Variable, int, np.dtype] | Variable, held: np.dtype) -> int:
        if key not in self.arguments:
            self.arguments[key] = self._registers.add(held)
        return self.arguments[key]

    def _address_of(self, variable: Variable) -> int:
        if variable.space not in self.windows:
            return self._argument(variable, U64.held)
        window = self.windows[variable.space]
        if variable.size is None:  # all dynamic shared memory is one
            variable = next((each for each in window if each.size is None), variable)
        if variable not in window:
            window.append(variable)
        return self._registers.constant(np.array([address_in_window(window.index(variable))], U32.held))

    def _read(self, op: Op, operand: Scalar, type: Type | None) -> int:
        """With no type, as it is. An address is its base."""
        registers = self._registers
        match operand:
            case Address():
                return self._read(op, operand.base, None)
            case Number():
                return registers.constant(operand.bits(type or U64))
            case Negated():
                return self._emit(np.invert, [registers.of(operand.register)], PRED.held)
            case Register():
                number = registers.of(operand)
            case Variable():
                number = self._address_of(operand)
            case Special():
                number = self._emit(special_register(operand.name, op), [GROUP], U32.held)
            case _:
                raise op.refused()
        if type is None or registers.held[number] == type.held:
            return number
        return self._emit(operator.methodcaller("astype", type.held), [number], type.held)

    def _write(
        self, result: Scalar, type: Type, function: Function, reads: Sequence[int], op: Op | None
    ) -> None:
        """A register that is wider than the type is filled with its sign, or with zeros."""
        if not isinstance(result, Register):
            self._run.steps.append(Step(function, tuple(reads), NOWHERE))
            return
        if result.held != type.held:
            reads, held, op = [self._emit(function, reads, type.held)], result.held, None
            source = type.dtype if type.dtype.kind == "i" else type.held
            function = lambda x: x.view(source).astype(held)  # noqa: E731
        self._run.steps.append(Step(function, tuple(reads), self._registers.of(result), op))

    def _loads_parameter(self, op: Op) -> bool:
        """Redirects the op if the parameter is a call's."""
        if (
            "param" not in op.words
            or op.name not in ("ld", "st")
            or not isinstance(op.address.base, Variable)
        ):
            return False
        if op.address.base.space != "param":
            op.words[op.words.index("param")] = "local"
            op.unread.discard("param")
            return False
        for position, result in enumerate(op.results):
            key = (op.address.base, op.address.offset + position * op.type.size, op.type.held)
            self._write(result, op.type, np.asarray, [self._argument(key, op.type.held)], None)
        return True

    def _plain(self, op: Op) -> None:
        if self._loads_parameter(op):
            return
        form, sources, results = form_of(op), op.sources, op.results
        takes = [*form.takes, *[*form.takes[-1:]] * len(sources)][: len(sources)]
        reads = [self._read(op, source, type) for source, type in zip(sources, takes, strict=True)]
        if form.gate:
            self._open(Run(op.line, gate=(form.gate, tuple(reads[each] for each in form.gate.reads))))
        if any(isinstance(source, Address) for source in sources):
            self._run.effect = self._run.effect or (op.line if op.common else None)
            self._run.polls |= op.observed and (op.atomic or op.name == "atom")
        function, reads = _on_bits(form, takes), [GROUP, *reads] if form.with_group else reads
        if len(form.gives) < len(results):
            raise op.refused()
        if len(form.gives) == 1 and results:
            self._write(results[0], form.gives[0], function, reads, op)
        elif not results:
            self._run.steps.append(Step(function, tuple(reads), NOWHERE))
        else:
            several = self._emit(function, reads, None)
            for position, result in enumerate(results):
                self._write(result, form.gives[position], operator.itemgetter(position), [several], None)
