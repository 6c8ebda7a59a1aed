"""Counter-based generators, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

LANES = 128
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(values: Sequence[ArrayLike]) -> list[np.ndarray]:
    """As arrays, which wrap around in silence where numpy's scalars warn."""
    return [np.atleast_1d(value).astype(np.uint32) for value in values]


def threefry2x32(key: Sequence[ArrayLike], counter: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Threefry-2x32 with 20 rounds: two words from a key and a counter of two words each."""
    keys = _words(key)
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    x, y = _words(counter)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return [x, y]


def philox4x32(key: Sequence[ArrayLike], counter: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Philox-4x32 with 10 rounds: four words from a key of two words and a counter of four."""
    keys, state = _words(key), _words(counter)
    for _ in range(10):
        first = state[0].astype(np.uint64) * _PHILOX_MULTIPLIERS[0]
        second = state[2].astype(np.uint64) * _PHILOX_MULTIPLIERS[1]
        state = _words([second >> 32 ^ state[1] ^ keys[0], second, first >> 32 ^ state[3] ^ keys[1], first])
        keys = [word + step for word, step in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return state


def threefry_bits(seed: int, stream: int, shape: Sequence[int]) -> np.ndarray:
    """`jax.random.bits(fold_in(key(seed), stream), shape)`, with `jax_threefry_partitionable` on."""
    key = threefry2x32((0, seed % 2**32), (0, stream))
    index = np.arange(math.prod(shape), dtype=np.uint64)
    first, second = threefry2x32(key, (index >> 32, index))
    return (first ^ second).reshape(shape)


def philox_bits(seed: int, stream: int, rows: int) -> np.ndarray:
    """[rows, 128]: the four words of the counters (i, 0, 0, 0), each word in its own quarter."""
    index = np.arange(rows // 4 * LANES)
    return np.concatenate(philox4x32((seed, stream), (index, 0, 0, 0))).reshape(rows, LANES)


def unbalanced_bits(words: np.ndarray, false_alarm_rate: float) -> list[int]:
    """The bit positions of 32-bit words that are set too often or too seldom.

    For independent uniform words, the list is not empty with at most that probability: by Hoeffding's
    inequality, n fair bits stray t from n/2 with probability at most 2 exp(-2t²/n), and there are 32 counts.
    """
    limit = math.sqrt(words.size / 2 * math.log(2 * 32 / false_alarm_rate))
    return [bit for bit in range(32) if abs(np.count_nonzero(words >> bit & 1) - words.size / 2) > limit]
