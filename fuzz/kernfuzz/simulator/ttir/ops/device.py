"""A program's place in the grid, assertions, printing, and ops that only guide the compiler."""

import functools

import numpy as np

from kernfuzz.simulator.group import Group
from kernfuzz.simulator.probes import PROBE
from kernfuzz.simulator.report import Stopped
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.numbers import unsigned
from kernfuzz.simulator.ttir.ops.table import Function, Nature, models, whole

effect = functools.partial(models, nature=Nature.EFFECT)


@effect("tt.get_program_id")
def _program(op: Op) -> Function:
    axis = op.attributes["axis"]
    return lambda group: group.scheduler.memory.grid.along(axis, group.programs)


@effect("tt.get_num_programs")
def _programs(op: Op) -> Function:
    axis = op.attributes["axis"]
    return lambda group: np.array([group.scheduler.memory.grid.sizes[axis]], np.int32)


# A program's lanes move in step here, so a barrier between its threads has nothing to do.
# A launch ends before the next begins, so there is none to wait for.
@effect("gpu.barrier", "ttg.barrier", "llvm.intr.assume")
@effect("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
def _nothing(op: Op) -> Function:
    return lambda group, *operands: None


@effect("tt.assert")
def _assert(op: Op) -> Function:
    def check(group: Group, condition: np.ndarray) -> None:
        if not condition.all():
            raise Stopped(f"device-side assert triggered at {op.line}: {op.attributes['message']}")

    return check


@effect("tt.print")
def _print(op: Op) -> Function:
    prefix, in_hex, signs = (op.attributes[name] for name in ("prefix", "hex", "isSigned"))
    if prefix.startswith(PROBE):
        number = int(prefix.removeprefix(PROBE))
        return lambda group, *operands: group.scheduler.memory.report.readings.note(number, *operands)

    def show(group: Group, *operands: np.ndarray) -> None:
        grid, count = group.scheduler.memory.grid, len(group.programs)
        arrays = [
            whole(unsigned(x) if in_hex or (x.dtype.kind == "i" and not sign) else x, value.type.shape, count)
            for x, value, sign in zip(operands, op.operands, signs, strict=True)
        ]
        for row, program in enumerate(group.programs.tolist()):
            with np.printoptions(threshold=2**31, formatter={"int": hex} if in_hex else None):
                shown = " ".join(np.array2string(np.asarray(array[row])) for array in arrays)
            print(f"{grid.name(program)}:{prefix}{shown}")

    return show
