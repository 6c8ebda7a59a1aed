"""The state of a shrink: the smallest calls known to fail, and what has been tried."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from kernfuzz.data.recipe import Call, Case
from kernfuzz.generate.space import Space

Calls = tuple[Call, ...]
# Whether calls still show the failure. With `clearly`, by a margin that another machine would show too.
Fails = Callable[[Calls, bool], bool]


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
    def __init__(self, calls: Calls, spaces: Mapping[str, Space], fails: Fails, deadline: float) -> None:
        self.accepted = [calls]  # each smaller than the one before
        self._spaces, self._fails, self._deadline = spaces, fails, deadline
        self._tried = {_key(calls)}
        self._outcomes: dict[Any, bool] = {}

    @property
    def calls(self) -> Calls:
        return self.accepted[-1]

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def case(self, index: int) -> Case:
        return self.calls[index].case

    def space(self, index: int) -> Space:
        return self._spaces[self.calls[index].target]

    def _with(self, changed: Mapping[int, Case]) -> Calls:
        return tuple(
            Call(call.target, changed.get(index, call.case)) for index, call in enumerate(self.calls)
        )

    def fails(self, changed: Mapping[int, Case]) -> bool:
        """An experiment, which keeps nothing."""
        calls = self._with(changed)
        if (key := _key(calls)) not in self._outcomes:
            self._outcomes[key] = not self.out_of_time and self._fails(calls, False)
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
        if self.out_of_time or key in self._tried:
            return False
        self._tried.add(key)
        if self._fails(calls, clearly):
            self.accepted.append(calls)
            return True
        return False
