"""Finding the fewest earlier calls that make a victim fail."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
# The culprit is usually recent, and short histories are cheap to rerun.
GROWTH = 4
CONFIRMATIONS = 3


def failing_suffix(log: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> Sequence[T] | None:
    """An end of the log after which the victim fails every time, so not by chance."""
    length = 1
    while log:
        if all(fails(log[-length:]) for _ in range(CONFIRMATIONS)):
            return log[-length:]
        if length >= len(log):
            break
        length *= GROWTH
    return None


def fewest_calls(history: Sequence[T], fails: Callable[[Sequence[T]], bool], deadline: float) -> list[T]:
    """Bisect for the latest start that still fails: that call is needed. Repeat on what follows it."""
    needed: list[T] = []
    rest = list(history)
    while rest and time.monotonic() < deadline:
        start, end = 0, len(rest)  # the calls from `start` on fail; those from `end` on do not
        # Where every call counts, one rerun says so; a bisection would take ten.
        middle = 1 if needed else end // 2
        while end - start > 1 and time.monotonic() < deadline:
            start, end = (middle, end) if fails([*needed, *rest[middle:]]) else (start, middle)
            middle = (start + end) // 2
        needed.append(rest[start])
        rest = rest[start + 1 :]
        if rest and fails(needed):
            return needed
    return needed + rest
