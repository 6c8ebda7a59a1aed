"""Which parts of an output a comparison judged."""

import numpy as np

from kernfuzz.data.verdict import Judged
from kernfuzz_oracles import Comparison, Expected


def _positions(mask: np.ndarray, axis: int) -> int:
    along = mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis))
    return int.from_bytes(np.packbits(along, bitorder="little").tobytes(), "little")


def matched(expected: Expected, *, plain: bool) -> Judged:
    """Of an output that is within a few roundings of its truth, and whose budget was not worked out."""
    value = expected.value
    return Judged(value.size, value.size, value.size, bool(value.size and (plain or value.any())), ())


class Extent:
    """Of one output of one target, over the calls of a process."""

    def __init__(self) -> None:
        # By rank: the greatest length of each axis in a call whose every element was judged.
        self._whole: dict[int, tuple[int, ...]] = {}

    def measure(self, comparison: Comparison, expected: Expected, *, plain: bool) -> Judged:
        """An exact zero vouches for its position only on `plain` inputs: zeros make any output zero."""
        judged, elements, value = comparison.judged, comparison.elements, comparison.value
        unspecified, whole = expected.unspecified, self._whole.get(value.ndim, (0,) * value.ndim)
        specified = elements if unspecified is None else elements - int(np.count_nonzero(unspecified))
        telling = judged > (0 if plain else elements - np.count_nonzero(value))
        counts = (judged, elements, specified, bool(telling))
        longest = tuple(map(max, whole, value.shape))
        if not elements or longest == whole:  # no news, and the masks would add a tenth to a small case
            return Judged(*counts, whole)
        if judged == elements and (plain or value.all()):
            self._whole[value.ndim] = longest
            return Judged(*counts, longest)
        size = abs(value.astype(np.float64, copy=False))
        nonzero = size > comparison.allowed
        exact = ~(size > 0) & (comparison.allowed < np.inf)
        seen, unseen = nonzero | exact if plain else nonzero, ~(nonzero | exact)
        if unspecified is not None:
            unseen &= ~unspecified
        positions = tuple((_positions(seen, axis), _positions(unseen, axis)) for axis in range(value.ndim))
        return Judged(*counts, whole, positions)
