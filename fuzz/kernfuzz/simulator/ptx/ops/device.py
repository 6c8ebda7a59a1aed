"""A thread's place in the launch, traps, assertions and printing."""

import ctypes
import itertools
import re
import struct
from collections.abc import Callable, Iterator

import numpy as np

from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.memory import addresses_of
from kernfuzz.simulator.ptx.ir import Op
from kernfuzz.simulator.ptx.machine import Machine, machine_of
from kernfuzz.simulator.ptx.ops.memory import Port
from kernfuzz.simulator.ptx.ops.table import Form, models
from kernfuzz.simulator.ptx.threads import WARP
from kernfuzz.simulator.report import NotModelled, Stopped

# A device's buffer for printf is finite too.
MOST_PRINTED = 1000
_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([diuoxXeEfFgGcsp%])")
Reader = Callable[[Machine, np.ndarray], np.ndarray | int]


def _lane(threads: np.ndarray) -> np.ndarray:
    return (threads & (WARP - 1)).view(np.uint32)


def _along(axis: int) -> Iterator[tuple[str, Reader]]:
    letter = "xyz"[axis]
    yield f"%tid.{letter}", lambda m, t: m.threads.block.along(axis, m.threads.within(t))
    yield f"%ctaid.{letter}", lambda m, t: m.threads.along(axis, m.threads.blocks_of(t))
    yield f"%ntid.{letter}", lambda m, t: m.threads.block.sizes[axis]
    yield f"%nctaid.{letter}", lambda m, t: m.threads.sizes[axis]


def _grid_barrier(machine: Machine) -> int:
    machine.sought_grid_barrier = True
    return machine.settings.grid_barrier


_SPECIAL: dict[str, Reader] = {
    **dict(itertools.chain(*map(_along, range(3)))),
    "WARP_SZ": lambda m, t: WARP,
    "%laneid": lambda m, t: _lane(t),
    "%warpid": lambda m, t: m.threads.within(t) // WARP,
    "%nwarpid": lambda m, t: 48,
    "%lanemask_eq": lambda m, t: 1 << _lane(t),
    "%lanemask_lt": lambda m, t: (1 << _lane(t)) - 1,
    "%lanemask_le": lambda m, t: (2 << _lane(t)) - 1,
    "%lanemask_gt": lambda m, t: ~((2 << _lane(t)) - 1),
    "%lanemask_ge": lambda m, t: ~((1 << _lane(t)) - 1),
    "%smid": lambda m, t: m.threads.blocks_of(t) % m.settings.multiprocessors,
    "%nsmid": lambda m, t: m.settings.multiprocessors,
    "%dynamic_smem_size": lambda m, t: m.settings.dynamic_shared,
    "%envreg1": lambda m, t: _grid_barrier(m) >> 32,
    "%envreg2": lambda m, t: _grid_barrier(m) % 2**32,
    # Each reading is later than the last, so that a wait on the clock ends.
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer"), lambda m, t: m.memory.tick() << 10 & 2**32 - 1),
}


def special_register(name: str, op: Op) -> Callable[[Group], np.ndarray]:
    if (read := _SPECIAL.get(name)) is None:
        raise NotModelled(f"the simulator does not model {name} in {op.opcode} at {op.line}")
    return lambda group: np.array(read(machine_of(group), group.programs), np.uint32, copy=None, ndmin=1)


def _stop(group: Group, what: str, op: Op, why: str = "") -> None:
    who = machine_of(group).threads.name(int(group.programs.min()))
    raise Stopped(f"{what} in {who} at {op.line}{why}")


@models("trap", "brkpt")
def _trap(op: Op) -> Form:
    def trap(group: Group) -> None:
        machine = machine_of(group)
        lacking = machine.sought_grid_barrier and not machine.settings.grid_barrier
        _stop(group, "a trap", op, ": a barrier for the grid needs a cooperative launch" if lacking else "")

    return Form(trap, [], [], with_group=True, on_bits=True)


def _string(group: Group, pointer: int) -> str:
    region, address = group.scheduler.memory.region_of(pointer), int(addresses_of(np.array(pointer)))
    if region is None or not region.start <= address < region.start + region.size:
        return "(null)"
    raw = ctypes.string_at(address, region.start + region.size - address)
    return raw.partition(b"\0")[0].decode(errors="replace")


@models("call __assertfail")
def _assert(op: Op) -> Form:
    parameter = Port(Site(Action.LOAD, op.line, 8), "local")

    def fail(group: Group, message: np.ndarray, *rest: np.ndarray) -> None:
        text = _string(group, parameter.load(group, message).item(0))
        _stop(group, "device-side assert triggered", op, f": {text}")

    return Form(fail, [None], [], with_group=True, on_bits=True)


@models("call vprintf")
def _print(op: Op) -> Form:
    parameter, byte = Port(Site(Action.LOAD, op.line, 8), "local"), Port(Site(Action.LOAD, op.line, 1), "")

    def formatted(thread: Group, format: str, start: int) -> str:
        offset = 0

        def converted(match: re.Match[str]) -> str:
            nonlocal offset
            flags, length, kind = match.groups("")
            if kind == "%":
                return kind
            code = "d" if kind in "eEfFgG" else "q" if kind in "sp" or length in ("l", "ll", "z") else "i"
            size = struct.calcsize(code)
            offset = -(-offset // size) * size + size
            raw = byte.load(thread, np.arange(start + offset - size, start + offset, dtype=np.uint64)[None])
            (value,) = struct.unpack(code.upper() if kind in "uoxXp" else code, raw.tobytes())
            if kind == "c":
                value %= 256
            return f"%{flags}{kind.replace('p', 'x')}" % (_string(thread, value) if kind == "s" else value)

        return _CONVERSION.sub(converted, format)

    def show(group: Group, result: np.ndarray, format: np.ndarray, values: np.ndarray) -> None:
        machine = machine_of(group)
        formats, starts = (parameter.load(group, each).tolist() for each in (format, values))
        for row in range(min(len(group.programs), MOST_PRINTED - machine.printed)):
            thread = Group(machine, group.programs[row : row + 1], None)
            print(formatted(thread, _string(thread, formats[row]), starts[row]), end="")
            machine.printed += 1

    return Form(show, [None], [], with_group=True, on_bits=True)
