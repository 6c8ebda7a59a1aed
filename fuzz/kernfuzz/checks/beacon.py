"""A few shared bytes in which a worker says what it is doing. They outlive a crash."""

import enum
import mmap
import struct
import time
from typing import NamedTuple

_LAYOUT = struct.Struct("=dq")
SIZE = _LAYOUT.size


class Phase(enum.IntEnum):
    HARNESS = 0
    IMPORT = 1
    TRUTH = 2
    KERNEL = 3
    CHECKING = 4  # after a kernel call, whose damage to the heap may only now bring the process down


class Beacon:
    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)

    def set(self, phase: Phase) -> None:
        _LAYOUT.pack_into(self._memory, 0, time.monotonic(), phase)

    def read(self) -> tuple[Phase, float]:
        """The phase, and how many seconds it has lasted."""
        start, phase = _LAYOUT.unpack(self._memory[:])
        return Phase(phase), time.monotonic() - start

    def during(self, phase: Phase, then: Phase = Phase.HARNESS) -> "_Stretch":
        return _Stretch(self, phase, then)


class _Stretch(NamedTuple):
    """Several are entered for each case, and a generator-based context manager costs three times as much."""

    beacon: Beacon
    phase: Phase
    then: Phase

    def __enter__(self) -> None:
        self.beacon.set(self.phase)

    def __exit__(self, *details: object) -> None:
        self.beacon.set(self.then)
