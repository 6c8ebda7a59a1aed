"""Atomic updates whose lanes each see the effect of those before them."""

from collections.abc import Callable, Sequence

import numpy as np

from kernfuzz.simulator.regions import BITS


def in_turn(
    memory: np.ndarray, cells: np.ndarray, function: Callable[..., np.ndarray], operands: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """What each lane found in its cell, and whether it changed that."""
    old, alone = memory[cells], np.ones(len(cells), bool)
    if len(cells) > 1:
        order = np.argsort(cells, kind="stable")
        alone[order[1:]] = cells[order[1:]] != cells[order[:-1]]
    new = np.array(function(old, *operands))
    memory[cells[alone]] = new[alone]  # the first lane at each cell
    for lane in np.flatnonzero(~alone).tolist():
        cell = cells[lane]
        old[lane] = found = memory[cell]
        memory[cell] = new[lane] = function(found, *[operand[lane] for operand in operands])
    bits = BITS[memory.itemsize]
    return old, old.view(bits) != new.view(bits)
