"""Pointers, loads, stores and atomics, in the terms of the simulator's memory."""

import functools
from typing import Any

import numpy as np

from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.atomics import swapped
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.memory import addresses_of
from kernfuzz.simulator.numbers import signed, unsigned
from kernfuzz.simulator.regions import BITS
from kernfuzz.simulator.ttir.ir import Op
from kernfuzz.simulator.ttir.ops.arithmetic import lanewise
from kernfuzz.simulator.ttir.ops.table import Function, Nature, models

in_memory = functools.partial(models, nature=Nature.EFFECT, in_memory=True)

WRITING = ("tt.store", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas")
_MASKS = {"tt.load": 1, "tt.atomic_load": 1, "tt.store": 2, "tt.atomic_store": 2, "tt.atomic_rmw": 2}
_ACQUIRE, _RELEASE, _BOTH = 2, 3, 4
_ONE_PROGRAM = 2  # a scope
_EXCHANGE, _UNSIGNED_UPDATES = 10, (8, 9)
_UPDATES: dict[int, Function] = {
    1: np.bitwise_and,
    2: np.bitwise_or,
    3: np.bitwise_xor,
    4: np.add,
    5: np.add,
    6: np.maximum,
    7: np.minimum,
    8: np.maximum,
    9: np.minimum,
    _EXCHANGE: lambda old, new: new,
}


def mask_position(op: Op) -> int | None:
    """Among the operands."""
    position = _MASKS.get(op.name)
    return position if position is not None and position < len(op.operands) else None


def _is_atomic(op: Op) -> bool:
    return op.name.startswith("tt.atomic_") or bool(op.attributes.get("isVolatile"))


def polls(op: Op) -> bool:
    """Whether a program can see by this op what another has done."""
    return op.name == "tt.atomic_poll" or (_is_atomic(op) and any(result.used for result in op.results))


def _site(op: Op, action: Action) -> Site:
    local = op.attributes.get("scope") == _ONE_PROGRAM
    order = None if local else op.attributes.get("sem")
    width = op.operand(0).pointee.dtype.itemsize
    acquires, releases = order in (_ACQUIRE, _BOTH), order in (_RELEASE, _BOTH)
    replaces = action is Action.ATOMIC_UPDATE and op.attributes.get("atomic_rmw_op", _EXCHANGE) == _EXCHANGE
    observes = polls(op)
    overwrites = replaces and not observes
    return Site(action, op.line, width, acquires, releases, observes, overwrites, op.lines[1:], local)


@lanewise("tt.addptr")
def _add_to_pointer(op: Op) -> Function:
    width = op.type.pointee.dtype.itemsize
    return lambda pointers, offsets: pointers + np.multiply(signed(offsets), width, dtype=np.int64)


@in_memory("tt.load", "tt.atomic_load")
def _load(op: Op) -> Function:
    site, dtype = _site(op, Action.ATOMIC_LOAD if _is_atomic(op) else Action.LOAD), op.type.dtype
    zero = np.zeros((), dtype)

    def load(group: Group, pointers: np.ndarray, mask: Any = None, other: np.ndarray = zero) -> np.ndarray:
        bits = group.scheduler.memory.load(site, group.programs, pointers, mask)
        if mask is not None and np.count_nonzero(mask) < mask.size:
            bits = np.where(mask, bits, unsigned(other))
        return bits != 0 if dtype.kind == "b" else bits.view(dtype)

    return load


@in_memory("tt.atomic_poll")
def _poll(op: Op) -> Function:
    site = _site(op, Action.ATOMIC_LOAD)

    def look(group: Group, pointers: np.ndarray, expected: np.ndarray, *timeout: np.ndarray) -> np.ndarray:
        return group.scheduler.memory.load(site, group.programs, pointers, None) == unsigned(expected)

    return look


@in_memory("tt.store")
def _store(op: Op) -> Function:
    site, bits_of = _site(op, Action.STORE), addresses_of if op.operand(1).is_pointer else np.asarray

    def store(group: Group, pointers: np.ndarray, values: np.ndarray, mask: Any = None) -> None:
        group.scheduler.memory.store(site, group.programs, pointers, mask, unsigned(bits_of(values)))

    return store


@in_memory("tt.atomic_rmw", "tt.atomic_store")
def _update(op: Op) -> Function:
    site, number = _site(op, Action.ATOMIC_UPDATE), op.attributes.get("atomic_rmw_op", _EXCHANGE)
    function, tile, dtype = _UPDATES[number], op.operand(1).shape, op.operand(1).dtype
    held = BITS[site.width] if number in (_EXCHANGE, *_UNSIGNED_UPDATES) else dtype

    def update(group: Group, pointers: np.ndarray, values: np.ndarray, mask: Any = None) -> np.ndarray:
        memory, operands = group.scheduler.memory, [values.view(held)]
        return memory.update(site, group.programs, pointers, mask, function, operands, tile).view(dtype)

    return update


@in_memory("tt.atomic_cas")
def _compare_and_swap(op: Op) -> Function:
    site, tile, dtype = _site(op, Action.ATOMIC_UPDATE), op.type.shape, op.type.dtype

    def swap(group: Group, pointers: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
        memory, operands = group.scheduler.memory, [unsigned(expected), unsigned(new)]
        return memory.update(site, group.programs, pointers, None, swapped, operands, tile).view(dtype)

    return swap
