"""A target's next steps: drawn ahead, lent to workers in batches, and taken back if they did not run."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from kernfuzz.campaign.calls import TargetCalls
from kernfuzz.generate.sampler import Role, Step
from kernfuzz.generate.variants import Variants

# Fixed, not timed: mutations see the verdicts of whole batches, so a seed gives the same cases anywhere.
BATCH = 48
# With several workers this many steps are drawn ahead, so that none waits while another's thread draws.
AHEAD = 6 * BATCH
# A few cases with slow truths could take all of a short run. They wait until this many steps are out, or
# half of the run is over. Where most are slow, only a few wait, and a share of those that have run.
QUICK_FIRST, FEW_SLOW, SLOW_SHARE = 1000, 3, 0.25


def marked(step: Step, *, can_wait: bool) -> Step:
    if step.call.can_wait == can_wait or step.role is Role.BYSTANDER:
        return step
    return Step(attrs.evolve(step.call, can_wait=can_wait), step.role, step.spare)


class Supply:
    def __init__(
        self,
        calls: TargetCalls,
        steps: Iterator[Step],
        variants: Variants,
        steered: Callable[[], list[Step]],
        max_cases: float,
        *,
        shared: bool,
    ) -> None:
        self.shared = shared  # among several workers
        self.drawing = True  # False while Atheris alone gives the cases
        self._calls, self._steps, self._steered, self._max_cases = calls, steps, steered, max_cases
        self._queue: collections.deque[Step] = collections.deque()
        self._waiting: collections.deque[Step] = collections.deque()  # the rest of the queue's batch
        self._drawn: list[Step] = []  # the batch after that
        self._variants, self._released = variants, 0
        self.half_time = False  # half of the target's time is spent
        self._slow: list[Step] = []
        self._lent = 0  # cases that workers hold
        self._lock, self._drawing = calls.lock, threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not (self._queue or self._waiting)

    @property
    def is_spent(self) -> bool:
        """Whether every case that was asked for has run or is lent, with the repeats that follow it."""
        with self._lock:
            coming = self._queue or self._waiting
            repeat = bool(coming) and coming[0].role is Role.REPEAT
            return self._calls.tally.cases + self._lent >= self._max_cases and not repeat

    @property
    def _is_early(self) -> bool:
        return not self.half_time and self._released <= min(QUICK_FIRST, self._max_cases / 2)

    @property
    def slow_cases(self) -> int:
        """Those that were put off, and still wait."""
        return sum(step.role is Role.CASE for step in self._slow)

    def add(self, steps: Iterable[Step]) -> None:
        with self._lock:
            self._queue.extend(steps)

    def _batch(self) -> list[Step]:
        return (
            list(itertools.islice(self._steps, 2 * BATCH if self.shared else BATCH)) if self.drawing else []
        )

    def draw_ahead(self) -> None:
        """The next batch, while a worker runs this one. So mutations see verdicts exactly one batch late."""
        if self._drawing.acquire(blocking=False):
            try:
                self._drawn = self._drawn or self._batch()
            finally:
                self._drawing.release()

    def _steer(self) -> bool:
        """With one worker every verdict so far is known here, so timing changes nothing."""
        with self._lock:
            steps = self._steered() if self.drawing else []
            self._queue.extendleft(reversed(steps))
        return bool(steps)

    def _refill(self) -> None:
        low = len(self._queue) <= (AHEAD if self.shared else 0)
        if low and self._drawing.acquire(blocking=not self._queue):
            try:
                if not self._waiting and not self._steer():
                    steps, self._drawn = self._drawn or self._batch(), []
                    self._waiting.extend(steps)
                self._release()
            finally:
                self._drawing.release()

    def _release(self) -> None:
        """The first batch goes in doubling parts, so that even a short run has the kernel's variants."""
        with self._lock:
            count = min(max(self._released, 1), len(self._waiting))
            self._released += count
            steps = self._variants.applied([self._waiting.popleft() for _ in range(count)])
            wait = self._is_early and len(self._slow) <= FEW_SLOW + SLOW_SHARE * self._calls.tally.cases
            self._queue.extend(marked(step, can_wait=wait or step.spare) for step in steps)

    def put_off(self, steps: Iterable[Step]) -> None:
        with self._lock:
            self._slow += (marked(step, can_wait=False) for step in steps if not step.spare)

    def lend(self, step: Step) -> bool:
        """False for a step that is not worth running. Any other must be settled or taken back."""
        with self._lock:
            worth = self._calls.worth_running(step)
            self._lent += worth and step.role is Role.CASE
            return worth

    def take(self) -> list[Step]:
        steps: list[Step] = []
        self._refill()
        with self._lock:
            if not self._is_early:
                self._queue.extendleft(reversed(self._slow))
                self._slow.clear()
            while self._queue and len(steps) < BATCH and not self.is_spent:
                if self.lend(step := self._queue.popleft()):
                    steps.append(step)
        return steps

    def settle(self, steps: Sequence[Step]) -> None:
        with self._lock:
            self._lent -= sum(step.role is Role.CASE for step in steps)

    def take_back(self, steps: Sequence[Step]) -> None:
        """They did not run, and come next."""
        with self._lock:
            self.settle(steps)
            self._queue.extendleft(reversed(steps))

    def repeat(self, steps: Iterable[Step]) -> None:
        """Next, and without being counted again."""
        with self._lock:
            self._queue.extendleft(Step(step.call, Role.REPEAT) for step in steps)
