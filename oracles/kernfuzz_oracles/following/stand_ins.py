"""What a truth gets in place of the names that numpy's protocols do not reach: np.zeros, float, math.exp.

Each behaves as the original when no truth is running on the thread.
"""

from __future__ import annotations

import builtins
import functools
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..formats import is_float
from ..graph.node import CURRENT, current
from ..primitives.leaves import constant
from . import elementwise, factorising, reductions, shapes, solving
from .operands import has_cell, lift, lift_float
from .refusal import is_library
from .tracked import Tracked, call, is_complex, track, wrap

Function = Callable[..., Any]


def _instead(original: Function, replacement: Function) -> Function:
    @functools.wraps(original, updated=())
    def stand_in(*arguments: Any, **options: Any) -> Any:
        graph = CURRENT.graph
        return (original if graph is None or graph.plain else replacement)(*arguments, **options)

    return stand_in


def _if_tracked(original: Function, replacement: Function) -> Function:
    def choose(*arguments: Any, **options: Any) -> Any:
        return (replacement if has_cell([arguments, [*options.values()]]) else original)(
            *arguments, **options
        )

    return _instead(original, choose)


def _writable(result: Any) -> Any:
    """A float array that the truth made can be written to, so must be able to hold radii."""
    if type(result) is not np.ndarray or not (is_float(result.dtype) or result.dtype.kind == "c"):
        return result
    return track(result) if result.dtype.kind == "c" else Tracked(constant(result))


def _constructor(original: Function) -> Function:
    return lambda *arguments, **options: _writable(original(*arguments, **options))


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    if has_cell(fill_value):
        return shapes.filled(shape, fill_value, dtype)
    return _writable(np.full(shape, fill_value, _widened(dtype), order))


def _widened(dtype: Any) -> Any:
    """float32 would lower the truth's own precision."""
    return np.float64 if dtype is not None and np.dtype(dtype) == np.float32 else dtype


def _array(original: Function, *, copies: bool) -> Function:
    def make(source: Any, dtype: Any = None, *arguments: Any, **options: Any) -> Any:
        if is_complex(source) and not isinstance(source, np.ndarray | complex):
            return track(source).copy() if copies else track(source)
        if not has_cell(source):
            plain = original(source, dtype, *arguments, **options)
            # A number, or an array that is only passed through, keeps its bits for the truth to look at.
            if plain is source or plain.ndim == 0:
                return plain
            return _writable(
                plain if _widened(dtype) is dtype else original(source, np.float64, *arguments, **options)
            )
        result = source if isinstance(source, Tracked) else wrap(lift(source))
        result = result if dtype is None else result.astype(dtype, copy=False)
        result = result.reshape((1,) * (options.get("ndmin", 0) - result.ndim) + result.shape)
        return result.copy() if options.get("copy", copies) else result

    return make


def _of_angles(ufunc: np.ufunc) -> Function:
    return lambda x, *rest, **options: ufunc(
        track(x) if np.ndim(x) or np.isrealobj(x) else x, *rest, **options
    )


def _exp(x: Any, *rest: Any, **options: Any) -> Any:
    """exp(1j · angles) is a table of sines, even where the angles are plain."""
    return np.exp(track(x) if type(x) is not Tracked and is_complex(x) else x, *rest, **options)


def _as_strided(x: Tracked, shape: Any = None, strides: Any = None, **options: Any) -> Tracked:
    """A gather, which unlike the original cannot read beyond the array."""
    shape, strides = x.shape if shape is None else shape, x.strides if strides is None else strides
    offsets = zip(np.indices(shape, sparse=True), strides, strict=True)
    return x.reshape(-1)[sum(index * (stride // x.itemsize) for index, stride in offsets)]


def _cached_for_one_call(cached: Any) -> Function:
    """A cache would hand one case's radii to the next, or a tracked array to the kernel."""

    def call_afresh(*arguments: Any, **options: Any) -> Any:
        caches = current().caches
        if id(cached) not in caches:
            caches[id(cached)] = functools.cache(cached.__wrapped__)
        return caches[id(cached)](*arguments, **options)

    return _instead(cached, call_afresh)


class _Named:
    """A function under the name of the step that it is."""

    def __init__(self, name: str, function: Function) -> None:
        self.__name__, self._function = name, function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def _vectorized(function: Function) -> Function:
    def loop(*arguments: Any) -> Any:
        if function in _MATH_STAND_INS:
            return function(*arguments)
        arrays = np.broadcast_arrays(*arguments)
        results = [function(*(array[index] for array in arrays)) for index in np.ndindex(arrays[0].shape)]
        return Tracked(lift_float(results)).reshape(arrays[0].shape)

    return loop


def _vectorize(vectorized: np.vectorize) -> Function:
    return _if_tracked(vectorized, _vectorized(_BY_IDENTITY.get(id(vectorized.pyfunc), vectorized.pyfunc)))


def _frompyfunc(function: Function, *counts: int) -> Function:
    return _if_tracked(np.frompyfunc(function, *counts), _vectorized(function))


def _choosing(original: Function, ufunc: np.ufunc) -> Function:
    """The built-in max and min, which would otherwise branch on a comparison that may be uncertain."""

    def choose(*arguments: Any, **options: Any) -> Any:
        if options or len(arguments) == 0:
            return original(*arguments, **options)
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        numbers = all(isinstance(item, Tracked | int | float | np.number) for item in items)
        return functools.reduce(ufunc, items) if numbers and has_cell(items) else original(items)

    return _instead(original, choose)


class _TypeStandIn(type):
    """A float type, or ndarray, that takes tracked arrays too and is still good as a dtype."""

    original: Any

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and has_cell(arguments[0]):
            return track(arguments[0]).astype(cls.original)
        return cls.original(*arguments, **options)

    def __instancecheck__(cls, thing: Any) -> bool:
        if isinstance(thing, Tracked):
            return bool(thing.shape) if cls.original is np.ndarray else not thing.shape
        return isinstance(thing, cls.original)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.original)

    def __eq__(cls, other: object) -> bool:
        return bool(other is cls or cls.original == other)

    def __hash__(cls) -> int:
        return hash(cls.original)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls.original[parameters]

    def __getattr__(cls, name: str) -> Any:
        if name in ("dtype", "__numpy_dtype__") and cls.original is not np.ndarray:
            return np.dtype(cls.original)
        return getattr(cls.original, name)


def _type(original: type) -> type:
    return _TypeStandIn(original.__name__, (), {"original": original})


class _ModuleStandIn(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        original = getattr(self._module, name)
        replacement = stand_in_for(original) or original
        setattr(self, name, replacement)
        return replacement


def _math_step(original: Function, name: str) -> Function:
    step = _Named(name, getattr(np, name, None) or np.vectorize(original, otypes=[float]))
    follow = functools.partial(call, step)
    return _instead(original, follow) if name in elementwise.OF_ANGLES else _if_tracked(original, follow)


_MATH_STEPS = {
    **{name: name for name in elementwise.STEPS if hasattr(math, name)},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "pow": "power",
}
# These give Python ints, or mean something else in math.
for _name in ("floor", "ceil", "trunc", "remainder"):
    del _MATH_STEPS[_name]

_MATH = {getattr(math, name): _math_step(getattr(math, name), step) for name, step in _MATH_STEPS.items()}
_MATH[math.log] = _if_tracked(math.log, lambda x, base=None: np.log(x) / np.log(base) if base else np.log(x))
_MATH_STAND_INS = set(_MATH.values())

_STAND_INS: dict[Any, Any] = {
    **_MATH,
    math.fsum: _instead(math.fsum, lambda terms: np.sum(track([*terms] or 0.0))),
    **{
        original: _instead(original, _constructor(original))
        for original in (
            np.zeros,
            np.ones,
            np.eye,
            np.identity,
            np.zeros_like,
            np.ones_like,
            np.full_like,
            np.copy,
        )
    },
    np.empty: _instead(np.empty, _constructor(np.zeros)),
    np.empty_like: _instead(np.empty_like, _constructor(np.zeros_like)),
    np.full: _instead(np.full, _full),
    np.where: _instead(np.where, lambda condition, *rest: _writable(np.where(condition, *rest))),
    np.array: _instead(np.array, _array(np.array, copies=True)),
    **{
        original: _instead(original, _array(original, copies=False))
        for original in (np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray)
    },
    np.fromiter: _instead(
        np.fromiter, lambda items, dtype, count=-1: _array(np.array, copies=True)([*items], dtype)
    ),
    **{ufunc: _instead(ufunc, _of_angles(ufunc)) for ufunc in (np.sin, np.cos, np.tan)},
    np.exp: _instead(np.exp, _exp),
    as_strided: _if_tracked(as_strided, _as_strided),
    np.vectorize: _instead(np.vectorize, lambda *rest, **options: _vectorize(np.vectorize(*rest, **options))),
    np.frompyfunc: _instead(np.frompyfunc, _frompyfunc),
    **{original: _type(original) for original in (float, np.float64, np.float32, np.float16, np.ndarray)},
    builtins.max: _choosing(builtins.max, np.maximum),
    builtins.min: _choosing(builtins.min, np.minimum),
}
_BY_IDENTITY = {id(original): stand_in for original, stand_in in _STAND_INS.items()}

BUILTINS = {name: _STAND_INS[getattr(builtins, name)] for name in ("float", "max", "min")}

MODULES = frozenset(
    {"numpy", "numpy.lib", "numpy.lib.stride_tricks", "math", "scipy", "scipy.special", "scipy.linalg"}
)
_SCIPY_FUNCTIONS = {
    function.__name__: function
    for function in (
        *(reductions.softmax, reductions.log_softmax, reductions.logsumexp),
        *(solving.solve_triangular, solving.solve, solving.inv),
        *(factorising.cholesky, factorising.cho_factor, factorising.cho_solve, factorising.det),
    )
}


def _taking_lists(function: Function) -> Function:
    """numpy does not look inside a list for arrays that override it."""

    def stand_in(*arguments: Any, **options: Any) -> Any:
        if arguments and type(arguments[0]) is list and has_cell(arguments[0]):
            arguments = (track(arguments[0]), *arguments[1:])
        return function(*arguments, **options)

    return functools.wraps(function, updated=())(stand_in)


for _function in (
    np.sum,
    np.mean,
    np.max,
    np.min,
    np.amax,
    np.amin,
    np.prod,
    np.var,
    np.std,
    np.cumsum,
    np.argmax,
    np.argmin,
    np.median,
    np.reshape,
):
    _BY_IDENTITY[id(_function)] = _taking_lists(_function)


def stand_in_for(thing: Any) -> Any:
    """What a truth should see in place of this value, or None."""
    if id(thing) in _BY_IDENTITY:
        return _BY_IDENTITY[id(thing)]
    if type(thing) is ModuleType and thing.__name__ in MODULES:
        return _module(thing.__name__)
    if type(thing) is type(_module) and not is_library(thing.__module__):
        return _cached_for_one_call(thing)
    if type(thing) is np.vectorize:
        return _vectorize(thing)
    if type(thing) is type(_instead) and str(thing.__module__).startswith(("scipy.special", "scipy.linalg")):
        followed = _SCIPY_FUNCTIONS.get(thing.__name__)
        return followed and _if_tracked(thing, followed)
    return None


@functools.cache
def _module(name: str) -> ModuleType:
    return _ModuleStandIn(sys.modules[name])
