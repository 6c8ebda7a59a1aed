"""The order that comes of barriers for part of a block: a `bar` with a count, and an `mbarrier`.

Threads arrive at a phase of such a barrier, and the same threads or others depart when it is complete. What a
thread did before it arrived comes before what another does after it departs.
"""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from kernfuzz.simulator.ordering import TIME
from kernfuzz.simulator.ptx.threads import WARP

NEVER = 2**32 - 1  # as a time
# A phase's key is its barrier's number or address, above a count of this many bits. Keys are a block's own,
# and a phase whose key is one more than another's includes it.
PHASE_BITS = 24
Visits = list[tuple[int, np.ndarray, np.ndarray]]  # each a time, some threads, and the key of each
# For threads and times, the nearest time on one side at which each met its warp.
Meeting = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _by_thread(visits: Visits, since: int) -> np.ndarray:
    """Three rows: threads in order, times and keys."""
    rows = [
        np.stack(np.broadcast_arrays(threads, time, keys))
        for time, threads, keys in visits[bisect.bisect_left(visits, since, key=TIME) :]
    ]
    table = np.concatenate([np.zeros((3, 0), np.int64), *rows], 1)
    return table[:, np.argsort(table[0], kind="stable")]


class Phases:
    def __init__(
        self, arrivals: Visits, departures: Visits, stride: int, since: int, last: Meeting, next: Meeting
    ) -> None:
        self._visits = _by_thread(arrivals, since), _by_thread(departures, since)
        self._stride, self._last, self._next = stride, last, next
        self._tables = functools.lru_cache(maxsize=8)(self._tables_of)

    def _table(
        self, visits: np.ndarray, keys: np.ndarray, first: int, best: np.ufunc, met: Meeting, none: int
    ) -> np.ndarray:
        """A time for each phase and thread. A lane's visit serves the lanes that it meets in its warp."""
        threads, times, rows = visits[0], visits[1], np.searchsorted(keys, visits[2])
        own, warps = (np.full((len(keys), self._stride // size), none) for size in (1, WARP))
        best.at(own, (rows, threads - first), times)
        best.at(warps, (rows, (threads - first) // WARP), met(threads, times))
        return best(own, met(first + np.arange(self._stride), warps.repeat(WARP, 1)))

    def _tables_of(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """For each phase and thread: until when its accesses come before it, and from when after it."""
        first = block * self._stride
        arrivals, departures = (
            each[:, slice(*np.searchsorted(each[0], [first, first + self._stride]))] for each in self._visits
        )
        keys = np.union1d(arrivals[2], departures[2])
        before = self._table(arrivals, keys, first, np.maximum, self._last, -1)
        after = self._table(departures, keys, first, np.minimum, self._next, NEVER)
        for row in np.flatnonzero(np.diff(keys) == 1).tolist():
            np.maximum(before[row + 1], before[row], out=before[row + 1])
        order = np.argsort(after.min(1))
        before, after = before[order], after[order]
        for row in range(1, len(keys)):  # a thread that departs from one phase carries it to the next
            carried = (after[:row] <= before[row]).any(1)
            np.maximum(before[row], before[:row][carried].max(0, initial=-1), out=before[row])
        return before, after

    def ordered(self, one: np.ndarray, start: np.ndarray, other: np.ndarray, end: np.ndarray) -> np.ndarray:
        """For flat arrays. The two threads of a pair are of one block."""
        ordered, blocks = np.zeros(len(one), bool), one // self._stride
        order = np.argsort(blocks, kind="stable")
        for left in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            block = int(blocks[left[0]])
            first = block * self._stride
            for before, after in zip(*self._tables(block), strict=True):
                between = (start[left] <= before[one[left] - first]) & (
                    after[other[left] - first] <= end[left]
                )
                ordered[left[between]] = True
                if not len(left := left[~between]):
                    break
        return ordered
