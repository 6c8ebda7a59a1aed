"""One launch of a PTX kernel in flight: the scheduler, with gates at which threads wait for one another."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kernfuzz.simulator.accesses import Site
from kernfuzz.simulator.code import Block
from kernfuzz.simulator.group import Group, joined, merged
from kernfuzz.simulator.memory import Memory
from kernfuzz.simulator.ptx.flow import Program
from kernfuzz.simulator.ptx.gates import Tally, WarpGate
from kernfuzz.simulator.ptx.ordering import Events, History, ThreadOrdering
from kernfuzz.simulator.ptx.spaces import Copies, Local, Shared
from kernfuzz.simulator.ptx.threads import WARP, Threads, Warps
from kernfuzz.simulator.races import beyond_their_scope, races_in
from kernfuzz.simulator.scheduler import Scheduler


class Copy(NamedTuple):
    """An asynchronous copy that has not been waited for. Each array has a row for each thread."""

    site: Site
    threads: np.ndarray
    batch: np.ndarray  # how many its thread had committed before
    pointers: np.ndarray
    values: np.ndarray


class Settings(NamedTuple):
    """What ops can ask of a launch and of its device."""

    dynamic_shared: int  # in bytes
    grid_barrier: int  # the address of its counter, or 0 where the launch is not cooperative
    multiprocessors: int
    undefined: int  # the byte that fills an undefined value


class Machine(Scheduler):
    def __init__(
        self,
        program: Program,
        memory: Memory,
        threads: Threads,
        spaces: tuple[Shared, Local],
        settings: Settings,
        *,
        any_order: bool,
        skew: int,
    ) -> None:
        """With a `skew` of 1 or -1, warps run one by one between barriers, from the first or the last."""
        super().__init__(program.code, memory)
        self.threads, (self.shared, self.local), self.settings = threads, spaces, settings
        self.history, self.living, self.printed = History(), 0, 0
        self.lanes = np.zeros(threads.count * threads.stride // WARP, np.uint32)  # that have not ended
        self.tally = Tally()
        # While lanes go on from different instructions at which they met: all of them, and their values.
        self.company: tuple[np.ndarray, list[np.ndarray]] | None = None
        self.copies: list[Copy] = []
        self.hinted: set[object] = set()  # the ops that have given an undefined value
        self.sought_grid_barrier = False
        self.batches = np.zeros(0, np.int32)
        self.program, self._any_order, self._skew = program, any_order, skew
        self._parked: dict[Block, Group] = {}
        self._held: list[tuple[Block, Group]] = []  # by the skew; the last goes first
        self._warps: Warps | None = None
        self._sifted = self._epoch = 0  # the length of the record and the time, when all last met
        self._raced: set[int] = set()
        for loop in program.loops:
            self.enter(loop)

    def launch(self, arguments: Sequence[np.ndarray]) -> None:
        try:
            self.run(self.threads.started(), arguments)
        finally:
            self.shared.leave()
            self._sift()
        ordering = ThreadOrdering(self.memory.record, self.threads.stride, self.history)
        self.memory.report.faults += races_in(self.memory.record, self.threads, self._any_order, ordering)
        if not self.history.in_step:  # a Triton launch has been through this as TTIR
            warnings = beyond_their_scope(self.memory.record, self.threads.stride, "block")
            self.memory.report.warnings.update(warnings)

    def warps_of(self, threads: np.ndarray) -> Warps:
        if self._warps is None or self._warps.threads is not threads:
            self._warps = Warps(threads)
        return self._warps

    def living_in(self, blocks: np.ndarray) -> np.ndarray:
        return np.bitwise_count(self.lanes.reshape(self.threads.count, -1)[blocks]).sum(1)

    def note(self, events: Events, threads: np.ndarray) -> None:
        if not (events and events[-1][0] == self.memory.time and events[-1][1] is threads):
            events.append((self.memory.tick(), threads))

    def all_met(self, threads: np.ndarray) -> None:
        self.note(self.history.barriers, threads)
        self.shared.settle()
        self._sift()

    def _sift(self) -> None:
        """No later access to shared memory can race with those so far, so they leave the record."""
        memory = self.memory
        taken = memory.forget(self._sifted, Copies)
        if accesses := [access for access in taken if access.region.allocation not in self._raced]:
            # A lock may be in either memory.
            record = sorted([*memory.record[self._sifted :], *taken], key=lambda access: access.time)
            ordering = ThreadOrdering(record, self.threads.stride, self.history, self._epoch)
            if races := list(races_in(accesses, self.threads, self._any_order, ordering)):
                self._raced.update(access.region.allocation for access in accesses)
                memory.report.faults += races
        self._sifted, self._epoch = len(memory.record), memory.time

    def _start(self, programs: np.ndarray, arguments: Sequence[np.ndarray]) -> None:
        if not self.living:
            self.shared.leave()
            self._sift()
            self.copies.clear()
        for space in (self.shared, self.local):
            space.start(programs, alone=not self.living)
        self.living += len(programs)
        if self.program.gates:
            within = np.arange(self.threads.stride) < self.threads.block.count
            first, last = programs[[0, -1]] // self.threads.stride
            lanes = np.packbits(within, bitorder="little").view(np.uint32)
            self.lanes.reshape(self.threads.count, -1)[first : last + 1] = lanes
        super()._start(programs, arguments)
        if self._skew:
            entry = self.code.blocks[0]
            self._hold(entry, self._ready.pop(entry)[0])

    def _hold(self, block: Block, group: Group) -> None:
        warp = self.threads.within(group.programs) // WARP
        for each in np.unique(warp)[:: -self._skew]:
            self._held.append((block, group.part(np.flatnonzero(warp == each), block.live)))

    def _run_block(self, block: Block, group: Group) -> None:
        if self._parked and block in self.program.effects:
            self._check_bypass(block, group)
        if block not in self.program.gates:
            self._proceed(block, group)
            return
        if block in self._parked:
            group = merged([self._parked.pop(block), group], block.live)
        self._parked[block] = group
        self._admit(block)

    def _proceed(self, block: Block, group: Group) -> None:
        super()._run_block(block, group)
        if not block.edges:
            self.living -= len(threads := group.programs)
            if self.living and self.program.gates:
                np.subtract.at(
                    self.lanes, threads // WARP, np.uint32(1) << (threads & (WARP - 1)).view(np.uint32)
                )

    def _admit(self, block: Block, apart: bool = False) -> bool:
        """Runs those that may go on, from this gate and from any that meet with it."""
        gates = self.program.gates
        gate, _ = gates[block]
        blocks = (
            [block] if gate.key is None else [each for each in self._parked if gates[each][0].key == gate.key]
        )
        if apart:
            blocks = [each for each in self._parked if gate.kin and gates[each][0].kin == gate.kin]
            if len(blocks) < 2:
                return False
        groups = [self._parked[each] for each in blocks]
        counts = [len(group.programs) for group in groups]
        values = [
            [group.registers[n] for n in gates[each][1]] for each, group in zip(blocks, groups, strict=True)
        ]
        if len(groups) == 1:
            admitted = gate.admits(self, groups[0].programs, *values[0])
        else:
            threads = np.concatenate([group.programs for group in groups])
            everyones = [joined(each, counts) for each in zip(*values, strict=True)]
            if not apart:
                admitted = gate.admits(self, threads, *everyones)
            else:
                waiting = [(each, self._parked[each].programs) for each in blocks]
                if (admitted := gate.admits_apart(self, waiting, *everyones)).any():
                    self.company = threads[admitted], [x if len(x) == 1 else x[admitted] for x in everyones]
        if admitted is not None and not admitted.any():
            return False
        going, start = [], 0
        for each, group, count in zip(blocks, groups, counts, strict=True):
            own, start = None if admitted is None else admitted[start : start + count], start + count
            if own is None or own.all():
                going.append((each, self._parked.pop(each)))
            elif own.any():
                self._parked[each] = group.part(np.flatnonzero(~own), each.live)
                going.append((each, group.part(np.flatnonzero(own), each.live)))
        for each, group in going:
            (self._hold if self._skew and not isinstance(gate, WarpGate) else self._proceed)(each, group)
        self.company = None
        return True

    def _resume(self) -> bool:
        while not self._ready:
            if self._held:
                self._proceed(*self._held.pop())
            # Threads that were awaited may have ended.
            elif not any(self._admit(each, apart) for apart in (False, True) for each in list(self._parked)):
                if self._parked and not self._aside:
                    self._stuck()
                return False
        return True

    def _waiting(self) -> Iterator[tuple[int, Any]]:
        """The first thread at each gate, in the first block that waits."""
        block = min(int(group.programs.min()) for group in self._parked.values()) // self.threads.stride
        for each, group in self._parked.items():
            if len(own := group.programs[group.programs // self.threads.stride == block]):
                yield int(own.min()), self.program.gates[each][0]

    def _stuck(self) -> NoReturn:
        (thread, gate), *others = sorted(self._waiting(), key=lambda waiting: waiting[0])
        waits = [
            f"{self.threads.name(each)} waits at {_described(at)}"
            for each, at in [(thread, gate), *others[:1]]
        ]
        self.hang(gate.op.line, f"no thread can go on: {', and '.join(waits)}")

    def _check_bypass(self, block: Block, group: Group) -> None:
        """Threads may end before a barrier. They may not go round it, to code that the others run after it.

        The compiler merges the last store of a path that ends early with the other's, so only loads count.
        """
        stride = self.threads.stride
        for gated, waiting in self._parked.items():
            gate = self.program.gates[gated][0]
            if gate.takes_all and self.program.follows(block, gated):
                both = np.intersect1d(waiting.programs // stride, group.programs // stride)
                if len(both):
                    one, other = (
                        each.programs[each.programs // stride == both[0]].min() for each in (waiting, group)
                    )
                    self.hang(
                        gate.op.line,
                        f"{self.threads.name(int(one))} waits at {_described(gate)}, and"
                        f" {self.threads.name(int(other))} goes round it to {self.program.effects[block]}",
                    )


def _described(gate: Any) -> str:
    what = f"{gate.op.name}.sync for its warp" if isinstance(gate, WarpGate) else "the barrier"
    return f"{what.replace('bar.sync', 'a barrier')} at {gate.op.line}"


def machine_of(group: Group) -> Machine:
    return group.scheduler  # type: ignore[return-value]
