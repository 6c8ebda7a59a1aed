"""The file in which a worker leaves a batch's verdicts, one by one.

They outlive a crash, as they would in a pipe, but wake nobody: that would slow the worker at every case.
"""

import contextlib
import io
import os
import pickle

from kernfuzz.data.verdict import Verdict
from kernfuzz.workers.outlines import Outlines


class VerdictFile:
    """Each process has its own, on one file that is open for appending."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._taken, self._outlines = descriptor, 0, Outlines()

    def add(self, verdict: Verdict) -> None:
        self._outlines.strip(verdict)
        os.write(self._descriptor, pickle.dumps(verdict))

    def take(self) -> list[Verdict]:
        """Those that are new, and whole."""
        start, verdicts = self._taken, []
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - start, start)
        new = io.BytesIO(data)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while self._taken < start + len(data):
                verdicts.append(pickle.load(new))
                self._outlines.restore(verdicts[-1])
                self._taken = start + new.tell()
        return verdicts

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        self._taken = 0
