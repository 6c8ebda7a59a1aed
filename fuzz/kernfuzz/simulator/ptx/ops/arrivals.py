"""`mbarrier`, of which `cuda::barrier` and `cuda::pipeline` are made: a barrier in a word of shared memory.

The word holds a count of phases, the arrivals that a phase expects, and those that this one still awaits.
"""

from typing import Any

import numpy as np

from kernfuzz.simulator.accesses import Action, Site
from kernfuzz.simulator.atomics import in_turn
from kernfuzz.simulator.group import Group
from kernfuzz.simulator.ptx.ir import PRED, U32, U64, Op
from kernfuzz.simulator.ptx.machine import machine_of
from kernfuzz.simulator.ptx.ops.memory import Port, space_of
from kernfuzz.simulator.ptx.ops.table import Form, Function, models
from kernfuzz.simulator.ptx.phases import PHASE_BITS

_COUNT_BITS = 20
_COUNTS, _PHASES = 2**_COUNT_BITS, 2**PHASE_BITS
_PHASE_SHIFT = 2 * _COUNT_BITS


def _word(phase: Any, expected: Any, pending: Any) -> Any:
    return phase % _PHASES << _PHASE_SHIFT | expected % _COUNTS << _COUNT_BITS | pending % _COUNTS


def _after(words: np.ndarray, count: np.ndarray, drops: bool) -> np.ndarray:
    """So many arrivals may complete several phases. Those that drop are not expected again."""
    phase, (expected, pending) = words >> _PHASE_SHIFT, np.divmod(words % _COUNTS**2, _COUNTS)
    whole = np.maximum(expected - pending * drops, 1)
    further, begun = np.divmod(count - pending, whole)
    expected = expected - count * drops
    return np.where(
        count < np.maximum(pending, 1),
        _word(phase, expected, pending - count),
        _word(phase + 1 + further, expected, whole - begun),
    )


class Word:
    """How one op reaches its barrier. These accesses order nothing: the history of phases does."""

    def __init__(self, op: Op) -> None:
        self._load, self._update, self._store = (
            Port(Site(action, op.line, U64.size), space_of(op), op.address.offset)
            for action in (Action.ATOMIC_LOAD, Action.ATOMIC_UPDATE, Action.STORE)
        )

    def _read(self, group: Group, base: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each thread, the address in its block's shared memory, and the word."""
        addresses = (base.astype(np.uint32) + np.uint32(self._load.offset % 2**32)).astype(np.int64)
        return np.broadcast_arrays(addresses, self._load.load(group, base), group.programs)[:2]  # type: ignore[return-value]

    def start(self, group: Group, base: np.ndarray, count: np.ndarray) -> None:
        # An even phase beyond any that this word has had, so that a second life does not include the first.
        first = np.uint64(_word(2 * machine_of(group).memory.time + 2, 0, 0))
        self._store.store(group, base, first | count.astype(np.uint64) % _COUNTS * (_COUNTS + 1))

    def arrive(self, group: Group, base: np.ndarray, count: np.ndarray, drops: bool = False) -> np.ndarray:
        """Thread after thread. Each gets the word as it found it."""
        machine, (addresses, words) = machine_of(group), self._read(group, base)
        cells = addresses * machine.threads.count + group.programs // machine.threads.stride
        count = np.broadcast_to(count, cells.shape).astype(np.int64)
        distinct, numbers = np.unique(cells, return_inverse=True)
        earlier, _ = in_turn(np.zeros(len(distinct), np.int64), numbers, np.add, [count])
        tokens, left = (
            _after(words.view(np.int64), each, drops).view(np.uint64) for each in (earlier, earlier + count)
        )
        self._update.update(group, base, np.add, left - tokens)
        keys = addresses << PHASE_BITS | (tokens >> _PHASE_SHIFT).view(np.int64)
        machine.history.arrivals.append((machine.memory.tick(), group.programs, keys))
        return tokens

    def test(self, group: Group, base: np.ndarray, parity: np.ndarray) -> np.ndarray:
        """Whether the phase of that parity is the last one, and not this one."""
        machine, (addresses, words) = machine_of(group), self._read(group, base)
        phases = (words >> _PHASE_SHIFT).view(np.int64)
        if (done := phases & 1 != parity & 1).any():
            keys = addresses << PHASE_BITS | (phases - 1) % _PHASES
            machine.history.departures.append((machine.memory.tick(), group.programs[done], keys[done]))
        return done


def _with_token(word: Word) -> Function:
    return lambda group, base, token: word.test(group, base, token >> _PHASE_SHIFT)


@models("mbarrier")
def _barrier(op: Op) -> Form:
    """Counts of bytes, and `try_wait`, came with sm_90."""
    kind = op.word("init", "inval", "arrive", "arrive_drop", "test_wait", "pending_count")
    if kind == "pending_count":
        return Form(lambda token: token % _COUNTS, [U64], [U32])
    if not kind:
        raise op.refused()
    op.word("release", "acquire", "cta", "noComplete")
    word, one = Word(op), np.ones(1, np.uint32)
    if kind in ("init", "inval"):
        return Form(word.start if kind == "init" else lambda *values: None, [None, U32], [], True, True)
    if kind == "test_wait":
        by_parity = op.word("parity")
        test = word.test if by_parity else _with_token(word)
        return Form(test, [None, U32 if by_parity else U64], [PRED], True, True)

    def arrive(group: Group, base: np.ndarray, count: np.ndarray = one) -> np.ndarray:
        return word.arrive(group, base, count, kind == "arrive_drop")

    return Form(arrive, [None, U32], [U64], True, True)
