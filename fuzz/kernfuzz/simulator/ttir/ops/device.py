"""A program's place in the grid, assertions, and ops that only guide the compiler."""

import functools

import numpy as np

from kernfuzz.simulator.group import Group
from kernfuzz.simulator.report import Stopped
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.table import Function, Nature, models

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
@effect("gpu.barrier", "ttg.barrier")
@effect("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
def _nothing(op: Op) -> Function:
    return lambda group, *operands: None


@effect("llvm.intr.assume")
def _assume(op: Op) -> Function:
    """Not a fault: whether it does harm depends on what the compiler makes of it."""

    def check(group: Group, condition: np.ndarray) -> None:
        if not condition.all():
            group.scheduler.memory.report.warnings.add(
                f"the tl.assume at {op.line} can be false, and then the compiled kernel may do anything"
            )

    return check


@effect("tt.assert")
def _assert(op: Op) -> Function:
    def check(group: Group, condition: np.ndarray) -> None:
        if not condition.all():
            raise Stopped(f"device-side assert triggered at {op.line}: {op.attributes['message']}")

    return check
