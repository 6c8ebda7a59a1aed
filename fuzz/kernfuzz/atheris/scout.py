"""Whether the Python around a kernel gives Atheris a lead: a branch, or a number to try as a size."""

import dis
from types import FrameType

from kernfuzz.atheris.instrument import Instrumentation, integers
from kernfuzz.checks.runner import Runner

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class _Scout(Instrumentation):
    """It watches as instrumentation does, but rewrites nothing, so the process stays an ordinary one."""

    has_leads = False

    def reach(self, frame: FrameType) -> None:
        code = frame.f_code
        mentioned = [code, *frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
        branches = any(step.opcode in _JUMPS for step in dis.get_instructions(code))
        self.has_leads |= branches or any(number > 1 for number in integers(mentioned))


def begin(runner: Runner, name: str) -> None:
    runner.clock = _Scout(runner.targets[name], runner.clock)


def end(runner: Runner) -> bool:
    """True also in a process that has replaced the one which was watched."""
    if not isinstance(scout := runner.clock, _Scout):
        return True
    runner.clock = scout.clock
    return scout.has_leads
