"""Failures that may be the doing of Atheris, or of someone who killed the worker, and not of the kernel."""

import signal
from collections.abc import Collection

import attrs

from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import Kind, Outcome, Verdict
from kernfuzz.workers.worker import Worker

# What Atheris's rewritten bytecode can cause by itself, as it does in a kernel that reads its bytecode.
SUSPECT_KINDS, MAX_ARTEFACTS = (Kind.EXCEPTION, Kind.LOWERING, Kind.CRASH), 3
# A person or a job scheduler sends these, and a kernel seldom.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)
# Such a failure must come back in a new process, after this many of the calls before it.
CONFIRMING_HISTORY = 32


@attrs.define
class Retries:
    notes: list[str]
    warnings: list[str]
    _artefacts: int = 0

    @property
    def trusts_atheris(self) -> bool:
        return self._artefacts < MAX_ARTEFACTS

    def drop_atheris(self, reason: str) -> None:
        self._artefacts = MAX_ARTEFACTS
        self.notes.append(f"{reason}; the sampler took over")

    def settled(
        self, worker: Worker, call: Call, verdict: Verdict, instrumented: bool, symptoms: Collection[str]
    ) -> Verdict:
        """The verdict on the worker's latest call, or a second one. `symptoms` are those already found."""
        failure = verdict.failure
        novel = failure is not None and failure.kind in SUSPECT_KINDS and failure.symptom not in symptoms
        suspect = instrumented and (novel or verdict.outcome is Outcome.BROKEN)
        if not suspect and verdict.signal not in FROM_OUTSIDE:
            return verdict
        history = worker.log[-CONFIRMING_HISTORY - 1 : -1]
        worker.restart()
        if history:
            worker.run(history)
        second = worker.run([call])[0]
        if second.outcome is not Outcome.PASSED:
            return second
        what = (failure.message if failure else verdict.reason).partition("\n")[0]
        if not suspect:
            self.warnings.append(f"once, and not when run again: {what}")
            return second
        self.notes.append(f"under Atheris, and not when run again: {what}")
        self._artefacts += 1
        if not self.trusts_atheris:
            self.drop_atheris("Atheris disturbs this kernel")
        return second
