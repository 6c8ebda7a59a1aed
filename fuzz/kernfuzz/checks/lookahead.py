"""The next case's truth, computed on the host while a device runs the present case's kernel."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from kernfuzz.checks.truth import Expectation, values_key
from kernfuzz.data.recipe import Case
from kernfuzz.declare.target import Target

# A timeout or a lack of memory would be blamed on the present case. So a truth is computed early only if
# one at least as large has taken less than this.
QUICK_SECONDS = 0.5


def _size(case: Case) -> int:
    return math.prod(max(size, 1) for size in case.recipe.dims.values())


class Lookahead:
    def __init__(self, compute: Callable[[Target, Case], Expectation]) -> None:
        self._compute = compute
        self._quick: dict[Target, int] = {}
        self._ready: tuple[Any, Expectation] | None = None

    def note(self, target: Target, case: Case, seconds: float) -> None:
        """How long a truth took in its own turn."""
        if seconds < QUICK_SECONDS:
            self._quick[target] = max(self._quick.get(target, 0), _size(case))

    def prepare(self, target: Target, case: Case, present: Any) -> None:
        """`present` is the key of the truth that is in use, which the next case may share."""
        if case.swept or self._ready or _size(case) > self._quick.get(target, 0):
            return
        if (key := values_key(target, case)) != present:
            with contextlib.suppress(BaseException):  # it is raised again in the case's own turn
                self._ready = (key, self._compute(target, case))

    def take(self, key: Any) -> Expectation | None:
        ready, self._ready = self._ready, None
        return ready[1] if ready and ready[0] == key else None
