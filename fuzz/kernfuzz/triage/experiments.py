"""Experiments on one symptom: in a fresh worker, after a history, many times over."""

import math
import time
from collections.abc import Sequence

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Outcome, Verdict
from kernfuzz.workers.worker import Worker

# Each crash costs a new process, so a series ends after this many.
MAX_DEATHS = 5


class OutOfTime(Exception):
    """The run's time is due to other targets, or is over."""


class Experiments:
    def __init__(self, worker: Worker, symptom: str) -> None:
        self.worker, self.symptom = worker, symptom
        self.timeout: float | None = None  # a shorter one than the worker's, for shrinking a hang
        self.deadline = math.inf  # from then on, an experiment raises OutOfTime
        self.overlooked: tuple[str, ...] = ()  # in every call that is judged
        self.reruns = 0  # fresh workers used
        self.runs = 0  # judged calls
        self.last = Verdict(Outcome.SKIPPED)
        self._alone: tuple[Case, str] | None = None

    def shows(self, verdict: Verdict) -> bool:
        return verdict.shows(self.symptom)

    def _time_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return left

    def _overlooking(self, call: Call) -> Call:
        return (
            Call(call.target, call.case.with_recipe(overlooked=self.overlooked)) if self.overlooked else call
        )

    def once(self, call: Call) -> Verdict:
        self._time_left()
        self.last = self.worker.run([self._overlooking(call)], detail=True, timeout=self.timeout)[0]
        self.runs += 1
        return self.last

    def fresh(self, calls: Sequence[Call]) -> Verdict:
        """The verdict on the last call, after the others, in a new process."""
        self.worker.restart()
        self.reruns += 1
        history = calls[:-1]
        while history:  # a batch also ends when the process has grown
            verdicts = self.worker.run(history, seconds=self._time_left(), timeout=self.timeout)
            history = history[len(verdicts) :]
            if verdicts[-1].spoiled:
                return Verdict(Outcome.SKIPPED, "an earlier call ended the process")
        return self.once(calls[-1])

    def alone(self, call: Call) -> str:
        """The damage of a call with no history. Remembered, since its history is what varies."""
        if self._alone is None or self._alone[0] is not call.case:
            self._alone = (call.case, self.fresh([call]).damage)
        return self._alone[1]

    def series(self, call: Call, count: int, seconds: float, *, failures: int | None = None) -> list[Verdict]:
        """The same call `count` times, or until the seconds are up or it has failed `failures` times."""
        deadline, deaths = time.monotonic() + seconds, 0
        verdicts: list[Verdict] = []
        while len(verdicts) < count and deaths < MAX_DEATHS:
            batch = self.worker.run(
                [self._overlooking(call)] * (count - len(verdicts)),
                detail=True,
                seconds=min(deadline - time.monotonic(), self._time_left()),
                until_failure=failures is not None,
                timeout=self.timeout,
            )
            verdicts += batch
            self.last, self.runs = batch[-1], self.runs + len(batch)
            deaths += batch[-1].spoiled
            enough = failures is not None and sum(map(self.shows, verdicts)) >= failures
            if enough or (time.monotonic() > deadline and (len(verdicts) > 1 or deaths)):
                break
        return verdicts
