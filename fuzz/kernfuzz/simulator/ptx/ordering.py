"""Which accesses of different threads are in order: by barriers, by a warp's own, or by fences and atomics.

An atomic write releases what came before a fence that came before it. An atomic whose result is used always
acquires, as NVIDIA's own examples have no fence on that side.
"""

import bisect
import functools
from collections.abc import Sequence

import attrs
import numpy as np

from kernfuzz.simulator.accesses import Access
from kernfuzz.simulator.ordering import TIME, Ordering
from kernfuzz.simulator.ptx.phases import NEVER, Phases, Visits
from kernfuzz.simulator.ptx.threads import LANES, WARP, Warps

Events = list[tuple[int, np.ndarray]]  # each a time, and the threads that took part


@attrs.define
class History:
    in_step: bool = False  # as if each warp met after every op
    barriers: Events = attrs.field(factory=list)
    whole_warps: Events = attrs.field(factory=list)
    parts_of_warps: Events = attrs.field(factory=list)
    masks: dict[int, np.ndarray] = attrs.field(factory=dict)  # of those, by time: whom each thread met
    block_fences: Events = attrs.field(factory=list)  # every fence is one
    device_fences: Events = attrs.field(factory=list)
    arrivals: Visits = attrs.field(factory=list)
    departures: Visits = attrs.field(factory=list)


class _Times:
    """When each run of `size` threads had such an event."""

    def __init__(self, events: Events, size: int, since: int) -> None:
        keys, units, latest = [np.array([-1, 2**62])], np.zeros(0, np.int64), None
        for time, threads in events[bisect.bisect_left(events, since, key=TIME) :]:
            if threads is not latest:
                latest, units = threads, np.unique(threads // size).astype(np.int64) << 32
            keys.append(units + time)
        self._keys, self._size = np.sort(np.concatenate(keys)), size

    def _units(self, threads: np.ndarray) -> np.ndarray:
        return (threads // self._size).astype(np.int64) << 32

    def next(self, threads: np.ndarray, time: np.ndarray) -> np.ndarray:
        units = self._units(threads)
        return np.minimum(self._keys[np.searchsorted(self._keys, units + time)] - units, NEVER)

    def last(self, threads: np.ndarray, time: np.ndarray) -> np.ndarray:
        units = self._units(threads)
        return np.maximum(self._keys[np.searchsorted(self._keys, units + time, "right") - 1] - units, -1)


def _met(threads: np.ndarray, masks: np.ndarray, warps: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    """For some lanes of each of these warps, the lanes that they met."""
    keys, places = np.unique(warps.astype(np.int64) << WARP | lanes, return_inverse=True)
    here = Warps(threads)
    rows = np.searchsorted(here.numbers, keys >> WARP).clip(max=len(here.numbers) - 1)
    taking = keys & here.present[rows] * (here.numbers[rows] == keys >> WARP)
    met = np.bitwise_or.reduce(here.table(masks)[rows] * (taking[:, None] >> LANES & 1), 1)
    return (met & here.present[rows]).astype(np.uint32)[places]


class ThreadOrdering(Ordering):
    def __init__(self, record: Sequence[Access], stride: int, history: History, since: int = 0) -> None:
        """`since` is a time before all the accesses that will be asked about."""
        super().__init__(record, stride)
        self._history, self._since = history, since
        self._times = functools.cache(lambda kind, size: _Times(getattr(history, kind), size, since))

    def _last_in_warp(self, threads: np.ndarray, time: np.ndarray) -> np.ndarray:
        whole, parts = self._times("whole_warps", WARP), self._times("parts_of_warps", 1)
        return np.maximum(whole.last(threads, time), parts.last(threads, time))

    def _next_in_warp(self, threads: np.ndarray, time: np.ndarray) -> np.ndarray:
        whole, parts = self._times("whole_warps", WARP), self._times("parts_of_warps", 1)
        return np.minimum(whole.next(threads, time), parts.next(threads, time))

    @functools.cached_property
    def _phases(self) -> Phases:
        visits = self._history.arrivals, self._history.departures
        return Phases(*visits, self._team, self._since, self._last_in_warp, self._next_in_warp)

    def _by_masks(self, one: np.ndarray, start: np.ndarray, other: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Whether meetings of parts of a warp lead from one lane to the other. For flat arrays."""
        ordered, events = np.zeros(len(one), bool), self._history.parts_of_warps
        told = np.uint32(1) << (one % WARP).astype(np.uint32)  # the lanes that come after the first access
        order = np.argsort(start, kind="stable")
        starts, begun, left = start[order], 0, order[:0]
        for time, threads in events[bisect.bisect_left(events, start.min(initial=NEVER), key=TIME) :]:
            joining = int(np.searchsorted(starts, time, "right"))
            left, begun = np.concatenate([left, order[begun:joining]]), joining
            if len(left := left[end[left] >= time]):
                told[left] |= _met(threads, self._history.masks[time], one[left] // WARP, told[left])
                ordered[left] = told[left] >> other[left] % WARP & 1
                left = left[~ordered[left]]
            if begun == len(one) and not len(left):
                break
        return ordered

    def _in_block(self, one: np.ndarray, start: np.ndarray, other: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Without atomics."""
        unit = WARP if self._history.in_step else 1
        ordered = (one // unit == other // unit) & (start <= end)
        same = one // self._team == other // self._team
        ordered |= same & (self._times("barriers", self._team).next(one, start) <= end)
        if (mates := (one // WARP == other // WARP) & ~ordered).any():
            met = mates & (self._next_in_warp(one, start) <= self._last_in_warp(other, end))
            if self._history.masks and met.any():
                partly = met & (self._times("whole_warps", WARP).next(one, start) > end)
                pairs = np.broadcast_arrays(one, start, other, end)
                met[partly] = self._by_masks(*(each[partly] for each in pairs))
            ordered |= met
        if self._history.departures and (left := same & ~ordered).any():
            pairs = np.broadcast_arrays(one, start, other, end)
            ordered[left] = self._phases.ordered(*(each[left] for each in pairs))
        return ordered

    def _fenced(
        self, kind: str, one: np.ndarray, start: np.ndarray, other: np.ndarray, end: np.ndarray
    ) -> np.ndarray:
        """Whether a fence lies between: of either thread, or of a third between two barriers."""
        own, any_thread = self._times(kind, 1), self._times(kind, self._team)
        barriers = self._times("barriers", self._team)
        return (
            self._in_block(one, own.next(one, start), other, end)
            | self._in_block(one, start, other, own.last(other, end))
            | (any_thread.next(one, barriers.next(one, start)) <= barriers.last(other, end))
        )

    def _by_atomics(self, first: np.ndarray, start: int, second: np.ndarray, end: int) -> np.ndarray:
        """For threads of one block at one time, and threads of one block at a later one."""
        team, other = int(first[0]) // self._team, int(second[0]) // self._team
        if not (releases := self.chains.known(team, start, other, end)):
            return np.zeros(len(first), bool)
        clocks = self.chains.clocks[other]
        learnt = [
            clocks[bisect.bisect_left(clocks, each.number, key=lambda clock: clock[1].get(each.cell, 0))][0]
            for each in releases
        ]
        time, thread = np.array([each[:2] for each in releases]).T
        kind = "block_fences" if team == other else "device_fences"
        released = self._fenced(kind, first[:, None], np.array(start), thread, time)
        acquires = self.chains.acquires[other]
        since, until = (bisect.bisect_left(acquires, each, key=TIME) for each in (min(learnt), end))
        time, thread = np.array(acquires[since:until]).T
        acquired = self._in_block(thread, time, second[:, None], np.array(end))
        return np.where(released, learnt, NEVER).min(1) <= np.where(acquired, time, -1).max(1)

    def first_unordered(
        self, first: np.ndarray, start: np.ndarray, second: np.ndarray, end: np.ndarray
    ) -> int | None:
        left = np.flatnonzero(~self._in_block(first, start, second, end))
        if not len(left):
            return None
        if not (self._history.block_fences and self.chains.releases):
            return int(left[0])
        moments = np.stack([first // self._team, start, second // self._team, end], 1)[left]
        _, leaders, kinds = np.unique(moments, axis=0, return_index=True, return_inverse=True)
        kinds = kinds.reshape(-1)
        members = np.split(left[np.argsort(kinds, kind="stable")], np.cumsum(np.bincount(kinds))[:-1])
        for kind in np.argsort(leaders).tolist():
            pairs = members[kind]
            pairs = pairs[np.sort(np.unique(first[pairs].astype(np.int64) << 32 | second[pairs], True)[1])]
            ordered = self._by_atomics(first[pairs], int(start[pairs[0]]), second[pairs], int(end[pairs[0]]))
            if not ordered.all():
                return int(pairs[ordered.argmin()])
        return None
