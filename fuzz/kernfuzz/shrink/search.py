"""The state of a shrink: the smallest calls known to fail, and what has been tried."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kernfuzz.data.recipe import Call, Case
from kernfuzz.data.verdict import Verdict
from kernfuzz.generate.space import Space

Calls = tuple[Call, ...]
# The verdict, if calls still fail. With `clearly`, by a margin that another machine would show too.
Fails = Callable[[Calls, bool], Verdict | None]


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

    def __init__(self, calls: Calls, spaces: Mapping[str, Space], fails: Fails, seconds: float) -> None:
        self.accepted = [calls]  # each smaller than the one before
        self.verdict: Verdict | None = None  # on the latest that an offer brought
        self.cut_short = False  # the attempts have taken the `seconds`
        self._spaces, self._fails, self._seconds = spaces, fails, seconds
        self._tried = {_key(calls)}
        self._outcomes: dict[Any, bool] = {}

    @property
    def calls(self) -> Calls:
        return self.accepted[-1]

    def case(self, index: int) -> Case:
        return self.calls[index].case

    def space(self, index: int) -> Space:
        return self._spaces[self.calls[index].target]

    def _with(self, changed: Mapping[int, Case]) -> Calls:
        return tuple(
            Call(call.target, changed.get(index, call.case)) for index, call in enumerate(self.calls)
        )

    def _attempt(self, calls: Calls, clearly: bool) -> Verdict | None:
        if self._seconds < 0:
            self.cut_short = True
            return None
        start = time.monotonic()
        verdict = self._fails(calls, clearly)
        self._seconds -= time.monotonic() - start
        return verdict

    def fails(self, changed: Mapping[int, Case]) -> bool:
        """An experiment, which keeps nothing."""
        calls = self._with(changed)
        if (key := _key(calls)) not in self._outcomes:
            self._outcomes[key] = self._attempt(calls, False) is not None
        return self._outcomes[key]

    def offer(self, changed: Mapping[int, Case], *, clearly: bool = False) -> bool:
        """Try the calls with some cases replaced, and keep them if they fail."""
        for index, case in changed.items():
            space = self.space(index)
            # Sizes that a user pinned outside the bounds may stay there, or move inside.
            if not space.possible(case.recipe.dims) or (not case.pinned and space.objection(case.recipe)):
                return False
        calls = self._with(changed)
        key = _key(calls)
        if key in self._tried:
            return False
        verdict = self._attempt(calls, clearly)
        self._tried.add(key)
        if verdict is not None:
            self.accepted.append(calls)
            self.verdict = verdict
        return verdict is not None
