"""Atomic updates whose lanes each see the effect of those before them."""

from collections.abc import Callable, Sequence

import numpy as np

from kernfuzz.simulator.regions import BITS

# With more lanes than this left at cells that others have too, one more pass over all beats a loop.
FEW = 32


def swapped(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
    return old ^ ((old ^ new) * (old == expected))


def _sums(memory: np.ndarray, cells: np.ndarray, addends: np.ndarray) -> np.ndarray:
    order = np.argsort(cells, kind="stable")
    before = np.cumsum(addends[order], dtype=addends.dtype) - addends[order]
    first = np.searchsorted(cells[order], cells[order])
    old = memory[cells]
    old[order] += before - before[first]
    np.add.at(memory, cells, addends)
    return old


def in_turn(
    memory: np.ndarray, cells: np.ndarray, function: Callable[..., np.ndarray], operands: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """What each lane found in its cell, and whether it changed that."""
    if function is np.add and memory.dtype.kind in "iu" and len(cells) > FEW:
        return _sums(memory, cells, operands[0]), operands[0] != 0
    bits = BITS[memory.itemsize]
    old, new = np.empty(len(cells), memory.dtype), np.empty(len(cells), memory.dtype)
    lanes = np.argsort(cells, kind="stable")
    while len(lanes) > FEW:
        # A pass settles the lanes of each cell up to the first that changes it.
        own = cells[lanes]
        old[lanes] = found = memory[own]
        new[lanes] = made = np.asarray(function(found, *[each[lanes] for each in operands]), memory.dtype)
        changes = found.view(bits) != made.view(bits)
        before = np.cumsum(changes) - changes
        settled = before == before[np.searchsorted(own, own)]
        memory[own[settled & changes]] = made[settled & changes]
        lanes, count = lanes[~settled], np.count_nonzero(settled)
        if count < max(FEW, len(lanes) // FEW):
            break
    for lane in lanes.tolist():
        cell = cells[lane]
        old[lane] = found = memory[cell]
        memory[cell] = new[lane] = function(found, *[operand[lane] for operand in operands])
    return old, old.view(bits) != new.view(bits)
