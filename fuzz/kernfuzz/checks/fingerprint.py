"""A hash of values and of all the code that a function can reach. What it cannot vouch for, it refuses."""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from kernfuzz.backends.code_objects import names_in, nested
from kernfuzz.declare.op import Op
from kernfuzz_oracles import Format

# Libraries whose results depend only on their arguments and their version, but for the names below.
PURE = {"numpy", "ml_dtypes", "math", "itertools", "functools", "operator", "builtins"}
PURE |= {"kernfuzz", "kernfuzz_oracles"}
# Ways to reach a file, a random stream, or a name that the code does not spell out.
IMPURE = {"open", "input", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "random", "ctypeslib"}
IMPURE |= {"eval", "exec", "getattr", "globals", "vars", "attrgetter", "__import__", "__dict__"}
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, Format)


class Unhashable(Exception):
    """The result may depend on something that the hash would miss."""


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _imports(code: CodeType) -> bool:
    return any(step.opname == "IMPORT_NAME" for each in nested(code) for step in dis.get_instructions(each))


def _of_function(function: FunctionType) -> list[Any]:
    cells, space = [cell.cell_contents for cell in function.__closure__ or ()], function.__globals__
    # A function that a library has generated, as `kf.pair` does around a reference, has globals of its own.
    home = sys.modules.get(space.get("__name__", ""))
    if _package(space.get("__name__")) in PURE and getattr(home, "__dict__", None) is space:
        names, own = {function.__name__}, [space["__name__"], function.__code__.co_qualname]
    elif _imports(function.__code__):
        raise Unhashable
    else:
        names = names_in(function.__code__)
        used = {name: space[name] for name in sorted(names & space.keys())}
        own = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), used]
    if names & IMPURE:
        raise Unhashable
    return [*own, cells]


def _parts(thing: Any) -> list[Any]:
    """What determines a thing that is not a plain value."""
    if isinstance(thing, FunctionType):
        return _of_function(thing)
    if type(thing) in (tuple, list):
        return list(thing)
    if type(thing) is dict:
        return list(thing.items())
    if type(thing) in (set, frozenset):
        return sorted(map(fingerprint, thing))
    if isinstance(thing, CodeType):
        signature = [thing.co_argcount, thing.co_kwonlyargcount, thing.co_flags, thing.co_varnames]
        return [thing.co_code, thing.co_consts, thing.co_names, thing.co_exceptiontable, *signature]
    if isinstance(thing, Op):
        return [thing.truth.function]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, ModuleType):
        if _package(thing.__name__) in PURE and not IMPURE & set(thing.__name__.split(".")):
            return [thing.__name__]
    elif isinstance(thing, np.ufunc):
        if getattr(np, name := thing.__name__, None) is thing:
            return [name]
    elif isinstance(thing, type | BuiltinFunctionType | type(np.sum)):
        unbound = isinstance(getattr(thing, "__self__", None), ModuleType | None)
        if unbound and _package(thing.__module__) in PURE and thing.__name__ not in IMPURE:
            return [thing.__module__, thing.__name__]
    raise Unhashable


def _chunks(thing: Any, within: tuple[int, ...]) -> Iterator[Any]:
    yield f"\0{type(thing).__name__} ".encode()
    if type(thing) in _PLAIN:
        yield repr(thing).encode()
    elif type(thing) is np.ndarray or isinstance(thing, np.generic):
        if thing.dtype.hasobject:
            raise Unhashable
        yield f"{thing.dtype} {thing.shape}".encode()
        yield np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
    elif id(thing) in within:  # recursion
        yield str(within.index(id(thing))).encode()
    else:
        parts = _parts(thing)
        yield str(len(parts)).encode()
        for part in parts:
            yield from _chunks(part, (*within, id(thing)))


def fingerprint(thing: Any) -> str:
    """Comments and line numbers do not count. Raises Unhashable."""
    digest = hashlib.sha256()
    try:
        for chunk in _chunks(thing, ()):
            digest.update(chunk)
    except (RecursionError, ValueError):  # ValueError: a closure's variable that is not yet set
        raise Unhashable from None
    return digest.hexdigest()
