"""Keeping one large case from taking the time of a whole run."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import attrs

from kernfuzz.data.recipe import Call
from kernfuzz.data.verdict import HANG, Outcome, Verdict
from kernfuzz.workers.worker import Meanwhile, Worker

# A call may always take this long, whatever is left of the run.
LEAST_PATIENCE_SECONDS = 5.0
# Time may grow faster than weight, by up to this factor, before a call looks like a hang.
EXPECTED_FACTOR = 10


@attrs.frozen
class Turn:
    seconds: float  # no batch starts after this long
    allowance: float  # the most that one call or one stint should take
    shrinking: float = math.inf  # the most that is spent on a failure before the other targets get a turn


UNHURRIED = Turn(math.inf, math.inf)


@attrs.define
class Pace:
    """What a target's calls take, by their weight."""

    too_heavy: float = math.inf
    timeout: float | None = None  # a longer one than the worker's, for a kernel that builds again and again
    _slow_once: float | None = None  # the cap that a second slow call would confirm
    _heaviest: int = 0  # of the calls that returned
    _its_seconds: float = 0.0
    _slowest: float = 0.0

    def returned(self, weight: int, seconds: float) -> None:
        self._slowest = max(self._slowest, seconds)
        if weight >= self._heaviest:
            self._heaviest, self._its_seconds = weight, seconds

    def too_slow(self, weight: int, *, again: bool = False) -> None:
        """One slow call may be a busy machine, and caps nothing. `again` is for one that was slow twice."""
        cap = max(weight / 4, min(self._heaviest + 1, weight))
        if again or self._slow_once is not None:
            self.too_heavy = min(self.too_heavy, cap if again else max(cap, self._slow_once or 0))
        self._slow_once = cap

    def patience(self, weight: int, allowance: float, timeout: float) -> float | None:
        """When to give up a call whose size explains its slowness. Any other may be a hang."""
        patience = max(allowance, LEAST_PATIENCE_SECONDS, 4 * self._slowest)
        if patience < timeout and 0 < 2 * self._heaviest < weight:
            expected = self._its_seconds * weight / self._heaviest
            return patience if EXPECTED_FACTOR * expected > patience else None
        return None

    def run(
        self,
        worker: Worker,
        calls: Sequence[Call],
        weighed: Iterable[int],
        turn: Turn,
        meanwhile: Meanwhile | None,
    ) -> list[Verdict]:
        """Verdicts for the first of the calls, up to one that fails."""
        timeout, allowance = self.timeout or worker.settings.timeout, turn.allowance
        run = functools.partial(worker.run, seconds=turn.seconds, until_failure=True, meanwhile=meanwhile)
        if allowance >= timeout:
            return run(calls, timeout=timeout)
        weights = list(weighed)
        limit = self.patience(weights[0], allowance, timeout)
        # A call far heavier than any so far starts a batch, so that it is judged by all the calls before it.
        light = itertools.takewhile(lambda weight: weight <= 2 * self._heaviest, weights[1:])
        count = 1 + (len(list(light)) if limit is None else 0)
        verdicts = run(calls[:count], timeout=limit or timeout)
        if limit is not None and verdicts[-1].shows(HANG):
            self.too_slow(weights[0])
            verdicts[-1] = Verdict(Outcome.NOT_RUN, "too large for a run of this --time")
        for weight, verdict in zip(weights, verdicts, strict=False):
            if verdict.outcome is Outcome.PASSED:
                self.returned(weight, verdict.seconds)
        return verdicts
