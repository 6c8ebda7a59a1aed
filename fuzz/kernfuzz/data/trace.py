"""What ran of the source of simulated kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

# The two sides of a comparison, as a call saw them.
Operands = tuple[float, float]


@attrs.frozen
class Comparison:
    number: int  # among its function's
    holds: str  # the operator, such as "<=", that leads into the body


@attrs.frozen
class Fork:
    """A condition, or a loop. Going into the body is the way True."""

    line: int
    statement: int  # the one that it is, or is part of
    loop: bool  # then False is a second round, and is a way only if it `repeats`
    # For each way, False first: the line that it leads to, or 0 if it has no statement of its own.
    leads_to: tuple[int, int]
    comparisons: tuple[Comparison, ...]
    repeats: bool = False  # a `for` loop, whose second round is noted


@attrs.frozen
class Outline:
    """A kernel or one of its helpers. A mask over it has a bit for each statement, and two for each fork."""

    key: str  # the same for the same text at the same line, on any machine
    name: str
    file: str
    line: int  # at which the source starts
    source: str
    statements: tuple[tuple[int, int], ...]  # the first and last line of each, without its body
    forks: tuple[Fork, ...]

    @property
    def is_whole(self) -> bool:
        """Whether its parts fit together, which those of a stored one may not."""
        end = self.line + self.source.count("\n")
        return all(self.line <= first <= last <= end for first, last in self.statements) and all(
            0 <= fork.statement < len(self.statements) for fork in self.forks
        )

    def bit(self, fork: int, way: bool) -> int:
        return 1 << (len(self.statements) + 2 * fork + way)

    def ways(self) -> Iterator[tuple[Fork, bool, int]]:
        """Each with its bit."""
        for number, fork in enumerate(self.forks):
            for way in (True,) if fork.loop and not fork.repeats else (True, False):
                yield fork, way, self.bit(number, way)


@attrs.define(slots=False)
class Trace:
    """Of one case. Everything is by the key of an outline."""

    ran: dict[str, int] = attrs.field(factory=dict)  # masks
    # With the number of a comparison: the operands that were nearest each other.
    compared: dict[tuple[str, int], Operands] = attrs.field(factory=dict)
    outlines: dict[str, Outline] = attrs.field(factory=dict)

    def add(self, other: "Trace") -> None:
        for key, mask in other.ran.items():
            self.ran[key] = self.ran.get(key, 0) | mask
        self.outlines |= other.outlines
        for place, operands in other.compared.items():
            self.note(place, operands)

    def note(self, place: tuple[str, int], operands: Operands) -> None:
        best = self.compared.get(place)
        if best is None or abs(operands[0] - operands[1]) < abs(best[0] - best[1]):
            self.compared[place] = operands


class Way(NamedTuple):
    line: int
    condition: bool


@attrs.frozen
class Covered:
    """What a target's passing cases ran of one function."""

    outline: Outline
    ran: int

    def _lines(self, ran: bool) -> set[int]:
        spans = (span for bit, span in enumerate(self.outline.statements) if self.ran >> bit & 1 == ran)
        return {line for first, last in spans for line in range(first, last + 1)}

    @property
    def never_ran(self) -> list[int]:
        """The lines on which no statement ran."""
        return sorted(self._lines(ran=False) - self._lines(ran=True))

    @property
    def never_taken(self) -> list[Way]:
        """The ways that a condition never went, where `never_ran` does not show that already."""
        shown = set(self.never_ran)
        missed = (
            Way(fork.line, way)
            for fork, way, bit in self.outline.ways()
            if self.ran >> fork.statement & 1 and not self.ran & bit and fork.leads_to[way] not in shown
            if way or not fork.loop
        )
        return sorted(set(missed))

    @property
    def never_repeated(self) -> list[int]:
        """The lines of the loops that ran, but never for a second round."""
        bit, loops = self.outline.bit, (each for each in enumerate(self.outline.forks) if each[1].repeats)
        return [fork.line for n, fork in loops if self.ran & bit(n, True) and not self.ran & bit(n, False)]
