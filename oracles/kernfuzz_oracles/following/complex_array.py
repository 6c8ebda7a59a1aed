"""The array that a truth sees in place of a complex ndarray. The graph has only its two real parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from . import shapes
from .operands import lift
from .refusal import unfollowable
from .tracked import FUNCTIONS, follows, is_complex, track


class Complex(NDArrayOperatorsMixin):
    dtype = np.dtype(complex)

    def __init__(self, real: Any, imag: Any) -> None:
        shape = np.broadcast_shapes(np.shape(real), np.shape(imag))
        self.real, self.imag = (
            part if part.shape == shape else np.broadcast_to(part, shape).copy()
            for part in (track(each).astype(float, copy=False) for each in (real, imag))
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__":
            raise unfollowable(f"np.{ufunc.__name__}.{method} of complex values")
        return FUNCTIONS[method](ufunc, *operands, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _function(function, arguments, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.real) + 1j * np.asarray(self.imag), dtype)

    def __getattr__(self, name: str) -> Any:
        """An attribute or a method that treats the two parts alike."""
        if name in ("shape", "ndim", "size"):
            return getattr(self.real, name)
        if name in ("T", "mT"):
            return Complex(getattr(self.real, name), getattr(self.imag, name))
        if name in _LINEAR_METHODS:
            return lambda *arguments, **options: Complex(
                *(getattr(part, name)(*arguments, **options) for part in (self.real, self.imag))
            )
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise unfollowable(f"the attribute .{name} of a complex array")
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __getitem__(self, index: Any) -> Complex:
        return Complex(self.real[index], self.imag[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        value = as_complex(value).copy()
        self.real[index], self.imag[index] = value.real, value.imag

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Complex]:
        return (self[index] for index in range(len(self)))

    def conj(self) -> Complex:
        return Complex(self.real.copy(), -self.imag)

    conjugate = conj

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self.copy() if np.dtype(dtype).kind == "c" else self.real.astype(dtype)

    def view(self, dtype: Any) -> Any:
        """The parts in turn along the last axis. Unlike numpy's it is a copy."""
        if np.dtype(dtype).kind != "f":
            raise unfollowable(f"a view of a complex array as {np.dtype(dtype)}")
        return np.stack([self.real, self.imag], -1).reshape(*self.shape[:-1], 2 * self.shape[-1])


_LINEAR_METHODS = (
    *("reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "copy", "repeat", "take"),
    *("diagonal", "sum", "mean", "cumsum", "trace"),
)


def _parts(thing: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. One that is known to be zero is None, and so costs no rounding."""
    if not is_complex(thing):
        return thing, None
    if isinstance(thing, list | tuple):
        thing = np.stack([*map(as_complex, thing)])
    return None if isinstance(thing, complex) and not thing.real else thing.real, thing.imag


@follows(complex)
def as_complex(thing: Any, imag: Any = None) -> Complex:
    if imag is not None:
        return Complex(thing, imag)
    return thing if isinstance(thing, Complex) else _joined(*_parts(thing))


def _joined(real: Any, imag: Any) -> Complex:
    return Complex(*(0.0 if part is None else part for part in (real, imag)))


def _plus(x: Any, y: Any) -> Any:
    return track(y).copy() if x is None and y is not None else x if y is None else x + y


def _minus(x: Any, y: Any) -> Any:
    return x if y is None else -y if x is None else x - y


def _product(multiply: Callable[[Any, Any], Any], x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _parts(x), _parts(y)

    def times(left: Any, right: Any) -> Any:
        if multiply is np.multiply and left is not None and type(right) is float and right == 1:
            return track(left).copy()
        return None if left is None or right is None else multiply(track(left), right)

    return _joined(_minus(times(a, c), times(b, d)), _plus(times(a, d), times(b, c)))


def _sum(combine: Callable[[Any, Any], Any], x: Any, y: Any) -> Complex:
    return _joined(*map(combine, _parts(x), _parts(y))).copy()


def _quotient(x: Any, y: Any) -> Complex:
    if not is_complex(y):
        return Complex(as_complex(x).real / y, as_complex(x).imag / y)
    y = as_complex(y)
    return _quotient(x * y.conj(), np.square(y.real) + np.square(y.imag))


def _exp(z: Complex) -> Complex:
    turn = Complex(np.cos(z.imag), np.sin(z.imag))
    real = lift(z.real)
    return turn if real.constant and not real.value.any() else turn * np.exp(z.real)


def _power(z: Any, exponent: Any) -> Any:
    if type(exponent) is int and 1 <= exponent <= 4:
        return functools.reduce(np.multiply, [z] * exponent)
    return np.exp(np.log(as_complex(z)) * exponent)


def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(as_complex(z).imag, as_complex(z).real)
    return np.rad2deg(angle) if deg else angle


def _einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    """It is linear in each operand, so the first complex one is taken apart."""
    at = next((index for index, operand in enumerate(operands) if is_complex(operand)), None)
    if at is None:
        return np.einsum(subscripts, *map(track, operands), **options)
    real, imag = (
        _einsum(subscripts, *operands[:at], part, *operands[at + 1 :], **options)
        for part in (as_complex(operands[at]).real, as_complex(operands[at]).imag)
    )
    return real + imag * 1j


OF_COMPLEX: dict[Any, Callable[..., Any]] = {
    np.add: functools.partial(_sum, _plus),
    np.subtract: functools.partial(_sum, _minus),
    np.divide: _quotient,
    np.power: _power,
    np.negative: lambda z: Complex(-z.real, -z.imag),
    np.positive: lambda z: z.copy(),
    np.conjugate: Complex.conj,
    np.square: lambda z: z * z,
    np.reciprocal: lambda z: 1 / z,
    np.absolute: lambda z: np.hypot(z.real, z.imag),
    np.exp: _exp,
    np.log: lambda z: Complex(np.log(abs(z)), _angle(z)),
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.angle: _angle,
    np.einsum: _einsum,
    np.iscomplexobj: lambda x: True,
    np.isrealobj: lambda x: False,
    np.ones_like: lambda a: as_complex(np.ones_like(a.real)),
    np.where: lambda condition, x, y: Complex(
        np.where(condition, as_complex(x).real, as_complex(y).real),
        np.where(condition, as_complex(x).imag, as_complex(y).imag),
    ),
    **{
        asking: lambda a, *rest, asking=asking: asking(a.real, *rest)
        for asking in (np.shape, np.ndim, np.size)
    },
    **{
        product: lambda x, y, *rest, product=product, **options: _product(
            (lambda left, right: product(left, right, *rest, **options)) if rest or options else product, x, y
        )
        for product in (np.multiply, np.matmul, np.dot, np.tensordot, np.outer, np.kron, np.convolve)
    },
}
FUNCTIONS[np.angle] = _angle

# Functions that are linear in their first argument, and take no other array.
_LINEAR = frozenset(
    {*shapes.MOVES, np.reshape, np.ravel, np.copy, np.take, np.take_along_axis, np.pad, np.zeros_like}
    | {np.empty_like, np.sum, np.mean, np.cumsum, np.diff, np.trace}
)


@follows("complex")
def _ufunc(ufunc: Any, *operands: Any) -> Any:
    if ufunc not in OF_COMPLEX:
        raise unfollowable(f"the function {ufunc.__name__} of complex values")
    return OF_COMPLEX[ufunc](*operands)


@follows("complex function")
def _function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if function in OF_COMPLEX:
        return OF_COMPLEX[function](*arguments, **options)
    if function not in _LINEAR or "constant_values" in options or "out" in options:
        raise unfollowable(f"np.{function.__name__} of complex values")
    first, rest = arguments[0], arguments[1:]
    joins = isinstance(first, list | tuple)
    arrays = [*map(as_complex, first)] if joins else [as_complex(first)]
    real, imag = (
        function(parts if joins else parts[0], *rest, **options)
        for parts in ([z.real for z in arrays], [z.imag for z in arrays])
    )
    return type(real)(map(Complex, real, imag)) if isinstance(real, list | tuple) else Complex(real, imag)
