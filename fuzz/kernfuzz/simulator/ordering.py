"""Which accesses of different programs an acquire and a release put in order.

The atomic updates of one cell form a chain, and an acquire learns of every release before it in the chain.
So what a program knows is, for each cell, how far along its chain it has seen, at first hand or through
others. Only cells whose value some program uses take part: nobody can wait on the rest, and the order that
their updates happened to take is luck.
"""

import bisect
import collections
import operator
from collections.abc import Sequence

import numpy as np

from kernfuzz.simulator.accesses import Access, Action

Clock = dict[int, int]  # by address: the number of the latest release that is known
_TIME = operator.itemgetter(0)


def _joined(one: Clock, other: Clock) -> Clock:
    """Clocks are shared, and so never changed."""
    news = {cell: number for cell, number in other.items() if number > one.get(cell, 0)}
    return one | news if news else one


class Ordering:
    """A time is a position in the record."""

    def __init__(self, record: Sequence[Access]) -> None:
        self._releases: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
        self._clocks: dict[int, list[tuple[int, Clock]]] = collections.defaultdict(lambda: [(-1, {})])
        watched = [access.addresses() for access in record if access.site.observes]
        if watched:
            self._follow(record, np.unique(np.concatenate(watched)))

    def __bool__(self) -> bool:
        return bool(self._releases)

    def _follow(self, record: Sequence[Access], watched: np.ndarray) -> None:
        published: dict[int, Clock] = {}
        number = 0
        for time, access in enumerate(record):
            site = access.site
            if not (site.acquires or site.releases):
                continue
            addresses = access.addresses()
            # An update that changed nothing, such as a failed try at a lock, cannot be waited for.
            releasing = np.full(len(addresses), site.releases and site.action is Action.ATOMIC_UPDATE)
            if access.changed is not None:
                releasing &= access.changed
            kept = watched.take(np.searchsorted(watched, addresses), mode="clip") == addresses
            lanes = (each[kept].tolist() for each in (access.actors, addresses, releasing))
            for program, cell, releases in zip(*lanes, strict=True):
                history = self._clocks[program]
                clock = history[-1][1]
                if site.acquires and cell in published and published[cell][cell] > clock.get(cell, 0):
                    clock = _joined(clock, published[cell])
                    history.append((time, clock))
                if releases:
                    number += 1
                    self._releases[program].append((time, cell, number))
                    published[cell] = _joined(published.get(cell, {}), clock) | {cell: number}

    def orders(self, first: int, first_time: int, second: int, second_time: int) -> bool:
        """Whether what one program did at one time happens before what another did at a later one."""
        history, releases = self._clocks[second], self._releases[first]
        clock = history[bisect.bisect_left(history, second_time, key=_TIME) - 1][1]
        later = range(bisect.bisect_left(releases, first_time, key=_TIME), len(releases))
        return any(clock.get(releases[each][1], 0) >= releases[each][2] for each in later)
