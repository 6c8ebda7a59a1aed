"""A few shared bytes in which a worker says what it is doing, and since when. They outlive a crash."""

import contextlib
import enum
import mmap
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

# The phase and its start share one word, which is written and read whole. With two, a reader could see half
# of a write, and take a phase that has just begun for one that is long overdue.
_PHASES, _TICKS_A_SECOND = 8, 10**6
_TINY = 8  # the offset of one more byte
SIZE = _TINY + 1


class Phase(enum.IntEnum):
    HARNESS = 0
    IMPORT = 1
    TRUTH = 2
    KERNEL = 3
    CHECKING = 4  # after a kernel call, whose damage to the heap may only now bring the process down
    BUILD = 5  # inside a kernel call, but in a compiler, an autotuner or an import


_BY_NUMBER = tuple(Phase)

# The clock of the kernel call in flight in this process, for `building`. As an attribute of the class, each
# change would make Python look the class's methods up afresh.
_running: "PhaseClock | None" = None


class PhaseClock:
    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)
        self._word = memoryview(self._memory)[:_TINY].cast("q")

    def set(self, phase: Phase, elapsed: float = 0.0) -> None:
        global _running
        self._word[0] = int((time.monotonic() - elapsed) * _TICKS_A_SECOND) * _PHASES + phase
        if phase is not Phase.BUILD:
            _running = self if phase is Phase.KERNEL else None

    def read(self) -> tuple[Phase, float]:
        """The phase, and how many seconds it has lasted."""
        ticks, phase = divmod(self._word[0], _PHASES)
        return _BY_NUMBER[phase], time.monotonic() - ticks / _TICKS_A_SECOND

    @property
    def tiny(self) -> bool:
        """Whether the case in flight is too small to excuse running out of memory."""
        return bool(self._memory[_TINY])

    def set_tiny(self, tiny: bool) -> None:
        self._memory[_TINY] = tiny

    def during(self, phase: Phase, then: Phase = Phase.HARNESS) -> "_Stretch":
        return _Stretch(self, phase, then)


class _Stretch(NamedTuple):
    """Several are entered for each case, and a generator-based context manager costs three times as much."""

    clock: PhaseClock
    phase: Phase
    then: Phase

    def __enter__(self) -> None:
        self.clock.set(self.phase)

    def __exit__(self, *details: object) -> None:
        self.clock.set(self.then)


@contextlib.contextmanager
def _aside(phase: Phase, only_in: Phase) -> Iterator[None]:
    """The clock of `only_in` stands still, and then goes on: a loop around a compiler is still a hang."""
    clock = _running
    present, elapsed = clock.read() if clock else (None, 0.0)
    if clock is None or present is not only_in or threading.current_thread() is not threading.main_thread():
        yield
        return
    clock.set(phase)
    try:
        yield
    finally:
        clock.set(only_in, elapsed)


def building() -> contextlib.AbstractContextManager[None]:
    """Surrounds work inside a kernel call that is not the kernel's time. Elsewhere it does nothing."""
    return _aside(Phase.BUILD, only_in=Phase.KERNEL)


def launching() -> contextlib.AbstractContextManager[None]:
    """Inside `building`, surrounds an autotuner's trial launch, which has a whole timeout to itself."""
    return _aside(Phase.KERNEL, only_in=Phase.BUILD)
