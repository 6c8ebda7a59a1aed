"""Shared and local memory: each block, or each thread, has its own copy of each variable.

A variable has a window of addresses to itself, so an overrun is seen even where a GPU would land it in the
next variable. Only what a block finds in shared memory, and leaves there, is laid out as on a GPU.
"""

import re
from collections.abc import Sequence

import attrs
import numpy as np

from kernfuzz.data.verdict import Failure, Kind
from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.memory import Located, Mask, Memory
from kernfuzz.simulator.multiprocessors import Multiprocessors
from kernfuzz.simulator.ptx.text import Variable
from kernfuzz.simulator.ptx.threads import Threads
from kernfuzz.simulator.races import RACE
from kernfuzz.simulator.regions import BITS, Region, View
from kernfuzz.simulator.report import NotModelled
from kernfuzz.simulator.strays import OVERRUN, STRAY_LOAD
from kernfuzz.wording import counted

WINDOW_BITS = 20
# Into its window, so that a negative index stays there.
LEAD = 2**18
# A generic address is a space's own with one of these in the bits from 48 on, where no other pointer has it.
GENERIC_SHIFT = 48
GENERIC = {"shared": 1, "local": 2}
MOST_BYTES = 2**30
# What is known of each byte of shared memory. Any but the first has bits set.
STORED, UNWRITTEN, IN_FLIGHT = 0, 1, 2
_WIDEST = 16


def address_in_window(position: int) -> int:
    return ((position + 1) << WINDOW_BITS) + LEAD


def source_name(symbol: str) -> str:
    """The last identifier in a mangled name."""
    if symbol.startswith("__local_depot"):
        return "local memory"
    for digits in reversed(list(re.finditer(r"(?<=[EL])\d+|(?<=^_Z)\d+", symbol))):
        name = symbol[digits.end() :][: int(digits[0])]
        if len(name) == int(digits[0]) and name.isidentifier():
            return name
    return symbol


@attrs.define(eq=False)
class Copies(Region):
    """All the copies of one variable, each `pitch` bytes from the last."""

    length: int = 0  # of one, in bytes
    pitch: int = 0
    itemsize: int = 0  # the type is not in the PTX, so this is the width of the first access
    array: np.ndarray = attrs.field(factory=lambda: np.zeros(0, np.uint8))
    state: np.ndarray | None = None  # of each byte, until all are stored

    def extend(self, content: np.ndarray) -> None:
        if self.size + content.size > MOST_BYTES:
            raise NotModelled(f"the copies of {self.name} pass the simulator's limit of {MOST_BYTES:,} bytes")
        if not self.private:
            fresh = np.tile((np.arange(self.pitch) < self.length).view(np.uint8), len(content))
            self.state = np.concatenate(
                [np.zeros_like(self.array) if self.state is None else self.state, fresh]
            )
        self.array = np.concatenate([self.array, content.reshape(-1)])
        self.start, self.size = self.array.ctypes.data, self.array.size
        self._cells.clear()

    def at(self, offset: int) -> str:
        whole = self.length <= self.itemsize and offset == 0
        return self.name if whole else f"{self.name}[{offset // self.itemsize}]"

    def element(self, address: int) -> str:
        return self.at((address - self.start) % self.pitch)


class Space:
    def __init__(
        self, memory: Memory, threads: Threads, sizes: Sequence[tuple[Variable, int]], owner: int
    ) -> None:
        """Each run of `owner` threads has a copy of each variable, of the size that is given with it."""
        self._memory, self._threads, self._sizes, self._owner = memory, threads, sizes, owner
        self._first = self._count = 0  # of the owners that have started, since all before them ended
        self._copies: dict[int, Copies] = {}
        self._strayed: set[Site] = set()
        self._programs: np.ndarray | None = None
        self._starts: dict[int, np.ndarray] = {}

    def start(self, threads: np.ndarray, alone: bool) -> None:
        """`alone`: no earlier thread is left."""
        first, end = int(threads[0]) // self._owner, int(threads[-1]) // self._owner + 1
        if alone:
            self._first, self._copies, self._programs = first, {}, None
        for position, copies in self._copies.items():
            copies.extend(self._fresh(position, self._first + self._count, end, copies.pitch))
        self._count = end - self._first

    def _fresh(self, position: int, first: int, end: int, pitch: int) -> np.ndarray:
        raise NotImplementedError

    def _name(self, variable: Variable) -> str:
        return source_name(variable.name)

    def _copies_of(self, position: int, site: Site) -> Copies:
        """Made when first touched."""
        if position not in self._copies:
            (variable, length), private = self._sizes[position], self._owner == 1
            copies = self._copies[position] = Copies(
                self._name(variable), View(0, 1, (), ()), np.dtype(f"V{_WIDEST}"), id(variable), 0, 0
            )
            copies.private, copies.written, copies.itemsize = private, not private, site.width
            copies.length, copies.pitch = length, max(-(-length // _WIDEST), 1) * _WIDEST
            copies.extend(self._fresh(position, self._first, self._first + self._count, copies.pitch))
        return self._copies[position]

    def _cells(self, programs: np.ndarray, offsets: np.ndarray, copies: Copies, width: int) -> np.ndarray:
        if programs is not self._programs:
            self._programs, self._starts = programs, {}
        pitch = copies.pitch // width
        if pitch not in self._starts:
            self._starts[pitch] = (programs // self._owner - self._first).astype(np.int64) * pitch
        starts = self._starts[pitch]
        return (starts if offsets.ndim == 1 else starts[:, None]) + (offsets >> (width.bit_length() - 1))

    def locate(self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask) -> Located:
        """The pointers are of 32 bits, and aligned."""
        position = (pointers.item(0) >> WINDOW_BITS) - 1
        if 0 <= position < len(self._sizes) and mask is None:
            offsets = pointers - np.uint32(address_in_window(position))
            if int(np.maximum.reduce(offsets, None)) + site.width <= self._sizes[position][1]:
                copies = self._copies_of(position, site)
                return [(copies, self._cells(programs, offsets, copies, site.width), None)]
        shape = (len(programs), *pointers.shape[1:])
        pointers, located = np.broadcast_to(pointers.astype(np.int64), shape), Located()
        positions, stray = (
            (pointers >> WINDOW_BITS) - 1,
            np.broadcast_to(True if mask is None else mask, shape),
        )
        for position in np.unique(
            positions[stray & (positions >= 0) & (positions < len(self._sizes))]
        ).tolist():
            offsets, copies = pointers - address_in_window(position), self._copies_of(position, site)
            if (lanes := stray & (offsets >= 0) & (offsets + site.width <= copies.length)).any():
                located.append((copies, self._cells(programs, offsets * lanes, copies, site.width), lanes))
                stray = stray & ~lanes
        if stray.any() and site not in self._strayed:
            self._strayed.add(site)
            lane = np.unravel_index(stray.argmax(), shape)
            symptom = STRAY_LOAD if site.action in (Action.LOAD, Action.ATOMIC_LOAD) else OVERRUN
            self.report(site, int(programs[lane[0]]), int(pointers[lane]), symptom, "")
        return located

    def report(self, site: Site, thread: int, address: int, symptom: str, why: str) -> str:
        position, act = (address >> WINDOW_BITS) - 1, f"{self._threads.name(thread)} {site.action.value}"
        if 0 <= position < len(self._sizes):
            copies = self._copies_of(position, site)
            why = why or f"outside it; it has {counted(copies.length, 'byte')}"
            message = f"{act} {copies.at(address - address_in_window(position))} at {site.line}, {why}"
        else:
            message = f"{act} at {site.line}, far outside every variable in {self._kind} memory"
        self._memory.report.faults.append(Failure(Kind.OUT_OF_BOUNDS, symptom, message, place=str(site.line)))
        return message

    @property
    def _kind(self) -> str:
        return type(self).__name__.lower()


class Local(Space):
    def __init__(
        self, memory: Memory, threads: Threads, sizes: Sequence[tuple[Variable, int]], undefined: int
    ) -> None:
        super().__init__(memory, threads, sizes, 1)
        self._undefined = undefined

    def _fresh(self, position: int, first: int, end: int, pitch: int) -> np.ndarray:
        return np.full((end - first, pitch), self._undefined, np.uint8)


def laid_out(sizes: Sequence[tuple[Variable, int]]) -> list[int]:
    """The start of each variable, and then the end of the last. Dynamic shared memory comes last."""
    starts, end = [0] * len(sizes), 0
    for position in sorted(range(len(sizes)), key=lambda position: sizes[position][0].size is None):
        variable, size = sizes[position]
        starts[position] = -(-end // variable.alignment) * variable.alignment
        end = starts[position] + size
    return [*starts, end]


class Shared(Space):
    def __init__(
        self, memory: Memory, threads: Threads, sizes: Sequence[tuple[Variable, int]], device: Multiprocessors
    ) -> None:
        super().__init__(memory, threads, sizes, threads.stride)
        self._device, self._layout = device, laid_out(sizes)
        self._hinted: set[Site] = set()
        self.overlapped = False  # a copy has begun where another was in flight

    def _name(self, variable: Variable) -> str:
        return f"shared {source_name(variable.name)}"

    def _homes(self, first: int, end: int) -> np.ndarray:
        return self._threads.order[first:end] % self._device.count

    def _fresh(self, position: int, first: int, end: int, pitch: int) -> np.ndarray:
        start, length = self._layout[position], self._sizes[position][1]
        content = np.zeros((end - first, pitch), np.uint8)
        content[:, :length] = self._device.shared[self._homes(first, end), start : start + length]
        return content

    def leave(self) -> None:
        """The last block on each multiprocessor leaves its bytes there."""
        homes = self._homes(self._first, self._first + self._count)
        last = dict(zip(homes.tolist(), range(len(homes)), strict=True))
        for position, copies in self._copies.items():
            start, rows = self._layout[position], copies.array.reshape(-1, copies.pitch)
            for home, row in last.items():
                self._device.shared[home, start : start + copies.length] = rows[row, : copies.length]

    def settle(self) -> None:
        """A variable that is stored throughout needs no more watching."""
        for copies in self._copies.values():
            if copies.state is not None and not copies.state.any():
                copies.state = None

    def locate(self, site: Site, programs: np.ndarray, pointers: np.ndarray, mask: Mask) -> Located:
        located = super().locate(site, programs, pointers, mask)
        for copies, index, lanes in located:
            assert isinstance(copies, Copies)
            if copies.state is None:
                continue
            state = copies.state.view(BITS[site.width])
            if site.action is not Action.STORE and not site.overwrites:
                found = state.take(index)
                if found.any() and site not in self._hinted:
                    self._undefined(site, programs, copies, index, found if lanes is None else found * lanes)
            if site.action in (Action.STORE, Action.ATOMIC_UPDATE):
                state[index if lanes is None else index[lanes]] = STORED
        return located

    def note_overlap(self, site: Site, programs: np.ndarray, pointers: np.ndarray) -> None:
        for copies, index, _ in super().locate(site, programs, pointers, None):
            assert isinstance(copies, Copies)
            if copies.state is not None:
                self.overlapped |= bool((copies.state.take(index * site.width) == IN_FLIGHT).any())

    def begin_copy(self, site: Site, programs: np.ndarray, pointers: np.ndarray) -> None:
        """Until an asynchronous copy is waited for, its destination holds neither the old nor the new."""
        for copies, index, lanes in super().locate(site, programs, pointers, None):
            assert isinstance(copies, Copies)
            if copies.state is None:
                copies.state = np.zeros_like(copies.array)
            cells, ones = index if lanes is None else index[lanes], (256**site.width - 1) // 255
            copies.state.view(BITS[site.width])[cells] = IN_FLIGHT * ones
            copies.cells(site.width)[cells] = 0xFF * ones

    def _undefined(
        self, site: Site, programs: np.ndarray, copies: Copies, index: np.ndarray, found: np.ndarray
    ) -> None:
        if not found.any():
            return
        self._hinted.add(site)
        flying = found & found.dtype.type(IN_FLIGHT * (256**site.width - 1) // 255)
        lane = np.unravel_index(((flying if flying.any() else found) != 0).argmax(), found.shape)
        element = copies.element(copies.start + int(index[lane]) * site.width)
        act = f"{self._threads.name(int(programs[lane[0]]))} {site.action.value} {element} at {site.line}"
        if flying.any():
            message = f"{act}, while an asynchronous copy that has not been waited for may be writing it"
            self._memory.report.faults.append(Failure(Kind.RACE, RACE, message, place=str(site.line)))
        else:
            self._memory.report.hints.append(f"{act}, where its block has stored nothing")
