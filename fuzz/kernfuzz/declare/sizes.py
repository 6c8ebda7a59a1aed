"""Sizes: named dims, arithmetic on them, and groups of axes whose rank varies."""

import bisect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from kernfuzz.declare.arguments import whole_number
from kernfuzz_oracles import DeclarationError

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
}
# numpy allows 64 axes, and frameworks far fewer; this leaves room for fixed axes beside a group.
MAX_RANK = 16


class Size:
    """A dim, or arithmetic on dims."""

    __slots__ = ()

    def __add__(self, other: "Size | int") -> "Size":
        return Expression("+", self, as_size(other))

    def __radd__(self, other: int) -> "Size":
        return Expression("+", as_size(other), self)

    def __sub__(self, other: "Size | int") -> "Size":
        return Expression("-", self, as_size(other))

    def __rsub__(self, other: int) -> "Size":
        return Expression("-", as_size(other), self)

    def __mul__(self, other: "Size | int") -> "Size":
        return Expression("*", self, as_size(other))

    def __rmul__(self, other: int) -> "Size":
        return Expression("*", as_size(other), self)

    def __floordiv__(self, other: "Size | int") -> "Size":
        return Expression("//", self, as_size(other))

    def __rfloordiv__(self, other: int) -> "Size":
        return Expression("//", as_size(other), self)


@attrs.frozen
class Expression(Size):
    symbol: str
    left: "Size | int"
    right: "Size | int"


def _named(name: Any, what: str) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise DeclarationError(f"the first argument of {what} is its name, not {name!r}")
    return name


@attrs.frozen(init=False, repr=False)
class Dim(Size):
    """A size from `lo` to `hi`, both included; `lo` may be 0. As an input of an op, it gives its int.

    A shape takes ints, dims, and `+ - * //` of them.
    """

    name: str
    sizes: Sequence[int]  # ascending

    def __init__(self, name: str, lo: int, hi: int, multiple_of: int = 1) -> None:
        what = f"Dim {_named(name, 'Dim')!r}"
        lo, hi = whole_number(lo, f"lo of {what}"), whole_number(hi, f"hi of {what}")
        step = whole_number(multiple_of, f"multiple_of of {what}", 1)
        if lo > hi or hi >= 2**62:
            raise DeclarationError(f"{what} needs lo <= hi < 2**62, but has lo {lo} and hi {hi}")
        sizes = range(-(-lo // step) * step, hi + 1, step)
        if not sizes:
            raise DeclarationError(f"{what} has no multiple of {step} from {lo} to {hi}")
        self.__attrs_init__(name, sizes)

    @classmethod
    def of(cls, name: str, *sizes: int) -> "Dim":
        """A dim that takes only the listed sizes."""
        what = f"Dim {_named(name, 'Dim.of')!r}"
        if not sizes:
            raise DeclarationError(f"{what} needs at least one size")
        return dim_over(name, tuple(sorted({whole_number(size, f"a size of {what}") for size in sizes})))

    @property
    def lo(self) -> int:
        return self.sizes[0]

    @property
    def hi(self) -> int:
        return self.sizes[-1]

    def __repr__(self) -> str:
        if isinstance(self.sizes, range):
            step = f", multiple_of={self.sizes.step}" if self.sizes.step > 1 else ""
            return f"Dim({self.name!r}, {self.lo}, {self.hi}{step})"
        return f"Dim.of({self.name!r}, {', '.join(map(str, self.sizes))})"


def dim_over(name: str, sizes: Sequence[int]) -> Dim:
    dim = Dim.__new__(Dim)
    dim.__attrs_init__(name, sizes)
    return dim


def position_of(dim: Dim, size: int) -> int:
    """Where in `dim.sizes` the largest size not above `size` is, or 0 if there is none."""
    sizes = dim.sizes
    if isinstance(sizes, range):
        return min(max((size - sizes.start) // sizes.step, 0), len(sizes) - 1)
    return max(bisect.bisect_right(sizes, size) - 1, 0)


@attrs.frozen(init=False)
class Shape:
    """From `min_rank` to `max_rank` axes, each sized `lo` to `hi`. As an input, it gives their tuple.

    It stands for its axes within a shape: `kf.Tensor(BATCH, COLS)`.
    """

    name: str
    rank: Dim
    axes: tuple[Dim, ...]

    def __init__(self, name: str, lo: int, hi: int, *, min_rank: int = 1, max_rank: int = 4) -> None:
        sizes = Dim(_named(name, "Shape"), lo, hi).sizes
        rank = Dim(f"{name}.rank", min_rank, max_rank)
        if rank.hi > MAX_RANK:
            raise DeclarationError(f"max_rank of Shape {name!r} must be at most {MAX_RANK}")
        axes = tuple(dim_over(f"{name}.{axis}", sizes) for axis in range(rank.hi))
        self.__attrs_init__(name, rank, axes)


Axis = Size | Shape | int


def as_size(value: Any) -> Size | int:
    return value if isinstance(value, Size) else whole_number(value, "a size that is not a Dim", -(2**62))


def as_shape(shape: Sequence[Any]) -> tuple[Axis, ...]:
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = shape[0]
    return tuple(
        axis if isinstance(axis, Size | Shape) else whole_number(axis, "an axis that is not a Dim")
        for axis in shape
    )


def size_of(size: Size | int, dims: Mapping[str, int]) -> int:
    """The value of a size. A division by zero gives -1, which no shape admits."""
    if isinstance(size, Dim):
        return dims[size.name]
    if isinstance(size, Expression):
        left, right = size_of(size.left, dims), size_of(size.right, dims)
        return -1 if size.symbol == "//" and right == 0 else OPERATORS[size.symbol](left, right)
    assert isinstance(size, int)
    return size


def shape_of(shape: Sequence[Axis], dims: Mapping[str, int]) -> tuple[int, ...]:
    sizes: list[int] = []
    for axis in shape:
        if isinstance(axis, Shape):
            sizes += [dims[f"{axis.name}.{index}"] for index in range(dims[axis.rank.name])]
        else:
            sizes.append(size_of(axis, dims))
    return tuple(sizes)


def named_in(*axes: Axis) -> Iterator[Dim | Shape]:
    for axis in axes:
        if isinstance(axis, Expression):
            yield from named_in(axis.left, axis.right)
        elif isinstance(axis, Dim | Shape):
            yield axis
