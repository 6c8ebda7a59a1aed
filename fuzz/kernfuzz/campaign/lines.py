"""Which lines of its simulated kernels a target's passing cases ran."""

import collections
from collections.abc import Iterable

from kernfuzz.data.trace import Covered, Outline
from kernfuzz.data.verdict import Outcome, Verdict


class Lines:
    def __init__(self) -> None:
        self._ran: dict[str, int] = collections.defaultdict(int)
        self._outlines: dict[str, Outline] = {}

    def _note(self, outline: Outline, ran: int) -> None:
        self._ran[outline.key] |= ran
        self._outlines[outline.key] = outline

    def add(self, verdict: Verdict) -> None:
        if verdict.trace and verdict.outcome is Outcome.PASSED:
            for key, ran in verdict.trace.ran.items():
                self._note(verdict.trace.outlines[key], ran)

    def include(self, covered: Iterable[Covered]) -> None:
        for each in covered:
            self._note(each.outline, each.ran)

    def resume(self, earlier: Iterable[Covered]) -> None:
        """These count once a case meets the same function again, unedited."""
        for each in earlier:
            self._ran[each.outline.key] |= each.ran

    def covered(self) -> list[Covered]:
        outlines = sorted(self._outlines.copy().values(), key=lambda each: (each.file, each.line))
        return [Covered(outline, self._ran[outline.key]) for outline in outlines]
