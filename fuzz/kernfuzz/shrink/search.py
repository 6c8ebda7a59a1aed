"""The state of a shrink: the smallest calls known to fail, and what has been tried."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Verdict
from kernfuzz.generate.space import Space

Calls = tuple[Call, ...]
# The verdict, if calls still fail.
Fails = Callable[[Calls], Verdict | None]

# A smaller case keeps its error this many times its budget. At the very edge it would read as a false alarm,
# and pass on another machine.
CLEAR_RATIO = 2.0
# Where no case has been that clear, it keeps this share of the largest excess over the budget.
KEPT_EXCESS = 0.75
# A harsher case whose error is this many times as clear is more likely one of another fault.
MOST_GAIN = 16


def _key(calls: Calls) -> Any:
    return tuple(
        (
            call.target,
            repr(call.case.recipe),
            *((name, hash(a.tobytes())) for name, a in call.case.literals.items()),
        )
        for call in calls
    )


class Search:
    """An attempt that raises leaves no trace, so a shrink that was stopped can be run again and go on."""

    def __init__(
        self, calls: Calls, spaces: Mapping[str, Space], fails: Fails, seconds: float, ratio: float = 0.0
    ) -> None:
        self.accepted = [calls]  # each clearer or smaller than the one before
        self.ratio = ratio  # their largest error over its budget; 0 where that says nothing of the failure
        self.verdict: Verdict | None = None  # on the latest that an offer brought
        self.cut_short = False  # the attempts have taken the `seconds`
        self._spaces, self._fails, self._seconds = spaces, fails, seconds
        self._tried = {_key(calls)}
        self._outcomes: dict[Any, bool] = {}

    @property
    def calls(self) -> Calls:
        return self.accepted[-1]

    @property
    def is_marginal(self) -> bool:
        return 1 < self.ratio < CLEAR_RATIO

    def case(self, index: int) -> Case:
        return self.calls[index].case

    def space(self, index: int) -> Space:
        return self._spaces[self.calls[index].target]

    def _with(self, changed: Mapping[int, Case]) -> Calls:
        return tuple(
            Call(call.target, changed.get(index, call.case)) for index, call in enumerate(self.calls)
        )

    def _attempt(self, calls: Calls) -> Verdict | None:
        if self._seconds < 0:
            self.cut_short = True
            return None
        start = time.monotonic()
        verdict = self._fails(calls)
        self._seconds -= time.monotonic() - start
        return verdict

    def fails(self, changed: Mapping[int, Case]) -> bool:
        """An experiment, which keeps nothing."""
        calls = self._with(changed)
        if (key := _key(calls)) not in self._outcomes:
            self._outcomes[key] = self._attempt(calls) is not None
        return self._outcomes[key]

    def offer(self, changed: Mapping[int, Case], *, clearer: bool = False) -> bool:
        """Try the calls with some cases replaced, and keep them if they fail clearly, or else `clearer`."""
        for index, case in changed.items():
            space = self.space(index)
            if not space.possible(case.recipe.dims) or (not case.pinned and space.objection(case.recipe)):
                return False
            # Sizes that a user pinned outside the bounds may stay there, or move inside.
            moved = space.active(case.recipe.dims).items() - self.case(index).recipe.dims.items()
            if any(size not in space.dims[name].sizes for name, size in moved):
                return False
        calls = self._with(changed)
        key = _key(calls)
        if key in self._tried:
            return False
        verdict = self._attempt(calls)
        self._tried.add(key)
        if verdict is None or 1 < verdict.ratio <= min(1 + KEPT_EXCESS * (self.ratio - 1), CLEAR_RATIO):
            return False
        if clearer and not self.ratio < verdict.ratio < MOST_GAIN * self.ratio:
            return False
        self.accepted.append(calls)
        self.verdict, self.ratio = verdict, self.ratio and max(self.ratio, verdict.ratio)
        return True
