"""The threads of a launch: their numbers and names, and the warps of a group."""

import functools
from collections.abc import Iterator

import attrs
import numpy as np

from kernfuzz.simulator.grid import WAVE_LANES, Grid
from kernfuzz.simulator.report import NotModelled

WARP = 32
ALL_LANES = 2**WARP - 1
LANES = np.arange(WARP, dtype=np.uint32)
# Threads that run at once. A thread has many registers, so fewer of them than of lanes fill the cache.
WAVE_THREADS = WAVE_LANES // 4
# Threads that swap one cell each try again whenever another succeeds, which costs the square of this.
POLLING_THREADS = 1024
# More would take minutes.
MOST_THREADS = 2**26


@attrs.frozen
class Threads(Grid):
    """A thread's number counts blocks in the order in which they start, each padded to whole warps."""

    block: Grid
    order: np.ndarray  # the blocks' own numbers
    wave: int  # in blocks
    stride: int
    noun: str  # for a block

    @classmethod
    def of(cls, grid: Grid, block: Grid, polls: bool, schedule: int, noun: str) -> "Threads":
        stride = -(-block.count // WARP) * WARP
        if grid.count * stride > MOST_THREADS:
            raise NotModelled(f"the grid is beyond the simulator's limit of {MOST_THREADS:,} threads")
        size = max(1, (POLLING_THREADS if polls else WAVE_THREADS) // stride)
        waves = list(grid.in_waves(size, schedule))
        return cls(grid.sizes, block, np.concatenate(waves), len(waves[0]), stride, noun)

    def started(self) -> Iterator[np.ndarray]:
        within = np.arange(self.block.count, dtype=np.int32)
        for first in range(0, self.count, self.wave):
            blocks = np.arange(first, min(first + self.wave, self.count), dtype=np.int32)
            yield (blocks[:, None] * self.stride + within).reshape(-1)

    def within(self, threads: np.ndarray) -> np.ndarray:
        return threads - threads // self.stride * self.stride

    def blocks_of(self, threads: np.ndarray) -> np.ndarray:
        """Their own numbers; just one if they are all the same."""
        positions = threads // self.stride
        return self.order[positions[:1] if positions.min() == positions.max() else positions]

    def name(self, program: int) -> str:
        position, thread = divmod(program, self.stride)
        return f"thread {self.block.place(thread)} of {self.noun} {self.place(int(self.order[position]))}"


class Warps:
    """A group's threads as a table, with a row for each warp and a column for each lane."""

    def __init__(self, threads: np.ndarray) -> None:
        self.threads, self.lane = threads, (threads & (WARP - 1)).view(np.uint32)
        # Nearly always, the group is whole warps in order, and its registers are such tables already.
        self.whole = len(threads) % WARP == 0 and bool(
            (threads.reshape(-1, WARP) == (threads[::WARP, None] & -WARP) + LANES).all()
        )
        if self.whole:
            self.numbers, self.row = threads[::WARP] // WARP, np.arange(len(threads)) // WARP
        else:
            self.numbers, self.row = np.unique(threads // WARP, return_inverse=True)
        self._place = self.row * WARP + self.lane

    @functools.cached_property
    def present(self) -> np.ndarray:
        """For each warp, a mask of its lanes that are in the group."""
        return self.ballot(np.ones(1, bool))

    def table(self, values: np.ndarray) -> np.ndarray:
        """Lanes that are not in the group hold zero."""
        shape = (len(self.numbers), WARP, *values.shape[1:])
        if self.whole and len(values) > 1:
            return values.reshape(shape)
        table = np.zeros((shape[0] * WARP, *shape[2:]), values.dtype)
        table[self._place] = values
        return table.reshape(shape)

    def each(self, table: np.ndarray) -> np.ndarray:
        values = table.reshape(-1, *table.shape[2:])
        return values if self.whole else values[self._place]

    def from_lanes(self, values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        return self.table(values).take(self.row * WARP + lanes)

    def ballot(self, condition: np.ndarray) -> np.ndarray:
        return np.packbits(self.table(condition), axis=1, bitorder="little").view(np.uint32)[:, 0]
