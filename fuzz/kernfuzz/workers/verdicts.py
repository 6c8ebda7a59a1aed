"""The file in which a worker leaves a batch's verdicts, one by one.

They outlive a crash, as they would in a pipe, but wake nobody: that would slow the worker at every case.
"""

import contextlib
import copy
import io
import os
import pickle

from kernfuzz.data.verdict import Verdict
from kernfuzz.workers.outlines import Outlines


class VerdictFile:
    """Each process has its own, on one file that is open for appending."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._taken, self._outlines = descriptor, 0, Outlines()
        self._latest: Verdict | None = None

    def begin(self) -> None:
        """A batch's first verdict is written whole: the end of the batch before may not have been read."""
        self._latest = None

    def add(self, verdict: Verdict) -> None:
        """Most passes differ from the one before only in their seconds, and then only those are written."""
        self._outlines.strip(verdict)
        alike = self._latest and vars(self._latest) | {"seconds": verdict.seconds} == vars(verdict)
        os.write(self._descriptor, pickle.dumps(verdict.seconds if alike else verdict))
        self._latest = verdict

    def _whole(self, entry: Verdict | float) -> Verdict:
        if isinstance(entry, Verdict):
            self._outlines.restore(entry)
            self._latest = entry
            return copy.copy(entry)
        assert self._latest is not None
        verdict = copy.copy(self._latest)
        verdict.seconds = entry
        return verdict

    def take(self) -> list[Verdict]:
        """Those that are new, and whole."""
        start, verdicts = self._taken, []
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - start, start)
        new = io.BytesIO(data)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while self._taken < start + len(data):
                verdicts.append(self._whole(pickle.load(new)))
                self._taken = start + new.tell()
        return verdicts

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)
        self._taken = 0
