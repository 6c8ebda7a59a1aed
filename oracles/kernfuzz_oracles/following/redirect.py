"""Giving a truth, and the helpers that it reaches, the stand-ins for as long as it runs.

Only their own modules' names are rebound. numpy itself, and every other library, is left as it is.
"""

from __future__ import annotations

import builtins
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import attrs

from ..graph.node import CURRENT
from .refusal import is_library
from .stand_ins import BUILTINS, MODULES, stand_in_for

# Two threads must not rebind and restore the same names at once.
_LOCK = threading.RLock()

# A longer container is data, not a table of helper functions.
LARGEST_TABLE = 256

_ABSENT = object()


@attrs.define
class _Plan:
    # A namespace, a name in it, what it holds, and what the truth sees.
    names: list[tuple[dict[str, Any], str, Any, Any]] = attrs.Factory(list)
    cells: list[tuple[CellType, Any, Any]] = attrs.Factory(list)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _package(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "").partition(".")[0]


def _is_installed(function: FunctionType) -> bool:
    return not _package(function).startswith("kernfuzz") and "-packages" in function.__code__.co_filename


def _reachable(truth: Callable[..., Any]) -> Iterator[FunctionType]:
    """The functions that the truth may run, short of libraries and installed packages other than its own."""
    own: str | None = None
    seen: dict[Any, Any] = {}
    # Each value comes with the attribute names that its user mentions.
    waiting: list[tuple[Any, set[str]]] = [(truth, set())]
    while waiting:
        thing, names = waiting.pop()
        if isinstance(thing, ModuleType):
            space = {} if is_library(thing.__name__) else vars(thing)
            fresh = {(id(thing), name): space[name] for name in names & space.keys()}
            waiting += [(value, names) for key, value in fresh.items() if key not in seen]
            seen |= fresh
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            parts = _parts(thing)
            if isinstance(thing, FunctionType) and not is_library(thing.__globals__.get("__name__")):
                names = _names_in(thing.__code__)
                # The engine's declarations are on the way to other ops' truths, but are not truths.
                if _package(thing) != "kernfuzz":
                    own = own or _package(thing)
                    if _package(thing) == own or not _is_installed(thing):
                        yield thing
                        parts += [thing.__globals__[name] for name in names & thing.__globals__.keys()]
            waiting += [(part, names) for part in parts]


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        return [*map(_contents, thing.__closure__ or ()), *(thing.__defaults__ or ())]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, dict | list | tuple):
        return (
            [] if len(thing) > LARGEST_TABLE else list(thing.values() if isinstance(thing, dict) else thing)
        )
    if isinstance(thing, type):
        return [] if is_library(thing.__module__) else [*vars(thing).values(), *thing.__bases__]
    if is_library(type(thing).__module__):
        # Caches, static methods and np.vectorize hold a function.
        return [
            getattr(thing, name)
            for name in ("__wrapped__", "pyfunc")
            if callable(thing) and hasattr(thing, name)
        ]
    slots = [getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ())]
    return [type(thing), *filter(callable, [*getattr(thing, "__dict__", {}).values(), *slots])]


@functools.lru_cache(maxsize=256)
def _plan(truth: Callable[..., Any]) -> _Plan:
    plan = _Plan()
    spaces: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for function in _reachable(truth):
        spaces.setdefault(id(function.__globals__), (function.__globals__, set()))[1].update(
            _names_in(function.__code__)
        )
        for cell in function.__closure__ or ():
            replacement = stand_in_for(_contents(cell))
            if replacement is not None:
                plan.cells.append((cell, _contents(cell), replacement))
    for space, used in spaces.values():
        for name, value in list(space.items()):
            replacement = stand_in_for(value)
            if replacement is not None:
                plan.names.append((space, name, value, replacement))
        plan.names += [(space, name, _ABSENT, BUILTINS[name]) for name in used & BUILTINS.keys()]
    if any(used & MODULES - space.keys() for space, used in spaces.values()):
        original = builtins.__import__
        plan.names.append((vars(builtins), "__import__", original, _importer(original, set(spaces))))
    return plan


def _importer(original: Callable[..., Any], spaces: set[int]) -> Callable[..., Any]:
    """For a truth that imports numpy in its own body."""

    def redirected(name: str, globals: Any = None, *arguments: Any, **options: Any) -> Any:
        module = original(name, globals, *arguments, **options)
        return (id(globals) in spaces and CURRENT.graph is not None and stand_in_for(module)) or module

    return redirected


def call_redirected(truth: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    with _LOCK:
        make: Callable[[Any], _Plan] = _plan if isinstance(truth, Hashable) else _plan.__wrapped__
        plan = make(truth)
        names = [entry for entry in plan.names if entry[0].get(entry[1], _ABSENT) is entry[2]]
        cells = [entry for entry in plan.cells if _contents(entry[0]) is entry[1]]
        try:
            for space, name, _, replacement in names:
                space[name] = replacement
            for cell, _, replacement in cells:
                cell.cell_contents = replacement
            return truth(**inputs)
        finally:
            for space, name, original, _ in names:
                if original is _ABSENT:
                    space.pop(name, None)
                else:
                    space[name] = original
            for cell, original, _ in cells:
                cell.cell_contents = original
