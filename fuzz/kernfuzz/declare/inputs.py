"""The kinds of input that an op can declare."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from kernfuzz.data.recipe import json_text
from kernfuzz.declare.arguments import Function, flag, one_of, several, whole_number
from kernfuzz.declare.sizes import Axis, Dim, Shape, Size, as_shape, as_size
from kernfuzz.patterns.values import PATTERNS, representable_range
from kernfuzz_oracles import DeclarationError, numpy_dtype


def dtype_name(dtype: Any) -> str:
    """The name of a dtype given as a string, or as numpy's, torch's or jax's own object."""
    if not isinstance(dtype, str):
        try:
            dtype = np.dtype(dtype).name
        except TypeError:
            dtype = str(dtype).removeprefix("torch.")
    return numpy_dtype(dtype).name


def _index_dtype(dtype: Any, what: str) -> str:
    name = dtype_name(dtype)
    if numpy_dtype(name).kind not in "iu":
        raise DeclarationError(f"the dtype of {what} must be an integer type, not {name}")
    return name


def checked_range(low: Any, high: Any) -> tuple[float | None, float | None]:
    for bound in (low, high):
        if bound is not None and (not isinstance(bound, numbers.Real) or math.isnan(bound)):
            raise DeclarationError(f"low and high must be numbers, not {bound!r}")
    if low is not None and high is not None and low > high:
        raise DeclarationError(f"low ({low}) is above high ({high})")
    return (None if low == -math.inf else low), (None if high == math.inf else high)


def checked_patterns(values: Any) -> tuple[str, ...]:
    return tuple(one_of(name, PATTERNS, "value pattern") for name in several(values))


@attrs.frozen(init=False)
class Tensor:
    """An array in the case's dtype, or in a fixed one, with values from `low` to `high` inclusive.

    The dtype may be an integer or bool. The bounds hold after any scaling and rounding. Without them the
    values span the dtype's whole range, as those of `grad_out` do.

    values: the patterns to draw from, which are then not rescaled.
    scale: a fixed factor, or a function whose parameters name dims: `scale=lambda d: (2 / d) ** 0.5`.
    """

    shape: tuple[Axis, ...]
    dtype: str | None
    low: float | None
    high: float | None
    values: tuple[str, ...]
    scale: float | Function | None

    def __init__(
        self,
        *shape: Axis,
        dtype: Any = None,
        low: float | None = None,
        high: float | None = None,
        values: str | Sequence[str] | None = None,
        scale: float | Callable[..., float] | None = None,
    ) -> None:
        name = None if dtype is None else dtype_name(dtype)
        low, high = checked_range(low, high)
        if name is not None:
            representable_range(name, low, high)
        factor = scale if scale is None or isinstance(scale, int | float) else Function.of(scale, "scale")
        self.__attrs_init__(as_shape(shape), name, low, high, checked_patterns(values), factor)


@attrs.frozen(init=False)
class Indices:
    """Indices in `[0, below)`. `unique` and `sorted` hold along the last axis.

    `sentinel`, such as -1, is mixed in, and may repeat.
    """

    shape: tuple[Axis, ...]
    below: Size | int
    dtype: str
    unique: bool
    sorted: bool
    sentinel: int | None

    def __init__(
        self,
        *shape: Axis,
        below: Size | int,
        dtype: Any = "int64",
        unique: bool = False,
        sorted: bool = False,
        sentinel: int | None = None,
    ) -> None:
        name = _index_dtype(dtype, "Indices")
        if sentinel is not None:
            limits = np.iinfo(name)
            if whole_number(sentinel, f"a sentinel in {name}", limits.min) > limits.max:
                raise DeclarationError(f"the sentinel {sentinel} does not fit {name}")
        self.__attrs_init__(
            as_shape(shape), as_size(below), name, flag(unique, "unique"), flag(sorted, "sorted"), sentinel
        )


@attrs.frozen(init=False)
class Offsets:
    """`segments + 1` ascending bounds from 0 to `total`, each at least `min_length` past the last."""

    segments: Size | int
    total: Size | int
    dtype: str
    min_length: int

    def __init__(
        self, segments: Size | int, total: Size | int, dtype: Any = "int64", *, min_length: int = 0
    ) -> None:
        name, length = _index_dtype(dtype, "Offsets"), whole_number(min_length, "min_length")
        self.__attrs_init__(as_size(segments), as_size(total), name, length)

    @property
    def shape(self) -> tuple[Axis, ...]:
        return (self.segments + 1,)


@attrs.frozen(init=False)
class Choice:
    """One of some JSON values. Shrinking prefers the earlier ones."""

    values: tuple[Any, ...]

    def __init__(self, *values: Any) -> None:
        if not values:
            raise DeclarationError("Choice needs at least one value")
        for value in values:
            try:
                json_text(value)
            except (TypeError, ValueError):
                raise DeclarationError(f"Choice takes JSON values, and {value!r} is not one") from None
        self.__attrs_init__(values)


@attrs.frozen
class Seed:
    """An unsigned int of `bits` bits."""

    bits: int = 32

    def __attrs_post_init__(self) -> None:
        if whole_number(self.bits, "bits of Seed", 1) > 128:
            raise DeclarationError(f"a Seed has at most 128 bits, not {self.bits}")


@attrs.frozen
class DType:
    """The name of the case's dtype."""


@attrs.frozen(init=False)
class Derived:
    """`fn` of the inputs and dims that its parameters name.

    Floats reach it as float64. A float64 result is rounded to `dtype`, or else to the case's dtype. It may
    call `assume`. A case in which it makes NaN of finite inputs, as 0/0 does, is discarded.
    """

    fn: Function
    dtype: str | None

    def __init__(self, fn: Callable[..., Any], *, dtype: Any = None) -> None:
        name = None if dtype is None else dtype_name(dtype)
        self.__attrs_init__(Function.of(fn, "the argument of Derived"), name)


ArrayInput = Tensor | Indices | Offsets
AnyInput = ArrayInput | Dim | Shape | Size | Choice | Seed | DType | Derived


def axes_of(spec: AnyInput) -> tuple[Axis, ...]:
    """Every size that an input mentions."""
    if isinstance(spec, Tensor):
        return spec.shape
    if isinstance(spec, Indices):
        return (*spec.shape, spec.below)
    if isinstance(spec, Offsets):
        return (spec.segments, spec.total)
    return (spec,) if isinstance(spec, Size | Shape) else ()
