"""Places where threads wait for one another: a block's barriers, and whatever a warp does together."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from kernfuzz.simulator.code import Block
from kernfuzz.simulator.ptx.ir import Op
from kernfuzz.simulator.ptx.phases import PHASE_BITS
from kernfuzz.simulator.ptx.threads import ALL_LANES, WARP

if TYPE_CHECKING:
    from kernfuzz.simulator.ptx.machine import Machine

BARRIERS = 16  # of a block


class Tally:
    """Of the barriers that count threads. A unit is one barrier of one block."""

    def __init__(self) -> None:
        self.arrived: dict[int, int] = collections.defaultdict(int)  # and went on
        self.phases: dict[int, int] = collections.defaultdict(int)

    def keys(self, units: np.ndarray) -> np.ndarray:
        """No two are neighbours, since other threads may use the barrier next."""
        phases = np.array([self.phases[each] for each in units.tolist()])
        return units.astype(np.int64) % BARRIERS << PHASE_BITS | 2 * phases % 2**PHASE_BITS


@attrs.frozen(eq=False)
class Gate:
    op: Op
    # The positions, among the op's sources, of the values that `admits` is given.
    reads: tuple[int, ...] = ()
    # Threads at any gates with this key meet. With none, they must be at this very one.
    key: Hashable = None
    # When no thread can go on otherwise, those at gates of one kin may meet: see `admits_apart`.
    kin: Hashable = None

    @property
    def takes_all(self) -> bool:
        """Whether all of a block's threads that have not ended must come to this very one."""
        return False

    def admits(self, machine: "Machine", threads: np.ndarray, *values: np.ndarray) -> np.ndarray | None:
        """Which of the threads that are here may go on. None is all."""
        raise NotImplementedError

    def admits_apart(
        self, machine: "Machine", waiting: Sequence[tuple[Block, np.ndarray]], *values: np.ndarray
    ) -> np.ndarray:
        """The same, for the threads at several gates of its kin, in a row."""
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
        complete = whole = here == machine.living_in(blocks[first])
        if len(values) > 1:  # it counts whole warps
            wanted = np.broadcast_to(values[1], len(threads))[first].astype(int)
            tally, whole = machine.tally, here == machine.threads.block.count
            earlier = np.array([tally.arrived[each] for each in units.tolist()])
            complete |= -(-here // WARP) * WARP + earlier >= wanted
            if (some := (complete & ~whole)[unit]).any():
                for visits in (machine.history.arrivals, machine.history.departures):
                    visits.append((machine.memory.tick(), threads[some], tally.keys(units)[unit[some]]))
            for each, missing in zip(
                units[complete].tolist(), (wanted - here)[complete].tolist(), strict=True
            ):
                tally.arrived[each] = max(tally.arrived[each] - max(missing, 0), 0)
                tally.phases[each] += 1
        if whole.any():
            machine.note(machine.history.barriers, threads[first[whole]])
        return None if complete.all() else complete[unit]

    def admits_apart(
        self, machine: "Machine", waiting: Sequence[tuple[Block, np.ndarray]], *values: np.ndarray
    ) -> np.ndarray:
        """Whole warps in the two arms of a branch meet, since a GPU knows a barrier only by its number.

        Where one barrier leads to the other, some threads have missed one, and that stays a hang.
        """
        program, stride = machine.program, machine.threads.stride
        threads = np.concatenate([each for _, each in waiting])
        sound, pairs = np.ones(len(threads), bool), []
        for (one, here), (other, there) in itertools.combinations(waiting, 2):
            both = np.intersect1d(here // stride, there // stride)
            if program.are_alternatives(one, other):
                pairs.append((sorted(program.gates[each][0].op.line for each in (one, other)), both))
                both = np.intersect1d(here // WARP, there // WARP) * WARP // stride
            sound &= ~np.isin(threads // stride, both)
        if sound.any():
            own = (each if len(each) == 1 else each[sound] for each in values)
            admitted = self.admits(machine, threads[sound], *own)
            sound[sound.copy()] = True if admitted is None else admitted
        for (first, second), both in pairs:
            if np.isin(both, threads[sound] // stride).any():
                machine.memory.report.warnings.add(
                    f"warps of one block meet at different barriers, at {first} and at {second}:"
                    " CUDA defines __syncthreads only where the whole block takes the same branch"
                )
        return sound


@attrs.frozen(eq=False)
class WarpGate(Gate):
    """Its last value, if it has any, is a mask of the lanes that must come, unless they have ended."""

    def admits(self, machine: "Machine", threads: np.ndarray, *values: np.ndarray) -> np.ndarray | None:
        mask = values[-1] if values else np.array([ALL_LANES], np.uint32)
        admitted = None
        if len(threads) < machine.living:
            warps = machine.warps_of(threads)
            awaited = machine.lanes[warps.numbers] & ~warps.present
            if awaited.any() and (waiting := awaited[warps.row] & mask).any():
                admitted = waiting == 0
                threads, mask = threads[admitted], mask if len(mask) == 1 else mask[admitted]
        if len(threads):
            self._meet(machine, threads, mask)
        return admitted

    def _meet(self, machine: "Machine", threads: np.ndarray, mask: np.ndarray) -> None:
        """Each thread has met the lanes in its mask."""
        history = machine.history
        if mask.min() == ALL_LANES:
            machine.note(history.whole_warps, threads)
            return
        history.parts_of_warps.append((time := machine.memory.tick(), threads))
        history.masks[time] = mask
        if not (mask >> threads % WARP & 1).all():
            machine.memory.report.warnings.add(
                f"a lane runs {self.op.name}.sync at {self.op.line} with a mask that leaves it out,"
                " which CUDA does not define"
            )

    def admits_apart(
        self, machine: "Machine", waiting: Sequence[tuple[Block, np.ndarray]], *values: np.ndarray
    ) -> np.ndarray:
        """Lanes meet at different instructions if these have the same opcode and the same mask."""
        threads = np.concatenate([each for _, each in waiting])
        units, unit = np.unique((threads // WARP).astype(np.int64) << WARP | values[-1], return_inverse=True)
        present = np.zeros(len(units), np.int64)
        np.bitwise_or.at(present, unit, 1 << (threads % WARP).astype(np.int64))
        admitted = (machine.lanes[units >> WARP] & units & ~present == 0)[unit]
        if admitted.any():
            self._meet(machine, threads[admitted], np.broadcast_to(values[-1], len(threads))[admitted])
        return admitted
