"""A PTX module with its variables, and launching one of its kernels."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kernfuzz.simulator.grid import Grid
from kernfuzz.simulator.memory import NULL_PAGE, Finder, Memory
from kernfuzz.simulator.multiprocessors import Multiprocessors
from kernfuzz.simulator.ptx import pointers, text
from kernfuzz.simulator.ptx.ir import TYPES, Number, Op
from kernfuzz.simulator.ptx.link import RESERVED, linked
from kernfuzz.simulator.ptx.lower import Lowering
from kernfuzz.simulator.ptx.machine import Machine, Settings
from kernfuzz.simulator.ptx.spaces import Local, Shared, laid_out, source_name
from kernfuzz.simulator.ptx.text import Variable
from kernfuzz.simulator.ptx.threads import Threads
from kernfuzz.simulator.regions import BITS, Region, View
from kernfuzz.simulator.report import Line, NotModelled, Report, Terms

Extent = tuple[int, int, int]
# CUDA's own limits.
LARGEST_GRID, LARGEST_BLOCK, MOST_THREADS = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64), 1024
# A kernel that wants more shared memory than this must say so before its launch.
USUAL_SHARED_BYTES = 48 * 2**10
_POINTER, _WORD = 8, 4
_ADDRESS = re.compile(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\s*\+\s*(\d+))?")


class Launch(NamedTuple):
    grid: Extent
    block: Extent
    shared: int = 0  # dynamic, in bytes
    allowed: int | None = None  # the most dynamic shared memory, where the host has raised that limit
    cooperative: bool = False
    in_step: bool = False  # the threads of a warp never race with one another
    noun: str = "block"  # in messages


def _aligned(size: int, alignment: int) -> np.ndarray:
    memory = np.zeros(size + alignment, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


def _region(name: str, memory: np.ndarray, itemsize: int) -> Region:
    address = memory.ctypes.data
    view = View(address, itemsize, (len(memory) // itemsize,), (1,))
    return Region(name, view, BITS[itemsize], address, address, len(memory))


def _in_whole_words(region: Region) -> Region:
    """The bytes beside a narrow element are swapped with it, and come back as they were."""
    if region.view.itemsize >= _WORD or not region.size:
        return region
    start, end = region.start // _WORD * _WORD, -(-(region.start + region.size) // _WORD) * _WORD
    return attrs.evolve(region, start=start, size=end - start, gapped=None, cells={})


class Module:
    """Its `__device__` and `__constant__` variables keep their values from one launch to the next."""

    def __init__(self, ptx: str, is_library: Callable[[str], bool]) -> None:
        self.text, self.is_library = text.read(ptx), is_library
        self._memory: dict[str, np.ndarray] = {}
        self._kernels: dict[str, Kernel] = {}

    def kernel(self, symbol: str) -> "Kernel":
        if symbol not in self._kernels:
            self._kernels[symbol] = Kernel(self, self.text.functions[symbol])
        return self._kernels[symbol]

    def bytes_of(self, symbol: str) -> np.ndarray:
        if symbol not in self._memory:
            variable = self.text.variables[symbol]
            if variable.size is None:
                raise NotModelled(f"the simulator does not link {source_name(symbol)} from another file")
            memory = self._memory[symbol] = _aligned(variable.size, max(variable.alignment, 16))
            values = list(self._initial(variable))
            memory.view(BITS[variable.itemsize])[: len(values)] = values
        return self._memory[symbol]

    def _initial(self, variable: Variable) -> Iterator[int]:
        for value in filter(None, map(str.strip, re.split("[,{}]", variable.initial))):
            if match := _ADDRESS.fullmatch(value):  # a function has no address, and is refused when called
                known = match[1] in self.text.variables
                yield self.bytes_of(match[1]).ctypes.data + int(match[2] or 0) if known else 1
            elif "(" in value:
                raise NotModelled(
                    f"the simulator cannot read the first value of {source_name(variable.name)}"
                )
            else:
                yield int(Number(value).bits(TYPES[f"b{8 * variable.itemsize}"])[0])

    def region_at(self, address: int) -> Region | None:
        for symbol, memory in self._memory.items():
            if 0 <= address - memory.ctypes.data < len(memory):
                return _region(source_name(symbol), memory, self.text.variables[symbol].itemsize)
        return None


class _Binding:
    """The values of one launch. Each pointer in them gets the tag of its allocation."""

    def __init__(self, kernel: "Kernel", memory: Memory, given: Finder) -> None:
        self._kernel, self._memory, self._given = kernel, memory, given
        self._tags: dict[int, int] = {}
        self._kept: list[np.ndarray] = []
        self.written: set[int] = set()  # allocations

    def pointer(self, region: Region, address: int) -> int:
        if region.allocation not in self._tags:
            region = _in_whole_words(region) if self._kernel.swaps_words else region
            self._tags[region.allocation] = self._memory.add(region) - region.view.address
        return self._tags[region.allocation] + address

    def own(self, name: str, content: np.ndarray, itemsize: int = 1) -> int:
        self._kept.append(content)
        return self.pointer(_region(name, content, itemsize), content.ctypes.data)

    def parameter(self, variable: Variable, content: bytes) -> np.ndarray:
        raw = _aligned(len(content), 16)
        raw[:] = np.frombuffer(content, np.uint8)
        words = raw[: len(raw) // _POINTER * _POINTER].view(np.int64)
        for position, address in enumerate(words.tolist()):
            if address >= NULL_PAGE and (region := self._given(address)):
                words[position] = self.pointer(region, address)
                if (variable, _POINTER * position) in self._kernel.written:
                    self.written.add(region.allocation)
        return raw


class Kernel:
    def __init__(self, module: Module, function: text.Function) -> None:
        code = linked(module.text, function, module.is_library)
        ops = [each for each in code if isinstance(each, Op)]
        pointers.mark_accesses(code)
        self.written, self.swaps_words = pointers.written_through(ops), pointers.swaps_words(ops)
        with np.errstate(all="ignore"):
            lowering = Lowering(code, ops[0].line if ops else Line("PTX", 0))
            self._program = lowering.program()
        self._module, self._function = module, function
        self._windows, self._arguments = lowering.windows, list(lowering.arguments)

    @property
    def parameter_sizes(self) -> list[int]:
        return [each.size or 0 for each in self._function.parameters]

    def _shared(self, dynamic: int) -> list[tuple[Variable, int]]:
        return [(each, dynamic if each.size is None else each.size) for each in self._windows["shared"]]

    @property
    def static_shared(self) -> int:
        return laid_out([each for each in self._shared(0) if each[0] is not RESERVED])[-1]

    def _bound(self, directive: str) -> list[int] | None:
        match = re.search(rf"\.{directive}\s+([\d,\s]+)", self._function.directives)
        return [int(size) for size in match[1].split(",")] if match else None

    @property
    def most_threads(self) -> int:
        return min(MOST_THREADS, math.prod(self._bound("maxntid") or [MOST_THREADS]))

    def refusal(self, launch: Launch, device: Multiprocessors) -> str | None:
        """Why CUDA would not launch it."""
        for what, sizes, largest in (
            ("grid", launch.grid, LARGEST_GRID),
            ("block", launch.block, LARGEST_BLOCK),
        ):
            if not all(0 < size <= most for size, most in zip(sizes, largest, strict=True)):
                return f"its {what} is {sizes}, and must be from (1, 1, 1) to {largest}"
        if (count := math.prod(launch.block)) > self.most_threads:
            return f"its block has {count:,} threads, and may have {self.most_threads:,}"
        if (required := self._bound("reqntid")) and [*required, 1, 1][:3] != list(launch.block):
            return f"its block is {launch.block}, and must be {tuple(required)}"
        usual = max(USUAL_SHARED_BYTES - self.static_shared, 0)
        allowed = min(usual if launch.allowed is None else launch.allowed, device.size - self.static_shared)
        if launch.shared > allowed:
            return f"it asks for {launch.shared:,} bytes of dynamic shared memory, and may have {allowed:,}"
        return None

    def _values(self, binding: _Binding, parameters: Sequence[bytes]) -> Iterator[np.ndarray]:
        formal = zip(self._function.parameters, parameters, strict=True)
        raw = {variable: binding.parameter(variable, content) for variable, content in formal}
        for key in self._arguments:
            if isinstance(key, tuple):
                variable, offset, held = key
                yield raw[variable][offset : offset + held.itemsize].view(held)
                continue
            content = raw[key] if key in raw else self._module.bytes_of(key.name)
            if (key, 0) in self.written:
                binding.written.add(content.ctypes.data)
            yield np.array([binding.own(source_name(key.name), content, key.itemsize)], np.uint64)

    def launch(
        self,
        launch: Launch,
        parameters: Sequence[bytes],
        finders: tuple[Finder, Finder],
        device: Multiprocessors,
        terms: Terms,
        report: Report,
        skew: int = 0,
    ) -> None:
        """For a launch with no `refusal`. The report holds what was seen even if this raises.

        The first finder is asked about every word of the parameters, and so must be quick. The second is
        asked about other addresses, when a thread uses them.
        """
        threads = Threads.of(
            Grid(launch.grid), Grid(launch.block), self._program.code.polls, terms.schedule, launch.noun
        )
        memory = Memory(
            threads, report, lambda address: self._module.region_at(address) or finders[1](address)
        )
        binding = _Binding(
            self, memory, lambda address: finders[0](address) or self._module.region_at(address)
        )
        arguments = list(self._values(binding, parameters))
        anywhere = None in self.written
        for region in memory.regions:
            region.written = anywhere or region.allocation in binding.written
        # Cooperative groups find the counter of a grid's barrier through two registers.
        counter = binding.own("the grid's barrier", _aligned(16, 16), _WORD) if launch.cooperative else 0
        settings = Settings(launch.shared, counter, device.count, device.undefined)
        shared = Shared(memory, threads, self._shared(launch.shared), device)
        local = Local(
            memory, threads, [(each, each.size or 0) for each in self._windows["local"]], device.undefined
        )
        machine = Machine(
            self._program, memory, threads, (shared, local), settings, any_order=terms.any_order, skew=skew
        )
        machine.history.in_step = launch.in_step
        machine.unwritten = 0 if launch.in_step else device.undefined  # Triton's were followed in its TTIR
        with np.errstate(all="ignore"):
            machine.launch(arguments)
