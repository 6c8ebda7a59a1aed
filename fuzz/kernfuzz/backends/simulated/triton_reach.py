"""All that a Triton kernel's source can reach, as text for a cache key.

Triton's own key misses a constant of another module, a dtype in a global, a helper's default, an alias of a
builtin, and what a constexpr argument holds. With that key, an edit to one would leave the old kernel
running. Naming too much here only costs a compilation.
"""

import ast
import dataclasses
import enum
import functools
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from kernfuzz.backends.code_objects import names_in, nested
from kernfuzz.backends.simulated.triton_probes import REMEMBERED_KERNELS

# Their names say what they are.
_LIBRARIES = sys.stdlib_module_names | {"triton", "torch", "numpy"}
_VALUES = (type(None), numbers.Number, str, bytes, enum.Enum, tl.dtype)
# Where the wrappers that a class or a constexpr puts around a thing keep it.
_WRAPPED = {tl.constexpr: "value", staticmethod: "__func__", classmethod: "__func__", property: "fget"}


def _in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _words_of(code: CodeType) -> set[str]:
    return names_in(code) | {
        word for each in nested(code) for word in each.co_consts if isinstance(word, str)
    }


def _words_in(tree: ast.AST) -> set[str]:
    """Names, attributes and strings, the last for `getattr`."""
    fields = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "value"))
    return {each for each in fields if isinstance(each, str)}


class _Walk:
    """One function may hand an object to another, so any function's words may name its attributes."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._words: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}
        # The attributes of each module, class and instance that no word has named yet.
        self._unread: list[dict[str, Any]] = []

    def text(self, things: Iterable[Any]) -> str:
        waiting = list(things)
        while waiting:
            while waiting:
                waiting.extend(self._parts(waiting.pop()))
            for place, space in enumerate(self._unread):
                waiting += [(place, name, space.pop(name)) for name in sorted(self._words & space.keys())]
        return "\n".join(self._lines)

    def _parts(self, thing: Any) -> Iterator[Any]:
        """Notes what the thing is, and gives what it holds."""
        if isinstance(thing, _VALUES):
            self._lines.append(repr(thing))
            yield from [thing.value] if isinstance(thing, enum.Enum) else ()
        elif id(thing) in self._seen:
            self._lines.append(f"#{self._seen[id(thing)][0]}")
        else:
            self._seen[id(thing)] = (len(self._seen), thing)
            self._lines.append(type(thing).__qualname__)
            yield from self._contents(thing)

    def _contents(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, JITCallable | FunctionType | BuiltinFunctionType | type | ModuleType):
            home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
            yield f"{home}.{getattr(thing, '__qualname__', '')}"
            if _in_library(home):
                return
        if isinstance(thing, JITCallable):
            yield thing.src
            yield from self._named(thing.fn, _words_in(thing.parse()))
        elif isinstance(thing, FunctionType):
            yield thing.__code__
            yield from self._named(thing, _words_of(thing.__code__))
        elif isinstance(thing, CodeType):
            yield thing.co_code, thing.co_names, thing.co_consts
        elif isinstance(thing, functools.partial):
            yield thing.func, thing.args, thing.keywords
        elif type(thing) in _WRAPPED:
            yield getattr(thing, _WRAPPED[type(thing)])
        else:
            yield from self._of_data(thing)

    def _named(self, function: FunctionType, words: set[str]) -> Iterator[Any]:
        self._words |= words
        space, own = function.__globals__, set(function.__code__.co_varnames)
        yield [(name, space[name]) for name in sorted((words - own) & space.keys())]
        yield [cell.cell_contents for cell in function.__closure__ or ()]
        yield function.__defaults__, function.__kwdefaults__

    def _of_data(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, tuple | list):
            yield len(thing)
            yield from thing
        elif isinstance(thing, Mapping):
            yield list(thing.items())
        elif isinstance(thing, set | frozenset):
            yield sorted(map(repr, thing))
        elif dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            yield [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        yield from thing.__bases__ if isinstance(thing, type) else [type(thing)]
        self._unread.append(dict(getattr(thing, "__dict__", {})))


@functools.lru_cache(maxsize=REMEMBERED_KERNELS)
def _of_kernel(kernel: Any) -> str:
    return _Walk().text([kernel])


def reached_by(kernel: Any, constants: Iterable[Any]) -> str:
    """With these constexpr arguments. It has no addresses, and so is the same in every process."""
    objects = [each for each in constants if not isinstance(each, _VALUES) or isinstance(each, enum.Enum)]
    return _Walk().text([kernel, *objects]) if objects else _of_kernel(kernel)
