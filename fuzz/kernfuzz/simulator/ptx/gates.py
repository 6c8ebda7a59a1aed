"""Places where threads wait for one another: a block's barriers, and whatever a warp does together."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import attrs
import numpy as np

from kernfuzz.simulator.ptx.ir import Op
from kernfuzz.simulator.ptx.threads import ALL_LANES, WARP

if TYPE_CHECKING:
    from kernfuzz.simulator.ptx.machine import Machine

BARRIERS = 16  # of a block


@attrs.frozen(eq=False)
class Gate:
    op: Op
    # The positions, among the op's sources, of the values that `admits` is given.
    reads: tuple[int, ...] = ()
    # Threads at any gates with this key meet. With none, they must be at this very one.
    key: Hashable = None

    @property
    def takes_all(self) -> bool:
        """Whether all of a block's threads that have not ended must come to this very one."""
        return False

    def admits(self, machine: "Machine", threads: np.ndarray, *values: np.ndarray) -> np.ndarray | None:
        """Which of the threads that are here may go on. None is all."""
        raise NotImplementedError


@attrs.frozen(eq=False)
class Barrier(Gate):
    """Its values are its number, and perhaps a count of threads. Those that have ended need not come."""

    @property
    def takes_all(self) -> bool:
        return self.key is None and len(self.reads) == 1

    def admits(self, machine: "Machine", threads: np.ndarray, *values: np.ndarray) -> np.ndarray | None:
        if len(threads) == machine.living and len(values) == len(values[0]) == 1:
            machine.all_met(threads)
            return None
        blocks = threads // machine.threads.stride
        units, first, unit, here = np.unique(
            blocks * BARRIERS + values[0] % BARRIERS,
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        complete = here == machine.living_in(blocks[first])
        if len(values) > 1:  # it counts whole warps
            wanted = np.broadcast_to(values[1], len(threads))[first].astype(int)
            earlier = np.array([machine.arrivals[each] for each in units.tolist()])
            complete |= -(-here // WARP) * WARP + earlier >= wanted
            for each, missing in zip(
                units[complete].tolist(), (wanted - here)[complete].tolist(), strict=True
            ):
                machine.arrivals[each] = max(machine.arrivals[each] - max(missing, 0), 0)
        if complete.any():
            machine.note(machine.history.barriers, threads[first[complete]])
        return None if complete.all() else complete[unit]


@attrs.frozen(eq=False)
class WarpGate(Gate):
    """Its value, if it has one, is a mask of the lanes that must come, unless they have ended."""

    def admits(self, machine: "Machine", threads: np.ndarray, *values: np.ndarray) -> np.ndarray | None:
        mask = values[0] if values else np.array([ALL_LANES], np.uint32)
        history, admitted = machine.history, None
        if len(threads) < machine.living:
            warps = machine.warps_of(threads)
            awaited = machine.lanes[warps.numbers] & ~warps.present
            if awaited.any() and (waiting := awaited[warps.row] & mask).any():
                admitted = waiting == 0
                threads = threads[admitted]
        if len(threads):
            machine.note(history.whole_warps if mask.min() == ALL_LANES else history.parts_of_warps, threads)
        return admitted
