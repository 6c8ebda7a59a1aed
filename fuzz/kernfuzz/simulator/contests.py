"""Sifting a launch's record for the cells that more than one program or lane has a hand in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernfuzz.simulator.accesses import Access, Action
from kernfuzz.simulator.regions import BITS

# A table with an entry for every cell is used while it is at most so many times longer than the record.
SPARSENESS = 16
PIECE = 2**15  # rows
# So many contested cells are searched before the rest are sorted, which a launch that races seldom needs.
FIRST_CELLS = PIECE // 2


class Touches(NamedTuple):
    """A row for each touch of a contested cell, sorted by cell and then in the order of events."""

    cell: np.ndarray
    time: np.ndarray
    lane: np.ndarray  # among the access's active lanes
    program: np.ndarray
    value: np.ndarray  # of a plain access
    writes: np.ndarray
    plain: np.ndarray
    observes: np.ndarray

    def pieces(self) -> Iterator["Touches"]:
        """Each holds whole cells. They fit the processor's cache, and the search ends at the first race."""
        start = 0
        while start < len(self.cell):
            end = int(np.searchsorted(self.cell, self.cell[: start + PIECE][-1], "right"))
            yield Touches(*(column[start:end] for column in self))
            start = end


def _writes(access: Access) -> bool:
    return access.site.action in (Action.STORE, Action.ATOMIC_UPDATE)


def _is_plain(access: Access) -> bool:
    return access.site.action in (Action.LOAD, Action.STORE)


def _spread(access: Access, width: int, array: np.ndarray) -> np.ndarray:
    """From a value for each lane to one for each cell of `width` bytes."""
    return array if access.site.width == width else np.repeat(array, access.site.width // width)


def _numbered(accesses: Sequence[Access], width: int) -> tuple[list[np.ndarray], int]:
    """The cells of each access, under one numbering for the whole allocation, and a bound on the numbers."""
    start = min(access.region.origin(width) for access in accesses)
    count = (max(access.region.start + access.region.size for access in accesses) - start) // width
    cells = []
    for access in accesses:
        own, parts = access.cells, access.site.width // width
        if parts > 1:
            own = (own[:, None] * parts + np.arange(parts)).reshape(-1)
        lead = (access.region.origin(access.site.width) - start) // width
        cells.append(own + lead if lead else own)
    lengths = [len(each) for each in cells]
    if count > SPARSENESS * sum(lengths) + 2**12:
        distinct, numbers = np.unique(np.concatenate(cells), return_inverse=True)
        return np.split(numbers, np.cumsum(lengths[:-1])), len(distinct)
    return cells, count


def _all_distinct(cells: Sequence[np.ndarray], count: int) -> bool:
    seen = np.zeros(count, bool)
    for each in cells:
        seen[each] = True
    return np.count_nonzero(seen) == sum(map(len, cells))


def _contested(accesses: Sequence[Access], cells: Sequence[np.ndarray], count: int, width: int) -> np.ndarray:
    """Marks cells that one program writes and another touches, or that two lanes of one store write."""
    owners, contested = np.full(count, -1, np.int32), np.zeros(count, bool)
    for access, own in zip(accesses, cells, strict=True):
        if access.site.action is Action.STORE:
            lanes = np.arange(len(own), dtype=np.int32)
            owners[own] = lanes
            contested[own[owners[own] != lanes]] = True
        if _writes(access):
            owners[own] = _spread(access, width, access.actors)
    for access, own in zip(accesses, cells, strict=True):
        owner = owners[own]
        contested[own[(owner != _spread(access, width, access.actors)) & (owner >= 0)]] = True
    return contested


def _table(
    accesses: Sequence[Access], cells: Sequence[np.ndarray], width: int, chosen: np.ndarray
) -> Touches:
    parts = []
    for access, own in zip(accesses, cells, strict=True):
        kept = np.flatnonzero(chosen[own])
        lanes, plain = kept // (access.site.width // width), _is_plain(access)
        values = np.zeros(len(kept), np.uint64)
        if plain and access.values is not None:
            values[:] = np.ascontiguousarray(access.flat(access.values)).view(BITS[width])[kept]
        writes = _writes(access) if access.changed is None else access.changed[lanes]
        who = (own[kept], access.time, lanes, access.actors[lanes])
        columns = (*who, values, writes, plain, access.site.observes)
        parts.append([np.broadcast_to(column, len(kept)) for column in columns])
    table = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(table[0], kind="stable")
    return Touches(*(column[order] for column in table))


def touches_of(accesses: Sequence[Access]) -> Iterator[Touches]:
    """In pieces, for the accesses to one allocation. None where they cannot race, which is quick to tell."""
    if not any(map(_writes, accesses)) or not any(map(_is_plain, accesses)):
        return
    width = min(access.site.width for access in accesses)
    cells, count = _numbered(accesses, width)
    if all(map(_writes, accesses)) and _all_distinct(cells, count):
        return
    contested = np.flatnonzero(_contested(accesses, cells, count, width))
    for part in (contested[:FIRST_CELLS], contested[FIRST_CELLS:]):
        if len(part):
            chosen = np.zeros(count, bool)
            chosen[part] = True
            yield from _table(accesses, cells, width, chosen).pieces()
