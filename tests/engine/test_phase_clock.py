"""The clock that a worker writes while the main process reads it."""

import subprocess
import sys
import time

from kernfuzz.phase import SIZE, Phase, PhaseClock

WRITER = """
import sys
from kernfuzz.phase import Phase, PhaseClock
clock = PhaseClock(int(sys.argv[1]))
for _ in range(500_000):
    clock.set(Phase.KERNEL)
    clock.set(Phase.BUILD)
"""


def test_a_reader_never_sees_half_of_a_write(tmp_path):
    (tmp_path / "clock").write_bytes(bytes(SIZE))
    with (tmp_path / "clock").open("r+b") as file:
        clock, began, seen = PhaseClock(file.fileno()), time.monotonic() - 0.001, set()
        clock.set(Phase.KERNEL)
        command = [sys.executable, "-c", WRITER, str(file.fileno())]
        with subprocess.Popen(command, pass_fds=[file.fileno()]) as writer:
            while writer.poll() is None:
                phase, seconds = clock.read()
                seen.add((phase, seconds <= time.monotonic() - began))
    assert seen == {(Phase.KERNEL, True), (Phase.BUILD, True)}
