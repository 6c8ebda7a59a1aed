"""Random numbers that rest only on PCG64's raw output, which numpy promises never to change.

Saved recipes are expanded through this file: a change to any result here needs a new recipe version.
"""

import functools
import hashlib
import statistics
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

# Of a word's top 53 bits, the first choose an interval between two quantiles, and the rest a place in it.
_QUANTILE_BITS, _FRACTION_BITS = 13, 40
_WORD = np.dtype("<u8")


@functools.cache
def _normal_quantiles() -> tuple[np.ndarray, np.ndarray]:
    count = 2**_QUANTILE_BITS + 1
    inverse = statistics.NormalDist().inv_cdf
    # The coarse grid hides last-place differences between platforms' logarithms.
    table = np.array([round(inverse((index + 0.5) / count) * 2**20) for index in range(count)]) / 2**20
    return table, np.diff(table) * 2.0**-_FRACTION_BITS


class _Hashed(ISeedSequence):
    """The generator's state from one hash. numpy's own seeding takes as long as filling a small tensor."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        """PCG64 asks for 64-bit words."""
        digest = hashlib.shake_128(b"%d" % self._seed).digest(n_words * 8)
        return np.frombuffer(digest, _WORD).astype(dtype, copy=False)


class Stream:
    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(_Hashed(seed))  # type: ignore[arg-type]

    def words(self, count: int) -> np.ndarray:
        words: np.ndarray = self._bits.random_raw(count)
        return words

    def below(self, bound: int) -> int:
        return int(self._bits.random_raw()) % bound

    def integers(self, count: int, bound: int) -> np.ndarray:
        words = self.words(count)
        if bound & (bound - 1):
            words -= words // np.uint64(bound) * np.uint64(bound)  # numpy vectorises //, and not %
        else:
            words &= np.uint64(max(bound - 1, 0))
        return words.view(np.int64)

    def uniform(self, count: int) -> np.ndarray:
        """In [0, 1)."""
        return (self.words(count) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def normal(self, count: int) -> np.ndarray:
        """By interpolating the inverse distribution function, which needs only exactly rounded steps."""
        table, slopes = _normal_quantiles()
        words = self.words(count)
        words >>= 11
        fraction = words.view(np.int64)
        index = fraction >> _FRACTION_BITS
        fraction &= 2**_FRACTION_BITS - 1
        values = fraction.astype(np.float64)
        values *= slopes.take(index)
        values += table.take(index)
        return values

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self.words(count), kind="stable")
