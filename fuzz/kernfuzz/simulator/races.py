"""Races: two touches of one cell by different programs, one a write and one plain, that nothing orders.

Each touch is held against the nearest writes of other programs on both sides of it. A pair that is reported
is a race in every schedule that gives the same synchronisation, whatever the values came to in this one.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.simulator.accesses import Access, Action, Site
from kernfuzz.simulator.contests import Touches, touches_of
from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.ordering import Ordering

RACE = "race"  # the symptom

Pairs = tuple[np.ndarray, np.ndarray]  # rows of a table of touches: the earlier, and the later


def _latest(marked: np.ndarray) -> np.ndarray:
    """For each row, the last marked one that is not after it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def _rivals_before(cell: np.ndarray, program: np.ndarray, marked: np.ndarray) -> Pairs:
    """Each row with the nearest earlier marked row of its cell and of another program."""
    chosen = np.flatnonzero(marked)
    if not len(chosen):
        return chosen, chosen
    run_start = _latest(np.diff(program[chosen], prepend=-1) != 0)
    nearest = np.cumsum(marked) - marked - 1  # a position in `chosen`
    own = (nearest >= 0) & (program[chosen[nearest]] == program)
    nearest = np.where(own, run_start[nearest] - 1, nearest)
    found = (nearest >= 0) & (cell[chosen[nearest]] == cell)
    return chosen[nearest[found]], np.flatnonzero(found)


def _conflicts(touches: Touches) -> Pairs:
    cell, program, last = touches.cell, touches.program, len(touches.cell) - 1
    stores, pairs = touches.writes & touches.plain, []
    for marked in (stores, touches.writes & ~touches.plain):
        pairs.append(_rivals_before(cell, program, marked))
        later, earlier = _rivals_before(cell[::-1], program[::-1], marked[::-1])
        pairs.append((last - earlier, last - later))
    # The lanes of one store are different threads.
    alike = (np.diff(cell) == 0) & (np.diff(touches.time) == 0) & (np.diff(program) == 0)
    lanes = np.flatnonzero(stores[1:] & alike)
    first, second = (np.concatenate(side) for side in zip(*pairs, (lanes, lanes + 1), strict=True))
    plain = touches.plain[first] | touches.plain[second]
    return first[plain], second[plain]


def _own_latest(touches: Touches, marked: np.ndarray) -> np.ndarray:
    """For each row, the last marked one of the same cell and program that is not after it, or -1."""
    order = np.lexsort((touches.program, touches.cell))
    latest = _latest(marked[order])
    rows = order[latest]
    same = (touches.cell[rows] == touches.cell[order]) & (touches.program[rows] == touches.program[order])
    result = np.empty_like(order)
    result[order] = np.where(same & (latest >= 0), rows, -1)
    return result


def _harmless(touches: Touches, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    value, plain, writes = touches.value, touches.plain, touches.writes
    equal = plain[first] & plain[second] & (value[first] == value[second])
    # A load after a store of its value may owe that value to the store, unless it would have found it anyway:
    # its own program had stored it, or it was there from the start.
    own = _own_latest(touches, writes)[second]
    start = _latest(np.diff(touches.cell, prepend=-1) != 0)[second]
    stored = (own >= 0) & plain[own] & (value[own] == value[second])
    initial = plain[start] & ~writes[start] & (value[start] == value[second])
    # A program that has seen an atomic's effect on a cell comes after it there, with no acquire.
    seen = ~plain[first] & (_own_latest(touches, touches.observes)[second] > first)
    return (equal & (writes[second] | stored | initial)) | seen


def _unordered(touches: Touches, pairs: Pairs, ordering: Ordering) -> tuple[int, int] | None:
    """The pair to show: of the first cell, and of the lowest programs."""
    first, second = pairs
    program, time = touches.program, touches.time
    order = np.lexsort((program[first] + program[second], touches.cell[first]))
    first, second = first[order], second[order]
    found = ordering.first_unordered(program[first], time[first], program[second], time[second])
    return None if found is None else (int(first[found]), int(second[found]))


def _consequence(touches: Touches, pair: tuple[int, int], record: Mapping[int, Access], grid: Grid) -> str:
    """A schedule in which it matters."""
    write, other = pair if touches.writes[pair[0]] else pair[::-1]
    writer, rival = (grid.name(int(touches.program[row])) for row in (write, other))
    if touches.writes[other] and touches.plain[write] and touches.plain[other]:
        one, two = (_shown(record[touches.time[row]], int(touches.lane[row])) for row in (write, other))
        return f"it ends as {one} or as {two}, whichever is stored last"
    if touches.writes[other]:
        return "the atomic update is lost when the plain store comes after it"
    later = np.arange(len(touches.cell)) > other
    same = (touches.cell == touches.cell[other]) & (touches.program == touches.program[other])
    if (later & same & touches.writes & touches.plain).any():
        return f"the update of {writer} is lost when {rival} loads before it and stores after it"
    return f"{rival} gets the old value or the new one, whichever of them runs first"


def _shown(access: Access, lane: int) -> str:
    assert access.values is not None
    bits, dtype = access.flat(access.values)[lane], access.region.dtype
    return str(bits.view(dtype)) if dtype.itemsize == bits.itemsize else hex(bits)


def _weak_atomics(touches: Touches, pair: tuple[int, int], ordering: Ordering) -> str:
    (first, second), (start, end) = (each[list(pair)].tolist() for each in (touches.program, touches.time))
    duties = ordering.neglected(first, start, second, end) if first != second else ()
    orders = {site.line: duty for site, duty in duties}
    orders |= {
        site.line: "acq_rel"
        for site, duty in duties
        if orders[site.line] != duty or site.acquires or site.releases
    }
    cures = " and ".join(f'sem="{order}" at {line}' for line, order in orders.items())
    return cures and f'\nin this run, {cures} would order them, with scope="gpu"'


def _failure(
    touches: Touches, pair: tuple[int, int], record: Mapping[int, Access], grid: Grid, ordering: Ordering
) -> Failure:
    rows = sorted(pair, key=lambda row: (not touches.writes[row], touches.program[row]))
    one, two = (record[touches.time[row]] for row in rows)
    who, rival = (grid.name(int(touches.program[row])) for row in rows)
    element = one.region.element(int(one.addresses()[touches.lane[rows[0]]]))
    if who == rival:
        what = f"two lanes of {who} store {element} at {one.site.where}"
    else:
        what = (
            f"{who} {one.site.action.value} {element} at {one.site.where},"
            f" and {rival} {two.site.action.value} it at {two.site.where}"
        )
    consequence = _consequence(touches, (rows[0], rows[1]), record, grid)
    consequence += _weak_atomics(touches, pair, ordering)
    return Failure(Kind.RACE, RACE, f"{what}; nothing orders them\n{consequence}", place=str(one.site.line))


def _race(touches: Touches, any_order: bool, ordering: Ordering) -> tuple[int, int] | None:
    first, second = _conflicts(touches)
    harmful = ~_harmless(touches, first, second)
    stores = touches.writes & touches.plain
    colliding = stores[first] & stores[second]
    # A load in the pair says more of what is lost.
    for chosen in (harmful & ~colliding, harmful & colliding & (not any_order)):
        if chosen.any() and (pair := _unordered(touches, (first[chosen], second[chosen]), ordering)):
            return pair
    return None


def beyond_their_scope(record: Sequence[Access], team: int, noun: str) -> Iterator[str]:
    """A warning for atomics of one block's scope that meet another block's. NVIDIA's GPUs so far make all
    atomics on global memory in one cache, so no update is lost there yet."""
    by_site: dict[Site, list[Access]] = collections.defaultdict(list)
    for access in record:
        if access.site.local and access.site.action is Action.ATOMIC_UPDATE:
            by_site[access.site].append(access)
    for site, accesses in by_site.items():
        cells = np.concatenate([each.addresses() for each in accesses])
        teams = np.concatenate([each.actors // team for each in accesses])
        order = np.argsort(cells)
        if ((np.diff(cells[order]) == 0) & (np.diff(teams[order]) != 0)).any():
            yield (
                f"several {noun}s update one element by the atomic at {site.line}, whose scope is one {noun}:"
                " CUDA does not make it atomic between them"
            )


def races_in(record: Sequence[Access], grid: Grid, any_order: bool, ordering: Ordering) -> Iterator[Failure]:
    """At most one for each allocation. With `any_order`, two plain stores are none."""
    by_allocation: dict[int, list[Access]] = collections.defaultdict(list)
    for access in record:
        by_allocation[access.region.allocation].append(access)
    for accesses in by_allocation.values():
        for touches in touches_of(accesses):
            if pair := _race(touches, any_order, ordering):
                yield _failure(touches, pair, {access.time: access for access in accesses}, grid, ordering)
                break
