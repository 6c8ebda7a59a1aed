"""A model on the CPU of a TPU's matrix unit. No interpreter keeps this state between kernels.

It is the simplest machine that gives the blocks seen on a TPU v4, and no description of the real unit.
"""

import collections

import numpy as np

SIDE = 128  # of the operand that the unit holds
BLOCK = 16  # rows that it multiplies at a time


class MatrixUnit:
    """A right-hand side is pushed onto a queue, and then latched from it for multiplying."""

    def __init__(self) -> None:
        self._queue: collections.deque[np.ndarray] = collections.deque()
        self._last_pushed: list[np.ndarray] = []
        self._latched = np.zeros((SIDE, SIDE), np.float32)

    def begin_kernel(self) -> None:
        """A kernel finds the queue holding whatever was pushed last, by any kernel of this process."""
        self._queue = collections.deque(self._last_pushed)

    def drain(self) -> None:
        self._queue.clear()

    def push(self, rhs: np.ndarray) -> None:
        padded = np.pad(rhs.astype(np.float32), [(0, SIDE - size) for size in rhs.shape])
        self._queue.append(padded)
        self._last_pushed = [padded]

    def latch(self, transposed: bool) -> None:
        """An empty queue gives zeros."""
        operand = self._queue.popleft() if self._queue else np.zeros((SIDE, SIDE), np.float32)
        self._latched = operand.T if transposed else operand

    def multiply(self, block: np.ndarray, columns: int) -> np.ndarray:
        return block.astype(np.float32) @ self._latched[: block.shape[1], :columns]


UNIT = MatrixUnit()


def _blocks(lhs: np.ndarray) -> list[np.ndarray]:
    return [lhs[start : start + BLOCK] for start in range(0, len(lhs), BLOCK)]


def repaired(lhs: np.ndarray, rhs: np.ndarray, *, transposed: bool) -> np.ndarray:
    UNIT.begin_kernel()
    UNIT.drain()
    UNIT.push(rhs)
    UNIT.latch(transposed)
    return np.concatenate([UNIT.multiply(block, rhs.shape[0 if transposed else 1]) for block in _blocks(lhs)])


def _latching_for_every_block(lhs: np.ndarray, columns: int, transposed: bool) -> np.ndarray:
    products = []
    for block in _blocks(lhs):
        UNIT.latch(transposed)
        products.append(UNIT.multiply(block, columns))
    return np.concatenate(products)


def miscompiled_reused(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """One push for two blocks: [stale, correct] after another kernel, else [correct, zero]."""
    UNIT.begin_kernel()
    UNIT.push(rhs)
    return _latching_for_every_block(lhs, rhs.shape[1], transposed=False)


def miscompiled_transposed(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """The push comes too late: [stale, zero] after another kernel, else [zero, zero]."""
    UNIT.begin_kernel()
    product = _latching_for_every_block(lhs, rhs.shape[0], transposed=True)
    UNIT.push(rhs)
    return product
