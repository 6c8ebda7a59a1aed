"""Which accesses of different programs an acquire and a release put in order.

The atomic updates of one cell form a chain, and an acquire learns of every release before it in the chain.
So what a program knows is, for each cell, how far along its chain it has seen, at first hand or through
others. Only cells whose value some program uses take part: nobody can wait on the rest, and the order that
their updates happened to take is luck.
"""

import bisect
import collections
import functools
import operator
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from kernfuzz.simulator.accesses import Access, Action, Site

Clock = dict[int, int]  # by address: the number of the latest release that is known
TIME = operator.itemgetter(0)
RELEASE, ACQUIRE = "release", "acquire"
Duty = tuple[Site, str]  # an atomic, and one of those two


def _joined(one: Clock, other: Clock) -> Clock:
    """Clocks are shared, and so never changed."""
    news = {cell: number for cell, number in other.items() if number > one.get(cell, 0)}
    return one | news if news else one


class Release(NamedTuple):
    time: int
    program: int
    cell: int
    number: int


class Chains:
    """Each run of `team` programs shares one clock, and is known by its own number."""

    def __init__(self, record: Sequence[Access], team: int, supposed: Container[Duty] = ()) -> None:
        self.releases: dict[int, list[Release]] = collections.defaultdict(list)
        self.clocks: dict[int, list[tuple[int, Clock]]] = collections.defaultdict(lambda: [(-1, {})])
        # The time and the program of each acquire that told that program something new.
        self.acquires: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        if watched := [access.addresses() for access in record if access.site.observes]:
            self._follow(record, np.unique(np.concatenate(watched)), team, supposed)

    def _follow(
        self, record: Sequence[Access], watched: np.ndarray, size: int, supposed: Container[Duty]
    ) -> None:
        published: dict[int, Clock] = {}
        seen: dict[tuple[int, int], int] = {}
        number = 0
        for access in record:
            site, time = access.site, access.time
            acquires = site.acquires or (site, ACQUIRE) in supposed
            publishes = site.releases or (site, RELEASE) in supposed
            if not (acquires or publishes):
                continue
            addresses = access.addresses()
            # An update that changed nothing, such as a failed try at a lock, cannot be waited for.
            releasing = np.full(len(addresses), publishes and site.action is Action.ATOMIC_UPDATE)
            if access.changed is not None:
                releasing &= access.changed
            kept = watched.take(np.searchsorted(watched, addresses), mode="clip") == addresses
            lanes = (each[kept].tolist() for each in (access.actors, addresses, releasing))
            for program, cell, releases in zip(*lanes, strict=True):
                team = program // size
                history = self.clocks[team]
                clock, latest = history[-1][1], published[cell][cell] if cell in published else 0
                if acquires and latest > seen.get((program, cell), 0):
                    seen[program, cell] = latest
                    self.acquires[team].append((time, program))
                    if latest > clock.get(cell, 0):
                        clock = _joined(clock, published[cell])
                        history.append((time, clock))
                if releases:
                    number += 1
                    self.releases[team].append(Release(time, program, cell, number))
                    published[cell] = _joined(published.get(cell, {}), clock) | {cell: number}

    def known(self, team: int, start: int, other: int, end: int) -> list[Release]:
        """The releases of one team from `start` on that another has learnt of before `end`."""
        history, releases = self.clocks[other], self.releases[team]
        clock = history[bisect.bisect_left(history, end, key=TIME) - 1][1]
        later = releases[
            bisect.bisect_left(releases, start, key=TIME) : bisect.bisect(releases, end, key=TIME)
        ]
        return [each for each in later if clock.get(each.cell, 0) >= each.number]


class Ordering:
    def __init__(self, record: Sequence[Access], team: int = 1) -> None:
        self._record, self._team = record, team

    @functools.cached_property
    def chains(self) -> Chains:
        return Chains(self._record, self._team)

    def neglected(self, first: int, start: int, second: int, end: int) -> list[Duty]:
        """What the atomics between two unordered accesses lack to put them in order, and nothing more."""
        between = dict.fromkeys(each.site for each in self._record if start < each.time < end)
        duties = [
            (site, RELEASE) for site in between if site.action is Action.ATOMIC_UPDATE and not site.releases
        ]
        duties += [(site, ACQUIRE) for site in between if site.observes and not site.acquires]

        def suffice(supposed: set[Duty]) -> bool:
            chains = Chains(self._record, self._team, supposed)
            return bool(chains.known(first // self._team, start, second // self._team, end))

        if not (duties and suffice(needed := set(duties))):
            return []
        for duty in duties:
            if suffice(needed - {duty}):
                needed.remove(duty)
        return [duty for duty in duties if duty in needed]

    def first_unordered(
        self, first: np.ndarray, start: np.ndarray, second: np.ndarray, end: np.ndarray
    ) -> int | None:
        """Of pairs of accesses, each given by its program and time, the earlier one first."""
        if not len(first):
            return None
        if not self.chains.releases:
            return 0
        moments = np.stack([first, start, second, end], 1)  # the cells of a tile are alike in these
        distinct = np.sort(np.unique(moments, axis=0, return_index=True)[1]).tolist()
        return next((each for each in distinct if not self.chains.known(*moments[each].tolist())), None)
