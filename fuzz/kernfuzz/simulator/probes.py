"""Probes: ops that a front end adds to a kernel, to learn where its programs go. They change no value."""

import attrs
import numpy as np

from kernfuzz.data.trace import Operands

# A probe is a print of this text and its number. No optimisation drops, merges or moves a print.
PROBE = "kernfuzz probe "
# A comparison in a long loop is read only this often in a launch. It only guides the search.
MOST_READINGS = 16


@attrs.define
class Readings:
    """Of one launch, by the number of the probe."""

    ways: set[tuple[int, bool]] = attrs.field(factory=set)
    nearest: dict[int, Operands] = attrs.field(factory=dict)
    _counts: dict[int, int] = attrs.field(factory=dict)

    def note(self, number: int, *values: np.ndarray) -> None:
        """A probe has a condition, two float64 operands, or nothing. Each has a value for each program."""
        if len(values) == 2:
            self._compared(number, *values)
        elif values:
            count = np.count_nonzero(values[0])
            if count:
                self.ways.add((number, True))
            if count < values[0].size:
                self.ways.add((number, False))
        else:
            self.ways.add((number, True))

    def _compared(self, number: int, left: np.ndarray, right: np.ndarray) -> None:
        count = self._counts[number] = self._counts.get(number, 0) + 1
        if count > MOST_READINGS:
            return
        place = 0 if left.size == right.size == 1 else np.fmin(abs(left - right), np.inf).argmin()
        a, b = left.item(place % left.size), right.item(place % right.size)
        best = self.nearest.get(number, (0.0, np.inf))
        if abs(a - b) < abs(best[0] - best[1]):
            self.nearest[number] = (a, b)
