"""The programs of a launch: their numbers, their names, and the seeded order in which they start."""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from kernfuzz.simulator.report import NotModelled

# Lanes that run at once. More would leave the processor's cache, and fewer would pay numpy's cost per call.
WAVE_LANES = 2**16
# Programs that wait for one lock each try again whenever it is freed, which costs the square of this.
POLLING_WAVE = 64
# Either would take minutes.
MOST_PROGRAMS, MOST_LANES = 2**24, 2**32
# One schedule in so many lets some programs end before the others start.
STAGGERED = 4


def _scrambled(seed: int, count: int) -> np.ndarray:
    """By SplitMix64's constants. Starting one of numpy's generators would take a tenth of a small launch."""
    start = seed * 0x9E3779B97F4A7C15 % 2**63
    keys = np.arange(start, start + count, dtype=np.uint64) * 0xBF58476D1CE4E5B9
    keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
    return keys ^ keys >> 31


@attrs.frozen
class Grid:
    """A program's number counts along x first."""

    sizes: tuple[int, int, int]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def along(self, axis: int, programs: np.ndarray) -> np.ndarray:
        size = self.sizes[axis]
        if size == 1:
            return np.zeros(1, np.int32)
        return programs if size == self.count else programs // math.prod(self.sizes[:axis]) % size

    def place(self, program: int) -> str:
        place = [int(each) for each in np.unravel_index(program, self.sizes, order="F")]
        rank = max((axis + 1 for axis, size in enumerate(self.sizes) if size > 1), default=1)
        return str(tuple(place[:rank]) if rank > 1 else place[0])

    def name(self, program: int) -> str:
        return f"program {self.place(program)}"

    def waves(self, lanes: int, polls: bool, schedule: int) -> Iterator[np.ndarray]:
        """The programs that start together, each of `lanes` lanes."""
        count = self.count
        if count > MOST_PROGRAMS or count * lanes > MOST_LANES:
            raise NotModelled(
                f"the grid is beyond the simulator's limit of {MOST_PROGRAMS:,} programs"
                f" and {MOST_LANES:,} lanes in all"
            )
        size = max(1, WAVE_LANES // lanes)
        return self.in_waves(min(size, POLLING_WAVE) if polls else size, schedule)

    def in_waves(self, size: int, schedule: int) -> Iterator[np.ndarray]:
        """Of at most `size` programs. Schedule 0 is the order of the numbers."""
        count = self.count
        if schedule and count > 1:
            keys = _scrambled(schedule, count + 1)
            order = keys[1:].argsort().astype(np.int32)
            if keys.item(0) % STAGGERED == 0:
                size = min(size, -(-count // 2))
        else:
            order = np.arange(count, dtype=np.int32)
        return (order[start : start + size] for start in range(0, count, size))
