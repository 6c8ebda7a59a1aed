"""An inert stand-in for kernfuzz. Declarations only keep their functions."""

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

TARGETS: dict[str, Any] = {}


def skip(reason: str) -> None:
    print(f"the kernel declines this case: {reason}")
    sys.exit(0)


def assume(condition: Any) -> None:
    if not np.all(condition):
        skip("an assumption does not hold")


def unspecified(value: Any, where: Any = True) -> Any:
    return value


def opaque(fn: Any, **tolerances: float) -> Any:
    return fn


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[float])(x)


def cast(x: Any, dtype: Any) -> Any:
    import ml_dtypes

    return np.asarray(x).astype(getattr(ml_dtypes, str(dtype), dtype)).astype(np.float64)


def any_winner(table: Any, rows: Any, updates: Any, elementwise: bool = False) -> Any:
    result = np.array(table)
    result[rows] = updates
    return result


class DeclarationError(Exception):
    pass


class Inert:
    """A dim, an input or an option. Whatever is done with it gives it back."""

    def _same(self, /, *args: Any, **options: Any) -> Any:
        return self

    __call__ = __getattr__ = __add__ = __radd__ = __sub__ = __rsub__ = _same
    __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _same


def _kept(function: Any) -> Any:
    return function.kernel if isinstance(function, Declared) else SimpleNamespace(function=function)


class Declared:
    """An op or a target."""

    def __init__(self, function: Any, op: Any, options: dict[str, Any], name: Any = None) -> None:
        self.name = name or getattr(function, "name", None) or getattr(function, "__name__", "")
        self.kernel = self.truth = _kept(function)
        self.op, self.inputs, self.checks, self.relations = op, options, list[Any](), list[Any]()
        self.setup, self.baseline = _kept(options.get("setup")), _kept(options.get("baseline"))

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.kernel.function(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return __getattr__(name)

    def check(self, function: Any) -> Any:
        self.checks.append(_kept(function))
        return function

    def relation(self, function: Any) -> Any:
        self.relations.append(_kept(function))
        return function

    def backward(self, function: Any) -> Any:
        self.declared_backward = _kept(function)
        return function

    def vjp(self, function: Any) -> Any:
        return function


def op(**inputs: Any) -> Any:
    return lambda function: Declared(function, None, inputs)


def target(op: Any, **options: Any) -> Any:
    def declare(function: Any) -> Any:
        declared = Declared(function, op, options, options.get("name"))
        TARGETS[declared.name] = declared
        return declared

    return declare


def pair(kernel: Any, reference: Any, **options: Any) -> Any:
    named = getattr(kernel, "func", kernel)
    named = named.__self__ if isinstance(getattr(named, "__self__", None), type) else named
    name = options.get("name") or getattr(named, "__name__", type(named).__name__)
    declared = target(Declared(reference, None, {}), **options | {"name": name})(kernel)
    declared.paired = SimpleNamespace(kernel=declared.kernel)
    return declared


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return Inert()
