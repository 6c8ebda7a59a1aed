"""Loads, stores, atomics and fences, in the terms of the simulator's memory."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from kernfuzz.simulator import strays
from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.atomics import swapped
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.memory import Mask, addresses_of
from kernfuzz.simulator.ptx.ir import PRED, U64, Address, Op
from kernfuzz.simulator.ptx.machine import Machine, machine_of
from kernfuzz.simulator.ptx.ops.table import Form, Function, models
from kernfuzz.simulator.ptx.spaces import GENERIC, GENERIC_SHIFT, Space
from kernfuzz.simulator.report import Stopped

_SPACES = ("global", "const", "param", "shared", "shared::cta", "local")
_VECTORS = ("v2", "v4", "v8")
_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "sc", "volatile")
_SCOPES = ("cta", "gpu", "sys", "gl")
_UPDATES: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": swapped,
    "inc": lambda old, most: (old + 1) * (old < most),
    "dec": lambda old, most: np.where((old == 0) | (old > most), most, old - 1),
}

# A space (None for global memory), the positions of its threads in the group (None for all), their pointers.
Part = tuple[Space | None, np.ndarray | None, np.ndarray]


def space_of(op: Op) -> str:
    return op.word(*_SPACES).partition("::")[0]


def _rows(array: Any, chosen: np.ndarray | None) -> Any:
    return array if chosen is None or array is None or len(array) == 1 else array[chosen]


@attrs.frozen
class Port:
    """How one op reaches memory. Each thread touches `count` cells in a row, which are aligned as a whole."""

    site: Site
    space: str  # empty for a generic address
    offset: int = 0
    count: int = 1

    def parts(
        self, machine: Machine, threads: np.ndarray, base: np.ndarray, mask: Mask = None
    ) -> Iterator[Part]:
        if self.space in GENERIC or base.itemsize < 8:  # a variable's own address is of 32 bits in any op
            space = machine.local if self.space == "local" else machine.shared
            pointers: np.ndarray = base.astype(np.uint32, copy=False) + np.uint32(self.offset % 2**32)
            yield space, None, self._spread(machine, space, threads, pointers, mask)
            return
        pointers = base.view(np.int64) + self.offset if self.offset else base.view(np.int64)
        if self.space or pointers.min() >> GENERIC_SHIFT > max(GENERIC.values()):
            yield None, None, self._spread(machine, None, threads, pointers, mask)
            return
        kinds = pointers.reshape(len(pointers), -1)[:, 0] >> GENERIC_SHIFT
        spaces = (machine.shared, machine.local, None)
        shared, local = (kinds == each for each in GENERIC.values())
        for each, lanes in zip(spaces, (shared, local, ~(shared | local)), strict=True):
            if lanes.any():
                chosen = None if lanes.all() else np.flatnonzero(lanes)
                own = _rows(pointers, chosen).astype(np.uint32 if each else np.int64)
                yield (
                    each,
                    chosen,
                    self._spread(machine, each, _rows(threads, chosen), own, _rows(mask, chosen)),
                )

    def _spread(
        self, machine: Machine, space: Space | None, threads: np.ndarray, pointers: np.ndarray, mask: Mask
    ) -> np.ndarray:
        width, size = self.site.width, self.site.width * self.count
        if size > 1 and np.bitwise_or.reduce(pointers, None) & (size - 1):
            self._misaligned(machine, space, threads, pointers, mask)
        if self.count == 1:
            return pointers
        return pointers[..., None] + np.arange(0, size, width, dtype=pointers.dtype)

    def _misaligned(
        self, machine: Machine, space: Space | None, threads: np.ndarray, pointers: np.ndarray, mask: Mask
    ) -> None:
        """A GPU ends the launch."""
        site, memory = attrs.evolve(self.site, width=self.site.width * self.count), machine.memory
        stray = (pointers & (site.width - 1) != 0) & (
            True if mask is None else mask.reshape(len(mask), -1).any(1)
        )
        if not stray.any():
            return
        pointers, stray = np.broadcast_arrays(pointers, stray)
        lane = np.unravel_index(stray.argmax(), stray.shape)
        if space:
            why = f"as {site.width} bytes at no multiple of {site.width}"
            space.report(self.site, int(threads[lane[0]]), int(pointers[lane]), strays.MISALIGNED, why)
        else:
            region = memory.region_of(int(pointers[lane]))
            strays.report(memory.report, memory.grid, site, region, threads, addresses_of(pointers), stray)
        raise Stopped(memory.report.faults[-1].message)

    def require_aligned(self, group: Group, base: np.ndarray, size: int) -> None:
        if (int(np.bitwise_or.reduce(base, None)) | self.offset) & (size - 1):
            wide = attrs.evolve(self, count=size // self.site.width)
            for _ in wide.parts(machine_of(group), group.programs, base):
                pass

    def gathered(
        self, group: Group, base: np.ndarray, act: Callable[..., np.ndarray], *values: Any, mask: Mask = None
    ) -> Any:
        """`act` is given a part's space, threads and pointers, and its rows of the values."""
        threads, result = group.programs, None
        for space, chosen, pointers in self.parts(machine_of(group), threads, base, mask):
            if chosen is None:
                return act(space, threads, pointers, *values)
            found = act(space, threads[chosen], pointers, *(_rows(each, chosen) for each in values))
            if found is not None:
                result = np.empty((len(threads), *found.shape[1:]), found.dtype) if result is None else result
                result[chosen] = found
        return result

    def load(self, group: Group, base: np.ndarray, mask: Mask = None) -> np.ndarray:
        memory, site = group.scheduler.memory, self.site

        def act(space: Space | None, threads: np.ndarray, pointers: np.ndarray, mask: Mask) -> np.ndarray:
            bits = memory.load(site, threads, pointers, mask, space)
            return bits if bits.shape[1:] == pointers.shape[1:] else np.broadcast_to(bits, pointers.shape)

        return self.gathered(group, base, act, mask, mask=mask)

    def store(self, group: Group, base: np.ndarray, values: np.ndarray) -> None:
        memory, site = group.scheduler.memory, self.site

        def act(space: Space | None, threads: np.ndarray, pointers: np.ndarray, values: np.ndarray) -> Any:
            if space is None and site.width == U64.size:
                values = memory.untagged(values)
            memory.store(site, threads, pointers, None, values, space)

        self.gathered(group, base, act, values)

    def update(self, group: Group, base: np.ndarray, function: Function, *operands: np.ndarray) -> np.ndarray:
        memory, site = group.scheduler.memory, self.site

        def act(
            space: Space | None, threads: np.ndarray, pointers: np.ndarray, *own: np.ndarray
        ) -> np.ndarray:
            return memory.update(site, threads, pointers, None, function, own, pointers.shape[1:], space)

        return self.gathered(group, base, act, *operands)


def port_of(op: Op, action: Action, width: int, count: int = 1) -> Port:
    if not any(isinstance(each, Address) for each in op.operands):
        raise op.refused()
    atomic = action in (Action.ATOMIC_LOAD, Action.ATOMIC_UPDATE)
    observes, overwrites = atomic and op.observed, op.name == "st" or ("exch" in op.words and not op.observed)
    updates = action is Action.ATOMIC_UPDATE
    site = Site(action, op.line, width, observes, updates, observes, overwrites, local="cta" in op.words)
    return Port(site, space_of(op), op.address.offset, count)


def _count(op: Op) -> int:
    return int(op.word(*_VECTORS)[1:] or 1)


def _fence(op: Op) -> Callable[[Group], None]:
    """An op that releases is a fence and then a write."""
    order, whole = op.word(*_ORDERS), op.word(*_SCOPES) != "cta"
    if op.name not in ("fence", "membar") and order not in ("release", "acq_rel"):
        return lambda group: None

    def fence(group: Group) -> None:
        machine = machine_of(group)
        machine.note(machine.history.block_fences, group.programs)
        if whole:
            machine.note(machine.history.device_fences, group.programs)

    return fence


@models("fence", "membar")
def _fence_alone(op: Op) -> Form:
    return Form(_fence(op), [], [], with_group=True, on_bits=True)


@models("ld", "ldu")
def _load(op: Op) -> Form:
    op.word(*_ORDERS, *_SCOPES)
    count = _count(op)
    port = port_of(op, Action.ATOMIC_LOAD if op.atomic else Action.LOAD, op.type.size, count)
    # The compiler makes one load of four from three neighbours. An aligned vector never crosses a page.
    mask = np.array([op.used]) if any(op.used) and not all(op.used) else None

    def load(group: Group, base: np.ndarray, *policy: np.ndarray) -> np.ndarray:
        bits = port.load(group, base, mask)
        return bits if count == 1 else np.ascontiguousarray(bits.T)

    return Form(load, [None], [op.type] * count, with_group=True, on_bits=True)


@models("st")
def _store(op: Op) -> Form:
    count, fence = _count(op), _fence(op)
    port = port_of(op, Action.ATOMIC_UPDATE if op.atomic else Action.STORE, op.type.size, count)

    def store(group: Group, base: np.ndarray, *parts: np.ndarray) -> None:
        values = parts[0] if count == 1 else np.stack(np.broadcast_arrays(*parts[:count]), 1)
        if op.atomic:
            fence(group)
            port.update(group, base, _UPDATES["exch"], values)
        else:
            port.store(group, base, values)

    return Form(store, [None, *[op.type] * count, None], [], with_group=True, on_bits=True)


@models("atom", "red")
def _update(op: Op) -> Form:
    kind, type, fence = op.word(*_UPDATES), op.type, _fence(op)
    op.word("noftz")
    port, count = (
        port_of(op, Action.ATOMIC_UPDATE, type.dtype.itemsize, type.packed),
        2 if kind == "cas" else 1,
    )

    def update(group: Group, base: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        fence(group)
        found = port.update(group, base, _UPDATES[kind], *operands[:count])
        return found if op.observed else operands[0]

    return Form(update, [None, *[type] * count, None], [type], with_group=True)


@models("cvta")
def _convert_address(op: Op) -> Form:
    to, start = op.word("to"), np.uint64(GENERIC.get(space_of(op), 0) << GENERIC_SHIFT)
    if op.type != U64:
        raise op.refused()
    function = (np.subtract if to else np.add) if start else None
    return Form((lambda x: function(x, start)) if function else np.asarray, [U64], [U64], on_bits=True)


@models("isspacep")
def _is_in_space(op: Op) -> Form:
    space = space_of(op)
    if space in GENERIC:
        return Form(lambda x: x >> GENERIC_SHIFT == GENERIC[space], [U64], [PRED])
    return Form(
        lambda x: ~np.isin(x >> GENERIC_SHIFT, list(GENERIC.values())) & (space == "global"), [U64], [PRED]
    )


@models("prefetch", "prefetchu", "applypriority", "createpolicy", "nanosleep", "pmevent", "griddepcontrol")
def _advice(op: Op) -> Form:
    op.unread.clear()
    zero = np.zeros(1, np.uint64)
    return Form(lambda *values: zero, [None], [U64] * op.has_result, on_bits=True)
