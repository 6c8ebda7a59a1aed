"""Sharing a run's time and workers among its targets."""

import collections
import math
import threading
import time
from collections.abc import Callable, Sequence

from kernfuzz.campaign.target_run import TargetRun
from kernfuzz.workers.worker import Worker

MAX_TURN_SECONDS = 1.0
# Even a short run gives each target a few turns.
LEAST_TURNS = 3


class Schedule:
    """Without a deadline, targets run to their end in order. With one, they take turns."""

    def __init__(
        self,
        runs: Sequence[TargetRun],
        deadline: float,
        stopping: threading.Event,
        done: Callable[[TargetRun], None],
    ) -> None:
        self._open, self._deadline, self._stopping, self._done = list(runs), deadline, stopping, done
        self._turn = min(
            MAX_TURN_SECONDS, max(deadline - time.monotonic(), 0) / (LEAST_TURNS * max(len(runs), 1))
        )
        self._busy: collections.Counter[TargetRun] = collections.Counter()
        self._changed = threading.Condition()

    def _over(self, run: TargetRun) -> bool:
        return run.finished or (time.monotonic() > self._deadline and run.has_verdict)

    def _priority(self, run: TargetRun) -> tuple[float, ...]:
        return (self._busy[run], run.seconds if self._deadline < math.inf else 0)

    def _next(self) -> TargetRun | None:
        with self._changed:
            while self._open and not self._stopping.is_set():
                for run in [run for run in self._open if self._over(run) and not self._busy[run]]:
                    self._open.remove(run)
                    self._done(run)
                if ready := [run for run in self._open if not self._over(run)]:
                    run = min(ready, key=self._priority)
                    self._busy[run] += 1
                    return run
                if self._open:  # other workers hold the last cases, and may hand some back
                    self._changed.wait(MAX_TURN_SECONDS)
            return None

    def serve(self, worker: Worker) -> None:
        while run := self._next():
            try:
                run.work(worker, self._turn, self._deadline)
            finally:
                with self._changed:
                    self._busy[run] -= 1
                    self._changed.notify_all()

    def finish(self) -> None:
        """Account for the targets that an interruption left open."""
        for run in self._open:
            self._done(run)
