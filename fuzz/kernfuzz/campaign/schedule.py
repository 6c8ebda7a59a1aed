"""Sharing a run's time and workers among its targets."""

import collections
import math
import threading
import time
from collections.abc import Callable, Sequence

from kernfuzz.campaign.pace import Turn
from kernfuzz.campaign.priority import Priority
from kernfuzz.campaign.target_run import TargetRun
from kernfuzz.workers.worker import Worker

MAX_TURN_SECONDS = 1.0
# Even a short run gives each target a few turns.
LEAST_TURNS = 3
# This much of the time is shared evenly, since a fault need not announce itself; the rest goes by yield.
EVEN_SHARE = 0.3
# One call, stint or bout of shrinking may take this many even shares of the time that is left.
ALLOWED_SHARES = 3
# While another target waits, a bout takes at most this much of that time.
MOST_SHRINKING = 0.5
# Enough to shrink a quick kernel's failure at the deadline. All such bouts together at most double a run.
LEAST_SHRINKING_SECONDS = 2.0


class Schedule:
    """Without a deadline, targets run to their end in order. With one, they take turns."""

    def __init__(
        self,
        runs: Sequence[TargetRun],
        deadline: float,
        stopping: threading.Event,
        done: Callable[[TargetRun], None],
    ) -> None:
        self._open, self.deadline, self._stopping, self._done = list(runs), deadline, stopping, done
        self._turn = min(MAX_TURN_SECONDS, self._left() / (LEAST_TURNS * max(len(runs), 1)))
        self._least_bout = min(LEAST_SHRINKING_SECONDS, LEAST_TURNS * self._turn)
        self._busy: collections.Counter[TargetRun] = collections.Counter()
        self._priorities = {run: Priority(run.score) for run in runs}
        self._charged = dict.fromkeys(runs, 0.0)  # its seconds, each divided by its share at the time
        self._changed = threading.Condition()

    @property
    def over(self) -> bool:
        return not self._open or self._stopping.is_set()

    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def _over(self, run: TargetRun) -> bool:
        return run.finished or (not self._left() and run.has_verdict)

    def _priority(self, run: TargetRun) -> float:
        if self.deadline == math.inf:
            return self._busy[run]
        return self._charged[run] + (self._busy[run] and self._busy[run] * self._turn / self._share(run))

    def _share(self, run: TargetRun) -> float:
        """As a multiple of an even one."""
        mean = sum(self._priorities[other].rate for other in self._open) / len(self._open)
        return EVEN_SHARE + (1 - EVEN_SHARE) * (self._priorities[run].rate / mean if mean else 1)

    def _next(self) -> tuple[TargetRun, Turn] | None:
        with self._changed:
            while not self.over:
                for run in [run for run in self._open if self._over(run) and not self._busy[run]]:
                    self._open.remove(run)
                    self._done(run)
                if ready := [run for run in self._open if not self._over(run)]:
                    run = min(ready, key=self._priority)
                    self._busy[run] += 1
                    even, left = self._busy.total() / len(ready), self._left()
                    share = min(ALLOWED_SHARES * even, 1)
                    bout = max(min(share, max(even, MOST_SHRINKING)) * left, self._least_bout)
                    return run, Turn(self._turn, share * left, bout)
                if self._open:  # other workers hold the last cases, and may hand some back
                    self._changed.wait(MAX_TURN_SECONDS)
            return None

    def serve(self, worker: Worker) -> None:
        while assignment := self._next():
            (run, turn), seconds = assignment, 0.0
            try:
                seconds = run.work(worker, turn)
            finally:
                with self._changed:
                    self._busy[run] -= 1
                    self._charged[run] += seconds / (self._share(run) if self._charged[run] else 1)
                    self._priorities[run].update(run.score, seconds)
                    self._changed.notify_all()
