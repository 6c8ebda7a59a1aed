"""The array that a jax reference sees, and the dtype that it stands for.

jax rounds a constant to the dtype of the array that it meets, before any trace sees it: in bfloat16,
`x / 1001` divides by 1000. So to jax's own code every float array is float64. The reference is told the dtype
that the array would have had, for `astype(x.dtype)` and `finfo(x.dtype)`.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

import jax
import ml_dtypes
import numpy as np

from kernfuzz_oracles import cast, is_float
from kernfuzz_oracles.following.operands import nominal
from kernfuzz_oracles.following.refusal import unfollowable
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.formats import FLOAT_DTYPES, format_of
from kernfuzz_oracles.primitives.leaves import widened

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Quantisers convert to these and back, and do no arithmetic in them. They are held as int8.
SUB_BYTE = {np.dtype(getattr(ml_dtypes, name)) for name in ("int2", "uint2", "int4", "uint4")}

# A number of 16 bits that is a multiple of this, or a power of two, is taken to be what the author wrote.
_ROUND_NUMBER = 1 / 8


def is_constant(value: Any) -> bool:
    return value.read().constant if isinstance(value, Tracked) else isinstance(value, np.ndarray | np.generic)


class Array(jax.core.Tracer):
    """`value` is numpy's, or tracked. `stands_for` is None for integers, and for floats that are weak."""

    __slots__ = ("stands_for", "value")

    def __init__(self, trace: Any, aval: Any, value: Any, stands_for: np.dtype[Any] | None) -> None:
        super().__init__(trace, aval)
        self.value, self.stands_for = value, stands_for

    @property
    def dtype(self) -> Any:
        if self.aval.dtype != FLOAT64 or sys._getframe(1).f_globals.get("__name__", "").startswith(
            "jax._src"
        ):
            return self.aval.dtype
        return self._trace.default_float if self.stands_for is None else self.stands_for

    def needs_gradient(self) -> bool:
        return isinstance(self.value, Tracked) and self.value.read().active

    def __through_numpy__(self, function: Any, arguments: Any, options: Any) -> Any:
        return self._trace.through_numpy(function, arguments, options)

    def to_concrete_value(self) -> Any:
        """jax often asks only to see whether there is one, so an uncertain integer is not settled here."""
        if self.aval.dtype.kind not in "fc":
            return self.value
        return nominal(self.value) if is_constant(self.value) else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._require_plain("a numpy array")
        return np.array(self.value, dtype)

    def __float__(self) -> float:
        self._require_plain("a Python float")
        return float(self.value)

    def _require_plain(self, what: str) -> None:
        if self.value.dtype.kind == "f" and not is_constant(self.value):
            raise unfollowable(f"a conversion to {what}", "Keep it a jax array.")

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def item(self, *index: Any) -> Any:
        if self.to_concrete_value() is None:
            return self.reshape(()) if not index else self[index] if index[1:] else self.ravel()[index[0]]
        return np.asarray(self).item(*index)

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.ndim else self.item()

    def block_until_ready(self) -> "Array":
        return self

    def __repr__(self) -> str:
        return f"tracked({nominal(self.value)!r})"


def promoted(dtypes: Iterable[np.dtype[Any] | None]) -> np.dtype[Any] | None:
    strong = {dtype for dtype in dtypes if dtype is not None}
    if len(strong) > 1:
        return FLOAT64 if FLOAT64 in strong else FLOAT32
    return strong.pop() if strong else None


def rounded(value: Any, dtype: np.dtype[Any]) -> Any:
    """A kernel may round to a dtype of 16 bits or more. To a narrower one it must, as that is the op."""
    if dtype.name not in FLOAT_DTYPES:
        raise unfollowable(
            f"a conversion to {dtype.name}", f"The known formats are {', '.join(FLOAT_DTYPES)}."
        )
    if dtype.itemsize == 1:
        return cast(value, dtype.name)
    if dtype == FLOAT32 and not isinstance(value, Tracked):
        return value
    return track(value).astype(dtype, copy=False)


def constant(array: np.ndarray, *, largest: float) -> Any:
    """Numbers that the reference made, or closed over, as a truth holds them."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128)
    if not is_float(array.dtype):
        return array
    value = array.astype(np.float64)
    if array.ndim or not math.isfinite(value):
        return value
    if array.dtype.itemsize == 2 and value % _ROUND_NUMBER and abs(math.frexp(value)[0]) != 0.5:
        # It was rounded before it came here, and a kernel may have it as it was written.
        return Tracked(widened(track(value).read(), abs(value) * format_of(array.dtype).unit_roundoff))
    # Only a limit of float64 is this large. It comes from code that cannot ask an array for its real dtype.
    return np.clip(value, -largest, largest)
