"""What threads do together: barriers, and a warp's shuffles, votes and reductions.

When a step runs, its gate has let through only warps whose named lanes are all in the group, or have ended.
"""

from typing import Any

import numpy as np

from kernfuzz.simulator.group import Group
from kernfuzz.simulator.ptx.gates import BARRIERS, Barrier, WarpGate
from kernfuzz.simulator.ptx.ir import PRED, S32, U32, Op
from kernfuzz.simulator.ptx.machine import machine_of
from kernfuzz.simulator.ptx.ops.table import Form, Function, models
from kernfuzz.simulator.ptx.threads import ALL_LANES, LANES, WARP, Warps

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def warps_of(group: Group) -> Warps:
    return machine_of(group).warps_of(group.programs)


def _nothing(*values: np.ndarray) -> None:
    pass


def _arrive(group: Group, number: np.ndarray, count: np.ndarray) -> None:
    machine = machine_of(group)
    blocks = group.programs // machine.threads.stride
    units, unit, counts = np.unique(blocks * BARRIERS + number % BARRIERS, False, True, True)
    machine.history.arrivals.append((machine.memory.tick(), group.programs, machine.tally.keys(units)[unit]))
    for each, here in zip(units.tolist(), counts.tolist(), strict=True):
        machine.tally.arrived[each] += -(-here // WARP) * WARP


def _counting(kind: str) -> Function:
    def count(group: Group, *values: np.ndarray) -> np.ndarray:
        blocks = group.programs // machine_of(group).threads.stride
        blocks -= blocks.min()
        ayes = np.bincount(blocks, np.broadcast_to(values[-1], blocks.shape))
        return {"popc": ayes, "or": ayes > 0, "and": ayes == np.bincount(blocks)}[kind][blocks]

    return count


@models("bar", "barrier")
def _barrier(op: Op) -> Form:
    op.word("cta")
    if op.word("warp"):
        return Form(_nothing, [U32], [], on_bits=True, gate=WarpGate(op, (0,), kin="warp"))
    if op.word("arrive"):
        return Form(_arrive, [U32], [], with_group=True, on_bits=True)
    reads = tuple(range(len(op.sources) - op.has_result))
    if op.word("red"):
        takes = [*[U32] * len(reads), PRED]
        return Form(_counting(op.word("popc", "and", "or")), takes, [op.type], True, gate=Barrier(op, reads))
    # `__syncthreads` is aligned: the whole block must come to the same one.
    aligned = (op.name == "bar" or "aligned" in op.words) and len(reads) == 1
    gate = Barrier(op, reads, kin="block") if aligned else Barrier(op, reads, len(reads))
    return Form(_nothing, [U32], [], on_bits=True, gate=gate)


def _together(op: Op, function: Function, takes: list, gives: list) -> Form:
    """For an op whose last source is its mask."""
    if "sync" not in op.words:
        raise op.refused()

    def exchange(group: Group, *values: np.ndarray) -> Any:
        machine = machine_of(group)
        if machine.company is None:
            return function(group, *values)
        threads, everyones = machine.company
        typed = (each.view(own.dtype) for each, own in zip(everyones, values, strict=True))
        results, order = function(Group(machine, threads, None), *typed), np.argsort(threads)
        rows = order[np.searchsorted(threads, group.programs, sorter=order)]
        return [each[rows] for each in results] if len(gives) > 1 else results[rows]

    gate = WarpGate(op, tuple(range(len(op.sources))), kin=op.opcode)
    return Form(exchange, takes, gives, with_group=True, gate=gate)


def _members(warps: Warps, mask: np.ndarray) -> np.ndarray:
    return warps.present[warps.row] & mask


def _or_undefined(
    op: Op, group: Group, values: np.ndarray, lanes: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """A value is undefined unless both its thread and the lane that it comes from take part."""
    machine, warps = machine_of(group), warps_of(group)
    if warps.whole and mask.min() == ALL_LANES:
        return values
    members = _members(warps, mask)
    outside, absent = members >> warps.lane & 1 == 0, members >> lanes & 1 == 0
    if not (undefined := outside | absent).any():
        return values
    if op not in machine.hinted:
        machine.hinted.add(op)
        first = np.flatnonzero(undefined)[group.programs[undefined].argmin()]
        who, lane = machine.threads.name(int(group.programs[first])), int(lanes[first])
        why = "its own lane is not in the mask" if outside[first] else f"lane {lane} takes no part"
        machine.memory.report.hints.append(
            f"{who} gets an undefined value from {op.name} at {op.line}: {why}"
        )
    return np.where(undefined, np.uint32(machine.settings.undefined * 0x01010101).view(values.dtype), values)


@models("shfl")
def _shuffle(op: Op) -> Form:
    mode = op.word("up", "down", "bfly", "idx")

    def shuffle(
        group: Group, values: np.ndarray, by: np.ndarray, bounds: np.ndarray, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        warps = warps_of(group)
        lane, by, segment = warps.lane.view(np.int32), by & 31, bounds >> 8 & 31
        first = lane & segment
        edge = first | bounds & 31 & ~segment
        if mode == "up":
            inside = (source := lane - by) >= edge
        else:
            source = lane + by if mode == "down" else lane ^ by if mode == "bfly" else first | by & ~segment
            inside = source <= edge
        lanes = np.where(inside, source, lane).view(np.uint32)
        return _or_undefined(op, group, warps.from_lanes(values, lanes), lanes, mask), inside

    return _together(op, shuffle, [U32, S32, S32, U32], [U32, PRED])


@models("vote")
def _vote(op: Op) -> Form:
    mode = op.word("ballot", "all", "any", "uni")

    def vote(group: Group, holds: np.ndarray, mask: np.ndarray) -> np.ndarray:
        warps = warps_of(group)
        ayes, members = warps.ballot(holds)[warps.row] & mask, _members(warps, mask)
        if mode == "ballot":
            return _or_undefined(op, group, ayes, warps.lane, mask)
        return ayes != 0 if mode == "any" else (ayes == members) | ((ayes == 0) & (mode == "uni"))

    return _together(op, vote, [PRED, U32], [op.type])


@models("match")
def _match(op: Op) -> Form:
    every = op.word("any", "all") == "all"

    def match(group: Group, values: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        warps = warps_of(group)
        equal, members = warps.table(values)[warps.row] == values[:, None], _members(warps, mask)
        peers = np.packbits(equal, axis=1, bitorder="little").view(np.uint32)[:, 0] & members
        return peers * (peers == members) if every else peers, peers == members

    return _together(op, match, [op.type, U32], [U32, PRED])


@models("redux", floats=False)
def _reduce(op: Op) -> Form:
    function = _REDUCTIONS[op.word(*_REDUCTIONS)]

    def reduce(group: Group, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        warps = warps_of(group)
        taking = (_members(warps, mask)[:, None] >> LANES & 1).astype(bool)
        neutral = 0 if function in (np.add, np.bitwise_xor) else values[:, None]
        result = function.reduce(np.where(taking, warps.table(values)[warps.row], neutral), 1, values.dtype)
        return _or_undefined(op, group, result, warps.lane, mask)

    return _together(op, reduce, [op.type, U32], [op.type])


@models("activemask")
def _active(op: Op) -> Form:
    return Form(lambda group: warps_of(group).present[warps_of(group).row], [], [U32], with_group=True)
