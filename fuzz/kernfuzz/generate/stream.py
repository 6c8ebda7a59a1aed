"""Random numbers that rest only on PCG64's raw output, which numpy promises never to change.

Saved recipes are expanded through this file: a change to any result here needs a new recipe version.
"""

import functools
import hashlib
import statistics
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

_QUANTILE_BITS = 13


@functools.cache
def _normal_quantiles() -> tuple[np.ndarray, np.ndarray]:
    count = 2**_QUANTILE_BITS + 1
    inverse = statistics.NormalDist().inv_cdf
    # The coarse grid hides last-place differences between platforms' logarithms.
    table = np.array([round(inverse((index + 0.5) / count) * 2**20) for index in range(count)]) / 2**20
    return table, np.diff(table)


class _Hashed(ISeedSequence):
    """The generator's state from one hash. numpy's own seeding takes as long as filling a small tensor."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        digest = hashlib.shake_128(b"%d" % self._seed).digest(n_words * width)
        return np.frombuffer(digest, f"<u{width}").astype(dtype)


class Stream:
    def __init__(self, seed: int) -> None:
        self._bits = np.random.PCG64(_Hashed(seed))  # type: ignore[arg-type]

    def words(self, count: int) -> np.ndarray:
        return np.asarray(self._bits.random_raw(count), dtype=np.uint64)

    def below(self, bound: int) -> int:
        return int(self._bits.random_raw()) % bound

    def integers(self, count: int, bound: int) -> np.ndarray:
        return (self.words(count) % np.uint64(bound)).astype(np.int64)

    def uniform(self, count: int) -> np.ndarray:
        """In [0, 1)."""
        return (self.words(count) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def normal(self, count: int) -> np.ndarray:
        """By interpolating the inverse distribution function, which needs only exactly rounded steps."""
        table, slopes = _normal_quantiles()
        position = self.uniform(count)
        position *= 2**_QUANTILE_BITS
        index = position.astype(np.intp)
        position -= index
        position *= slopes.take(index)
        position += table.take(index)
        return position

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self.words(count), kind="stable")
