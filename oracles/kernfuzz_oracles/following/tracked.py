"""The array that a truth sees in place of a float ndarray.

It is not an ndarray subclass, which numpy would silently strip of its radii. What it cannot follow raises.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from ..formats import format_of
from ..graph import patterns
from ..graph.ball import peak, radius_of
from ..graph.node import CURRENT, Node, current
from ..primitives import branches, moves
from ..readings.bound import ball_of
from . import elementwise, folding, indexing
from .cell import Cell
from .operands import converted, has_cell, lift, nominal, note_narrow, settle, unsure
from .refusal import doubt, unfollowable

# Filled by the modules that follow numpy's functions, and the methods of its ufuncs.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def follows(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def wrap(node: Node) -> Any:
    """What the truth gets for a node. Integers and booleans that are certain are plain numpy."""
    if node.value.dtype.kind != "f" and (node.constant or not unsure(node, kinks=True).any()):
        return node.value.copy() if node.value.ndim else node.value[()]
    return Tracked(node)


def track(thing: Any) -> Any:
    if isinstance(thing, Tracked):
        return thing
    return FUNCTIONS[complex](thing) if is_complex(thing) else Tracked(lift(thing))


def held_narrow(thing: Any, dtype: np.dtype[Any]) -> Any:
    """A result that a framework holds in this dtype. In 16 bits, a constant carries that rounding on."""
    note_narrow(thing, dtype)
    if dtype.itemsize != 2 or not isinstance(thing, Tracked) or thing.ragged:
        return thing
    node = thing.elements()
    return Tracked(folding.narrowed(node, format_of(dtype))) if node.constant else thing


def is_complex(thing: Any) -> bool:
    if isinstance(thing, list | tuple):
        return any(map(is_complex, thing))
    return isinstance(thing, complex) or getattr(getattr(thing, "dtype", None), "kind", "") == "c"


def store(result: Any, out: Any, where: Any = True) -> Any:
    """Honour numpy's out= and where=."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return result
    if not isinstance(out, Tracked) and out.dtype.kind == "f" and isinstance(result, Tracked):
        raise unfollowable(
            "a write into a plain array", "Make that array with np.zeros, np.empty or np.array."
        )
    out[...] = result if where is True else np.where(where, result, out)
    return out


def call(function: Any, *operands: Any) -> Any:
    """A ufunc, or anything with a ufunc's name, of operands of which some are tracked."""
    ragged = floats = False
    for operand in operands:
        if isinstance(operand, Tracked):
            ragged = ragged or operand.ragged
            floats = floats or operand.dtype.kind == "f"
        elif type(operand) is not float and is_complex(operand):
            return FUNCTIONS["complex"](function, *operands)
    nodes = [
        operand.elements() if isinstance(operand, Tracked) else lift(operand, floats=floats)
        for operand in operands
    ]
    value = None
    if not floats and all(node.value.dtype.kind != "f" for node in nodes):
        value = np.asarray(function(*map(nominal, operands)))
    if value is not None and value.dtype.kind in "biu":
        node = elementwise.apply_discrete(function, value, nodes)
    else:
        node = elementwise.apply(function.__name__, function, nodes)
    if not ragged:
        return wrap(node)
    # What is broadcast over the selection gets a gradient from each element of it.
    if any(each.active and not other.ragged for other, each in zip(operands, nodes, strict=True)):
        current().gradient_doubt = True
    result = Tracked(node)
    result.ragged = True
    return result


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The operator, its reflection, and its form in place."""

    def forward(self: Tracked, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else function(self, other)

    def reflected(self: Tracked, other: Any) -> Any:
        return function(other, self)

    def in_place(self: Tracked, other: Any) -> Any:
        result = function(self, other)
        # A sum, or an element, is a scalar in numpy, and other names for it keep the old value.
        if self.ragged or not (self.shape or self.is_view()):
            return result
        self[...] = result
        return self

    return forward, reflected, in_place


def _binary(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    return _operators(lambda first, second: call(ufunc, first, second))


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: call(ufunc, self)


def _method(function: Any) -> Callable[..., Any]:
    """An ndarray method that is the function of the same name, with the array first."""
    return lambda *arguments, **options: FUNCTIONS["function"](function, arguments, options)


class Tracked(Cell):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __matmul__, __rmatmul__, __imatmul__ = _operators(lambda x, y: FUNCTIONS["__call__"](np.matmul, x, y))
    __lt__, __le__, __eq__ = (_binary(ufunc)[0] for ufunc in (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = (_binary(ufunc)[0] for ufunc in (np.greater, np.greater_equal, np.not_equal))
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))

    all, any, argmax, argmin, max, min = map(_method, (np.all, np.any, np.argmax, np.argmin, np.max, np.min))
    sum, prod, cumsum, cumprod, mean = map(_method, (np.sum, np.prod, np.cumsum, np.cumprod, np.mean))
    std, var, trace, dot, clip, round = map(_method, (np.std, np.var, np.trace, np.dot, np.clip, np.round))
    argsort, argpartition, searchsorted = map(_method, (np.argsort, np.argpartition, np.searchsorted))
    choose, take, put, nonzero, repeat = map(_method, (np.choose, np.take, np.put, np.nonzero, np.repeat))
    ravel, squeeze, swapaxes, diagonal = map(_method, (np.ravel, np.squeeze, np.swapaxes, np.diagonal))
    conj = conjugate = _unary(np.conjugate)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc not in FUNCTIONS:
            return call(ufunc, *operands)
        return FUNCTIONS[method](ufunc, *operands, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return FUNCTIONS["function"](function, arguments, options)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise unfollowable(f"the array attribute .{name}")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __getitem__(self, index: Any) -> Any:
        if not has_cell(index):
            return self.derive(lambda array: array[index])
        result = Tracked(indexing.read_through(self, index))
        result.ragged = indexing.is_ragged(index)
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        uncertain = has_cell(index)
        node = value.elements() if uncertain and isinstance(value, Tracked) else lift(value)
        if node.value.dtype != self.dtype:
            node = converted(node, self.dtype)
        if uncertain:
            indexing.write_through(self, index, node, ragged=isinstance(value, Tracked) and value.ragged)
        elif index is Ellipsis or (self.shape and isinstance(index, slice) and index == slice(None)):
            self.replace(node)
        else:
            self.write(index, node)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        if self.ragged:
            doubt()
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def _plain(self, step: str) -> Any:
        """The values, for code that cannot carry radii. Only those that depend on no input may go there."""
        if CURRENT.graph is None:
            return self._node.value
        node = self.elements()
        if patterns.is_constant_wave(node):
            CURRENT.graph.spilled = max(CURRENT.graph.spilled, peak(radius_of(ball_of(node))))
        if node.constant or patterns.is_constant_wave(node):
            return node.value
        if self.dtype.kind == "f":
            raise unfollowable(
                f"a conversion to {step} (a library call, or a write into a plain array)",
                "An array that is written to can be made with np.zeros, np.empty or np.array.",
            )
        return settle(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._plain("a plain array"), dtype)

    def __float__(self) -> float:
        return float(self._plain("a Python float"))

    def __bool__(self) -> bool:
        return bool(settle(Tracked(branches.truthiness(self.read()))))

    def __int__(self) -> int:
        return int(settle(self.astype(np.int64)))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(settle(self))

    def __round__(self, digits: int | None = None) -> Any:
        return self.round(digits or 0).astype(np.float64 if digits is not None else np.int64)

    def __floor__(self) -> int:
        return int(np.floor(self))

    def __ceil__(self) -> int:
        return int(np.ceil(self))

    __trunc__ = __int__

    def __repr__(self) -> str:
        return f"tracked({nominal(self)!r})"

    def __format__(self, specification: str) -> str:
        return format(nominal(self), specification)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        if self.ragged:
            doubt()
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of a row-major array, which is how as_strided takes it."""
        return tuple(self.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    @property
    def T(self) -> Tracked:
        return self.derive(np.transpose)

    @property
    def mT(self) -> Tracked:
        return self.derive(lambda array: array.swapaxes(-1, -2))

    @property
    def real(self) -> Tracked:
        return self

    @property
    def imag(self) -> Any:
        return np.zeros_like(self)

    @property
    def flat(self) -> _Flat:
        return _Flat(self)

    def reshape(self, *shape: Any, order: Any = "C", copy: bool | None = None) -> Tracked:
        result = self.derive(lambda array: array.reshape(*shape, order=order))
        return result.copy() if copy else result

    def transpose(self, *axes: Any) -> Tracked:
        return self.derive(lambda array: array.transpose(*axes))

    def flatten(self, order: str = "C") -> Tracked:
        return self.reshape(-1, order="F" if order == "F" else "C").copy()

    def copy(self, order: str = "C") -> Tracked:
        result = Tracked(self.elements())
        result.ragged = self.ragged
        return result

    def __copy__(self) -> Tracked:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tracked:
        return self.copy()

    def astype(self, dtype: Any, order: str = "K", casting: str = "unsafe", *, copy: bool = True) -> Any:
        if np.dtype(dtype).kind == "c":
            return FUNCTIONS[complex](self.copy())
        node = converted(self.read(), dtype)
        return self if not copy and node is self.read() else wrap(node)

    def view(self, dtype: Any = None) -> Any:
        if dtype is not None and np.dtype(dtype).kind == "c":
            return FUNCTIONS[complex](self[..., ::2], self[..., 1::2])
        if dtype is not None:
            raise unfollowable("a view of a float's bits", "To round to a narrower format, use kf.cast.")
        return self.derive(lambda array: array[...])

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        where = index[0] if len(index) == 1 else index or 0
        return self[where] if isinstance(where, tuple) else self.flat[where]

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.shape else self.copy()

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return np.compress(condition, self, axis)

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = np.sort(self, axis, **options)


@attrs.frozen(eq=False)
class _Flat:
    array: Tracked

    def __getitem__(self, index: Any) -> Any:
        return self.array.reshape(-1)[index].copy()

    def __setitem__(self, index: Any, value: Any) -> None:
        positions = moves.positions_in((self.array.size,))[settle(index)]
        self.array[np.unravel_index(positions, self.array.shape)] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array.reshape(-1))

    def __len__(self) -> int:
        return self.array.size
