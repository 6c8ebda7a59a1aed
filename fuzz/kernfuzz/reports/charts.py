"""The geometry of the HTML report's charts. The template draws it."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

import attrs

from kernfuzz.data.events import LEAST_RATIO_EXPONENT
from kernfuzz.state.record import Milestone

# The upper ends of the heat map's levels, in error over budget. The last level has none.
HEAT_STEPS = (0.1, 1, 10, 1000, 100_000)
HEAT_LABELS = ("≤ 0.1", "≤ 1", "≤ 10", "≤ 10³", "≤ 10⁵", "more, or not finite")
HEAT_WIDTH, HEAT_HEIGHT, LARGEST_CELL = 448, 168, 28


@attrs.frozen
class Patch:
    """Neighbouring cells of one row and one level."""

    row: int
    column: int
    length: int
    level: int
    worst: float


@attrs.frozen
class HeatMap:
    rows: int
    columns: int
    patches: list[Patch]

    @property
    def width(self) -> int:
        return min(self.columns * LARGEST_CELL, HEAT_WIDTH)

    @property
    def height(self) -> int:
        return min(self.rows * LARGEST_CELL, HEAT_HEIGHT)


def heat_map(heat: Sequence[Sequence[float]]) -> HeatMap | None:
    patches = []
    for row, values in enumerate(heat):
        column = 0
        for level, run in itertools.groupby(values, lambda value: bisect.bisect_left(HEAT_STEPS, value)):
            cells = list(run)
            patches.append(Patch(row, column, len(cells), level, max(cells)))
            column += len(cells)
    return HeatMap(len(heat), max(map(len, heat)), patches) if patches else None


@attrs.frozen
class Bar:
    exponent: int
    count: int
    height: float  # as a share of the tallest


def histogram(ratios: Mapping[int, int]) -> list[Bar]:
    """A bar for each power of two of error over budget; none if no case passed."""
    tallest = max(ratios.values(), default=0)
    exponents = range(LEAST_RATIO_EXPONENT, 1) if tallest > 0 else ()
    return [
        Bar(exponent, ratios.get(exponent, 0), ratios.get(exponent, 0) / tallest) for exponent in exponents
    ]


def staircase(milestones: Sequence[Milestone], seconds: float) -> list[tuple[float, float, Milestone]]:
    """Each finding's share of the campaign's time, and of all the findings, as it was met."""
    ordered = sorted(milestones, key=lambda milestone: milestone.seconds)
    span = max([seconds, 1e-3, *(milestone.seconds for milestone in ordered)])
    return [(each.seconds / span, number / len(ordered), each) for number, each in enumerate(ordered, 1)]
