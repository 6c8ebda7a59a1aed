"""A strided array between guard bands, as bytes."""

import ctypes
import functools

import numpy as np

from kernfuzz.patterns.layouts import Placement, placement

# What device allocators give, and so what kernels may assume of a dense array.
ALIGNMENT = 512
# A band holds a tile's tail or two more rows. Its cost is one fill and one comparison a call.
MIN_BAND, MAX_BAND = 8 * 2**10, 2**20
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@functools.lru_cache(maxsize=256)
def _geometry(
    layout: str, shape: tuple[int, ...], itemsize: int
) -> tuple[Placement, int, int, tuple[int, ...]]:
    """The placement, and in bytes a band, the array's span and its strides."""
    placed = placement(layout, shape)
    strides = tuple(stride * itemsize for stride in placed.strides)
    band = -(-min(max(2 * max(strides, default=0), MIN_BAND), MAX_BAND) // ALIGNMENT) * ALIGNMENT
    return placed, band, placed.span(shape) * itemsize, strides


class GuardedBytes:
    """The host's side of a buffer. Backends on other devices override `current`."""

    def __init__(self, values: np.ndarray, layout: str, guard: int) -> None:
        self.shape, self.dtype, self.layout = values.shape, values.dtype, layout
        self.placement, self.band, self.length, self._strides = _geometry(layout, self.shape, values.itemsize)
        size = -(-self.length // 8) * 8 + 2 * self.band
        allocation = np.empty(size + ALIGNMENT, np.uint8)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(allocation.data)) % ALIGNMENT
        self.memory = allocation[start : start + size]
        self._write(values, guard)

    def elements(self, memory: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
        """The array within `memory`. By default as unsigned integers, which copy and compare bit for bit."""
        size = self.dtype.itemsize
        offset = self.band + self.placement.offset * size
        return np.ndarray(self.shape, _BITS[size] if dtype is None else dtype, memory, offset, self._strides)

    def _write(self, values: np.ndarray, guard: int) -> None:
        self.memory.fill(guard)
        self.elements(self.memory)[...] = values.view(_BITS[values.itemsize])
        self._placed = self.memory.tobytes()

    @property
    def _pristine(self) -> np.ndarray:
        return np.frombuffer(self._placed, np.uint8)

    def refill(self, values: np.ndarray, layout: str, guard: int) -> bool:
        fits = (values.shape, values.dtype, layout) == (self.shape, self.dtype, self.layout)
        if fits:
            self._write(values, guard)
        return fits

    def current(self) -> np.ndarray:
        return self.memory

    def intact(self) -> bool:
        return self._placed.startswith(self.current().data)  # one memcmp, and no copy

    def breached(self) -> bool:
        differences = self.current() != self._pristine
        return bool(differences[:ALIGNMENT].any() or differences[-ALIGNMENT:].any())

    def changed(self) -> str | None:
        touched = self.elements(self.current()) != self.elements(self._pristine)
        if not touched.any():
            return None
        first = [int(index) for index in np.unravel_index(touched.argmax(), self.shape)]
        return f"{np.count_nonzero(touched)} of {touched.size} elements changed, the first at {first}"

    def overrun(self) -> str | None:
        differences = self.current() ^ self._pristine
        self.elements(differences)[...] = 0
        size = self.dtype.itemsize
        places = np.unique(np.flatnonzero(differences) // size) - self.band // size
        if not len(places):
            return None
        first, end = int(places[0]), self.length // size
        if first < self.placement.offset:
            where = f"{self.placement.offset - first} before its start"
        else:
            where = (
                f"{first - end + 1} past its last element"
                if first >= end
                else "in a gap between its elements"
            )
        return f"{len(places)} element{'s' * (len(places) > 1)} written outside it, the first {where}"
