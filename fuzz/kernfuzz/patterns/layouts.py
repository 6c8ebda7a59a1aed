"""Memory layouts: where in a buffer each element of an array goes."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from kernfuzz.data.recipe import DENSE, VAST

OFFSET_LIMIT = 2**31  # the first that does not fit 32 bits
# In the vast layout the first row beyond that limit is the last, or else this one.
WIDEST_TILE = 1024
# With two rows the stride would itself be 64 bits wide. With more, the span would outgrow unsigned offsets.
VAST_ROWS = range(3, 2001)


@attrs.frozen
class Placement:
    """Strides and a start, in elements."""

    strides: tuple[int, ...]
    offset: int = 0

    def span(self, shape: Sequence[int]) -> int:
        """How many elements the buffer needs."""
        if 0 in shape:
            return self.offset
        return (
            self.offset + 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))
        )


def _strides(
    shape: Sequence[int], order: Sequence[int] | None = None, step: int = 1, padding: int = 0
) -> tuple[int, ...]:
    """Strides for axes stored in `order`, outermost first, with `padding` after each innermost run."""
    strides = [0] * len(shape)
    for depth, axis in enumerate(reversed(range(len(shape)) if order is None else order)):
        strides[axis] = step
        step = step * max(shape[axis], 1) + (padding if depth == 0 else 0)
    return tuple(strides)


def _ordered(order: Callable[[list[int]], list[int]]) -> Callable[[tuple[int, ...]], Placement]:
    return lambda shape: Placement(_strides(shape, order(list(range(len(shape))))))


def _stepped_rows(shape: tuple[int, ...]) -> Placement:
    strides = _strides(shape)
    return Placement(tuple(2 * stride for stride in strides[:1]) + strides[1:])


def _repeated(axes: slice) -> Callable[[tuple[int, ...]], Placement]:
    def place(shape: tuple[int, ...]) -> Placement:
        repeated = range(len(shape))[axes]
        strides = _strides([1 if axis in repeated else size for axis, size in enumerate(shape)])
        return Placement(tuple(0 if axis in repeated else step for axis, step in enumerate(strides)))

    return place


def _vast(shape: tuple[int, ...]) -> Placement:
    """An odd multiple of 256 keeps the rows aligned. A power of two would wrap onto other elements."""
    stride = -(-OFFSET_LIMIT // (256 * min(shape[0] - 1, WIDEST_TILE))) | 1
    return Placement((256 * stride, *_strides(shape)[1:]))


# Each layout, the least rank at which it differs from the ones before it, and its weight in a draw.
LAYOUTS: dict[str, tuple[Callable[[tuple[int, ...]], Placement], int, int]] = {
    DENSE: (lambda shape: Placement(_strides(shape)), 0, 0),
    "unaligned": (lambda shape: Placement(_strides(shape), 1), 0, 3),
    "transposed": (_ordered(lambda axes: axes[:-2] + axes[-2:][::-1]), 2, 5),
    "channels_last": (_ordered(lambda axes: axes[:1] + axes[2:] + axes[1:2]), 4, 7),
    "heads_inner": (_ordered(lambda axes: axes[:-3] + axes[-3:-1][::-1] + axes[-1:]), 3, 2),
    "column_major": (_ordered(lambda axes: axes[::-1]), 3, 2),
    "sliced": (lambda shape: Placement(_strides(shape, padding=3)), 2, 4),
    "stepped": (lambda shape: Placement(_strides(shape, step=2)), 1, 3),
    "stepped_rows": (_stepped_rows, 2, 2),
    "broadcast": (_repeated(slice(0, 1)), 1, 2),
    "broadcast_last": (_repeated(slice(-1, None)), 2, 1),
    "broadcast_all": (_repeated(slice(None)), 2, 1),
}
CONTIGUOUS = (DENSE, "unaligned")
# These put a row's start off the alignment that a dense array would give it.
MISALIGNING = ("unaligned", "sliced")
STRIDE_ZERO = ("broadcast", "broadcast_last", "broadcast_all")


def placement(layout: str, shape: tuple[int, ...]) -> Placement:
    """The vast layout is not in the table, as it is never drawn with the others."""
    return _vast(shape) if layout == VAST else LAYOUTS[layout][0](shape)


def as_layout_holds(array: np.ndarray, layout: str) -> np.ndarray:
    """The values that `array` has once stored in `layout`: along an axis of stride 0, only the first."""
    if layout not in STRIDE_ZERO or array.size <= 1:
        return array
    kept = tuple(slice(None) if step else slice(1) for step in placement(layout, array.shape).strides)
    return np.broadcast_to(array[kept], array.shape).copy()
