"""Which parts of an output a comparison judged."""

import numpy as np

from kernfuzz.data.verdict import Judged
from kernfuzz_oracles import Comparison, Expected


def _positions(mask: np.ndarray, axis: int) -> int:
    along = mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis))
    return int.from_bytes(np.packbits(along, bitorder="little").tobytes(), "little")


def extent_of(comparison: Comparison, expected: Expected, *, plain: bool) -> Judged:
    """An exact zero vouches for its position only on `plain` inputs: inputs of zero make any output zero."""
    judged, elements, value = comparison.judged, comparison.elements, comparison.value
    unspecified = expected.unspecified
    specified = elements if unspecified is None else elements - int(np.count_nonzero(unspecified))
    if not elements or not value.ndim or (judged == elements and (plain or value.all())):
        return Judged(judged, elements, specified, value.shape)
    size = abs(value.astype(np.float64, copy=False))
    telling = size > comparison.allowed
    exact = ~(size > 0) & (comparison.allowed < np.inf)
    seen, unseen = telling | exact if plain else telling, ~(telling | exact)
    if unspecified is not None:
        unseen &= ~unspecified
    positions = tuple((_positions(seen, axis), _positions(unseen, axis)) for axis in range(value.ndim))
    return Judged(judged, elements, specified, value.shape, positions)
