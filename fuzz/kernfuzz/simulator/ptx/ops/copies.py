"""Asynchronous copies from global to shared memory. One lands as late as it may: when it is waited for.

It counts as a store both when it starts and when it lands, since a GPU may write at any time between.
"""

import numpy as np

from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.ptx.ir import PRED, U32, Address, Number, Op, Register
from kernfuzz.simulator.ptx.machine import Copy, Machine, machine_of
from kernfuzz.simulator.ptx.ops.arrivals import Word
from kernfuzz.simulator.ptx.ops.memory import Port
from kernfuzz.simulator.ptx.ops.table import Form, models

_WORD = 4


def _batches(machine: Machine) -> np.ndarray:
    """For each thread, how many it has committed."""
    if not len(machine.batches):
        machine.batches = np.zeros(machine.threads.count * machine.threads.stride, np.int32)
    return machine.batches


def _commit(group: Group) -> None:
    _batches(machine_of(group))[group.programs] += 1


def _wait(group: Group, spared: np.ndarray) -> None:
    """For all but each thread's latest batches. With -1, also for what it has not committed."""
    machine, waiting = machine_of(group), []
    everyone = len(group.programs) == machine.living
    for copy in machine.copies:
        due = copy.batch < _batches(machine)[copy.threads] - int(spared[0])
        if not everyone and copy.threads is not group.programs:
            due &= np.isin(copy.threads, group.programs)
        if due.any():
            threads, _, pointers, values = (array if due.all() else array[due] for array in copy[1:])
            machine.memory.store(copy.site, threads, pointers, None, values, machine.shared)
        if not due.all():
            waiting.append(Copy(copy.site, *(array[~due] for array in copy[1:])) if due.any() else copy)
    machine.copies = waiting
    if machine.shared.overlapped:  # one that has landed does not settle what another is still writing
        for copy in waiting:
            machine.shared.begin_copy(copy.site, copy.threads, copy.pointers)


def _wait_for_all(group: Group) -> None:
    _commit(group)
    _wait(group, np.zeros(1, int))


def _arrive(op: Op) -> Form:
    """The copies land now, and only a thread that waits at the barrier is ordered after them."""
    word, count = Word(op), np.array([bool(op.word("noinc"))], np.uint32)

    def arrive(group: Group, base: np.ndarray) -> None:
        _wait(group, np.array([-1]))
        word.arrive(group, base, count)

    return Form(arrive, [None], [], with_group=True, on_bits=True)


def _copy(op: Op) -> Form:
    to, source, bytes_, *rest = op.sources
    if not (isinstance(to, Address) and isinstance(source, Address) and isinstance(bytes_, Number)):
        raise op.refused()
    op.word("shared", "global")
    size = int(bytes_)
    limited = len(rest) > ("L2::cache_hint" in op.words)
    ignores = limited and isinstance(rest[0], Register) and rest[0].held == PRED.held
    loads = {w: Port(Site(Action.LOAD, op.line, w), "global", source.offset, size // w) for w in (1, _WORD)}
    store = Port(Site(Action.STORE, op.line, _WORD), "shared", to.offset, size // _WORD)

    def read(group: Group, base: np.ndarray, length: np.ndarray) -> np.ndarray:
        """What lies beyond `length` is not touched, and is zero."""
        width = 1 if (length % _WORD).any() else _WORD
        mask = np.arange(0, size, width) < length[:, None]
        bits = loads[width].load(group, base, mask if size > width else mask[:, 0])
        return np.ascontiguousarray(bits.reshape(len(bits), -1) * mask).view(np.uint32)

    def start(group: Group, to: np.ndarray, base: np.ndarray, whole: np.ndarray, *rest: np.ndarray) -> None:
        machine, threads = machine_of(group), group.programs
        length = (~rest[0] * whole if ignores else rest[0]) if limited else whole
        ((_, _, pointers),) = store.parts(machine, threads, to)
        shape = (len(threads), size // _WORD)
        pointers, values = (
            np.broadcast_to(x.reshape(len(x), -1), shape) for x in (pointers, read(group, base, length))
        )
        machine.shared.note_overlap(store.site, threads, pointers)
        machine.memory.store(store.site, threads, pointers, None, values, machine.shared)
        machine.shared.begin_copy(store.site, threads, pointers)
        machine.copies.append(Copy(store.site, threads, _batches(machine)[threads], pointers, values))

    return Form(start, [None, None, U32, PRED if ignores else U32], [], with_group=True, on_bits=True)


@models("cp")
def _asynchronous(op: Op) -> Form:
    waits = {"commit_group": _commit, "wait_group": _wait, "wait_all": _wait_for_all}
    if not op.word("async") or {"bulk", "reduce"} & set(op.words):
        raise op.refused()
    if op.word("mbarrier") and op.word("arrive"):
        return _arrive(op)
    if kind := op.word(*waits):
        return Form(waits[kind], [U32], [], with_group=True, on_bits=True)  # type: ignore[arg-type]
    return _copy(op)
