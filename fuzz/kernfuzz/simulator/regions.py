"""The memory that a launch is given, and which of its bytes a kernel may touch."""

import ctypes
from typing import Any

import attrs
import numpy as np

BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# An offset of 32 bits cannot reach the end of so many elements.
VAST = 2**31


@attrs.frozen(eq=False)
class View:
    """Elements in memory. The strides are in elements, and none is negative."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def _axes(self) -> list[tuple[int, int, int]]:
        """Stride, length and number of each axis that moves, the outermost first."""
        axes = zip(self.strides, self.shape, range(len(self.shape)), strict=True)
        return sorted((axis for axis in axes if axis[0] and axis[1] > 1), reverse=True)

    def span(self) -> int:
        """In bytes, from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return self.itemsize * (1 + sum(stride * (length - 1) for stride, length, _ in self._axes()))

    def has_gaps(self) -> bool:
        size = self.itemsize
        for _, length, _ in self._axes():
            size *= length
        return size < self.span()

    def holds(self, offsets: np.ndarray) -> np.ndarray:
        """For elements counted from the first, whether each is one of the view's. Axes must not overlap."""
        inside, rest = offsets >= 0, offsets
        for stride, length, _ in self._axes():
            position = rest // stride
            inside, rest = inside & (position < length), rest - position * stride
        return inside & (rest == 0)

    def subscript(self, address: int) -> list[int] | None:
        rest, subscript = (address - self.address) // self.itemsize, [0] * len(self.shape)
        if not self.span() or not self.holds(np.array(rest)):
            return None
        for stride, _, axis in self._axes():
            subscript[axis], rest = divmod(rest, stride)
        return subscript


@attrs.define(eq=False)
class Region:
    """One tensor. It must stay alive for as long as this does."""

    name: str
    view: View
    dtype: np.dtype
    allocation: int  # the same for tensors that may share memory
    start: int  # the address of the first byte that may be touched
    size: int
    gapped: View | None = None  # where the bytes between elements may not be touched either
    written: bool = True  # by some op of the kernel, for all that is known before it runs
    private: bool = False  # each cell is one program's, so no access is recorded
    unreachable: str = ""  # why a kernel may touch none of it, such as "was freed"
    _cells: dict[int, np.ndarray] = attrs.field(factory=dict)

    def origin(self, width: int) -> int:
        """The address of its first cell of this many bytes. Cells are aligned."""
        return self.start + -self.start % width

    def count(self, width: int) -> int:
        return 0 if self.unreachable else max(self.size - -self.start % width, 0) // width

    def cells(self, width: int) -> np.ndarray:
        """The memory itself, as unsigned integers of this many bytes."""
        if width not in self._cells:
            count = self.count(width)
            raw: Any = _BYTES if count else ctypes.c_char * 0
            self._cells[width] = np.frombuffer(raw.from_address(self.origin(width)), BITS[width], count)
        return self._cells[width]

    def allows(self, index: np.ndarray, width: int) -> np.ndarray:
        """Which of these cells may be touched."""
        inside = index.view(np.uint64) < self.count(width)
        if self.gapped:
            size = self.gapped.itemsize
            if width == size:
                return inside & self.gapped.holds(index)
            for byte in range(0, width, size):
                inside &= self.gapped.holds((index * width + -self.start % width + byte) // size)
        return inside

    def element(self, address: int) -> str:
        subscript = self.view.subscript(address)
        if subscript is not None:
            return f"{self.name}{subscript}" if subscript else self.name
        offset = (address - self.view.address) // self.view.itemsize
        return f"{self.name} {'-' if offset < 0 else '+'} {abs(offset)}"


# One type for every size: ctypes would keep a class for each length. Only `size` bytes of it are ever viewed.
_BYTES = ctypes.c_char * 2**47
