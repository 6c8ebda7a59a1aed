"""Shrinking a case whose arrays are frozen: a failure that needs particular values keeps them."""

import attrs
import numpy as np

from kernfuzz.data.recipe import slot_of
from kernfuzz.declare.sizes import position_of
from kernfuzz.shrink.resize import keeping
from kernfuzz.shrink.search import Search
from kernfuzz_oracles import is_float, round_to

# Nobody reads a larger array element by element, and each attempt is a call.
MAX_EDITED_ELEMENTS = 1024
MAX_CHUNKS = 16
# These already read as well as edited values would.
_READABLE = ("zeros", "ones", "identity", "first", "last", "equal", "constant", "even")


def crop(search: Search, index: int) -> None:
    """Cut chunks out of each dim: halves, then quarters, and so on."""
    space = search.space(index)
    for name in space.active(search.case(index).recipe.dims):
        dim, chunks = space.dims[name], 2
        if any(name == shape.rank.name for shape in space.shapes):
            continue
        while (size := search.case(index).recipe.dims[name]) > dim.lo and not search.cut_short:
            smaller = dim.sizes[position_of(dim, size - max(size // chunks, 1))]
            starts = sorted({round(smaller * part / (chunks - 1)) for part in range(chunks)}, reverse=True)
            cuts = (np.r_[0:start, start + size - smaller : size] for start in starts)
            if not any(
                search.offer({index: keeping(search.case(index), space, name, kept)}) for kept in cuts
            ):
                if chunks >= min(size, MAX_CHUNKS):
                    break
                chunks *= 2


def _rounded(array: np.ndarray, bits: int) -> np.ndarray:
    mantissa, exponent = np.frexp(array.astype(np.float64))
    rounded = round_to(np.ldexp(np.round(mantissa * 2**bits), exponent - bits), array.dtype.name)
    return np.where(np.isfinite(rounded), rounded, array)  # the largest numbers would round to infinity


def _edited(search: Search, index: int, name: str, array: np.ndarray) -> bool:
    """An example may lie outside the declaration. Values that we choose may not, so an edit is none."""
    case = attrs.evolve(search.case(index).with_literal(name, array), pinned=False)
    return search.offer({index: case})


def simplify(search: Search, index: int) -> None:
    """Zero what the failure can do without, and round the rest."""
    for name, array in search.case(index).literals.items():
        if (
            array.size > MAX_EDITED_ELEMENTS
            or search.case(index).recipe.arrays[slot_of(name)].pattern in _READABLE
        ):
            continue
        chunks = 2
        while chunks <= min(MAX_CHUNKS, 2 * array.size):
            for chunk in np.array_split(np.arange(array.size), chunks):
                edited = search.case(index).literals[name].copy()
                edited.flat[chunk] = 0
                _edited(search, index, name, edited)
            chunks *= 2
        array = search.case(index).literals[name]
        with np.errstate(all="ignore"):
            for bits in (1, 3, 6) if is_float(array.dtype) else ():
                if _edited(search, index, name, _rounded(array, bits)):
                    break
