"""Triton's front end, made to note which statements it compiles and to put a probe at each run-time fork.

The lines of optimised TTIR cannot say what ran: ops are folded, shared, hoisted and dropped, and an `if` may
become a select. A probe stands beside a condition and not inside its bodies, so all that still happens.
"""

import ast
import contextlib
import functools
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import attrs
import triton.language as tl
from triton.compiler import code_generator
from triton.runtime.jit import JITFunction

from kernfuzz.backends.simulated.coverage import SourceMap, Stretch
from kernfuzz.backends.simulated.outline import Outlined, outlined
from kernfuzz.data.trace import Outline
from kernfuzz.simulator.probes import PROBE

T = TypeVar("T")
# Their jit functions are not the user's.
LIBRARIES = ("triton", "torch")
REMEMBERED_KERNELS = 256
_NUMBERS = (tl.float16, tl.bfloat16, tl.float32, tl.float64)
_LOCK = threading.RLock()


@attrs.define
class _Compilation:
    source_map: SourceMap = attrs.field(factory=SourceMap)
    stretch: Stretch = attrs.field(factory=Stretch)  # the one being compiled
    # A builtin such as tl.reduce compiles a function of single elements, which must stay free of effects.
    # It gets no probes, so all that is compiled of it counts as run.
    in_builtin: bool = False


_compilations: list[_Compilation] = []


def _is_own(function: Any) -> bool:
    return isinstance(function, JITFunction) and str(function.__module__).partition(".")[0] not in LIBRARIES


def _outlined(function: Any, node: ast.FunctionDef) -> Outlined:
    decorators = next((n for n, line in enumerate(function.raw_src) if line.lstrip().startswith("def ")), 0)
    line = function.starting_line_number + decorators
    return outlined(node, function.src, function.fn.__code__.co_filename, line)


def _named(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and isinstance(module := _named(node.value, scope), ModuleType):
        return vars(module).get(node.attr)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


@functools.lru_cache(maxsize=REMEMBERED_KERNELS)
def _outline_and_calls(function: Any, source: str) -> tuple[Outline, list[ast.expr]]:
    """The source is in the key because a library may rewrite a kernel."""
    node = function.parse().body[0]
    calls = [each.func for each in ast.walk(node) if isinstance(each, ast.Call)]
    return _outlined(function, node).outline, calls


def _add_outlines(source_map: SourceMap, function: Any) -> None:
    """With the helpers that it names, which are not compiled if only an uncompiled branch calls them."""
    outline, calls = _outline_and_calls(function, function.src)
    if outline.key not in source_map.outlines:
        source_map.outlines[outline.key], scope = outline, function.get_capture_scope()
        for called in calls:
            if _is_own(helper := _named(called, scope)):
                _add_outlines(source_map, helper)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**64


def _is_scalar(value: Any) -> bool:
    return (
        isinstance(value, tl.tensor)
        and not value.type.is_block()
        and (value.dtype.is_int() or value.dtype in _NUMBERS)
    )


def _start_of(fork: ast.AST) -> ast.expr | None:
    """A range's start, if it is given. It is the left side of that loop's comparison."""
    match fork:
        case ast.For(iter=ast.Call(args=[start, _, *_])):
            return start
    return None


class _Generator(code_generator.CodeGenerator):
    """Triton makes one for each specialisation of each function."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._compilation = _compilations[-1]
        self._bits: dict[ast.AST, int] = {}  # by statement
        self._tests: dict[ast.AST, int] = {}  # the number of the fork
        self._loops: dict[int, int] = {}  # likewise, by the id of the body
        self._entered: set[int] = set()  # the bodies of the loops being unrolled that have had a round
        self._arms: dict[int, Stretch] = {}  # by the id of a body, or of one side of a conditional expression
        self._lefts: dict[ast.AST, Any] = {}  # the value that each last had
        self._rights: dict[ast.AST, int] = {}  # the number of the comparison

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        compilation, start = self._compilation, Stretch()
        compilation.source_map.functions[self.function_name] = start
        if _is_own(self.jit_fn):
            _add_outlines(compilation.source_map, self.jit_fn)
            own = self._own = _outlined(self.jit_fn, node)
            self._bits = {statement: 1 << bit for bit, statement in enumerate(own.statements)}
            for number, fork in enumerate(own.forks):
                if isinstance(fork, ast.If | ast.IfExp):
                    self._tests[fork.test] = number
                else:
                    self._loops[id(fork.body)] = number
            for number, (left, right) in enumerate(own.comparisons):
                self._lefts[left], self._rights[right] = None, number
        with self._within(start):
            super().visit_FunctionDef(node)

    def visit_For(self, node: ast.For) -> None:
        self._entered.discard(id(node.body))
        super().visit_For(node)

    def visit_compound_statement(self, body: Any) -> None:
        fork = self._loops.get(id(body))
        with self._within(self._arms.get(id(body)) if fork is None else self._round(fork, body)):
            super().visit_compound_statement(body)

    def _round(self, fork: int, body: Any) -> Stretch:
        """A loop's body, at its start."""
        node, outline, first = self._own.forks[fork], self._own.outline, self._compilation.stretch
        if not (self.scf_stack and self.scf_stack[-1].body is body):  # it is unrolled
            later = first if id(body) in self._entered else Stretch()
            self._entered.add(id(body))
        elif self._compilation.in_builtin or not isinstance(node, ast.For):
            first = later = self._probed_place()
        else:
            counter, start = self.lscope[ast.unparse(node.target)], _start_of(node)
            start = self.semantic.to_tensor(_unwrapped(self._lefts[start]) if start else 0)
            is_later = self.semantic.not_equal(counter, self.semantic.cast(start, counter.dtype))
            first, later = Stretch(), Stretch()
            self._compilation.source_map.follows[self._probe(is_later.handle)] = (first, later)
        self._mark(first, outline.bit(fork, True))
        self._mark(later, outline.bit(fork, False))
        return first

    def visit(self, node: ast.AST | None) -> Any:
        if node is None or not self._bits:
            return super().visit(node)
        if node in self._bits:
            self._mark(self._compilation.stretch, self._bits[node])
        if arm := self._arms.get(id(node)):
            with self._within(arm):
                value = super().visit(node)
        else:
            value = super().visit(node)
        if node in self._lefts:
            self._lefts[node] = value
        if node in self._rights:
            self._compared(self._rights[node], _unwrapped(value))
        if node in self._tests:
            self._forked(self._tests[node], _unwrapped(value))
        if isinstance(node, ast.If | ast.For) and any(
            isinstance(each, ast.Return) for each in ast.walk(node)
        ):
            self._compilation.stretch = self._probed_place()
        return value

    def call_Function(self, node: ast.AST, function: Any, *arguments: Any) -> Any:
        compilation, before = self._compilation, self._compilation.in_builtin
        compilation.in_builtin |= bool(tl.core.is_builtin(function))
        try:
            return super().call_Function(node, function, *arguments)
        finally:
            compilation.in_builtin = before

    @contextlib.contextmanager
    def _within(self, stretch: Stretch | None) -> Iterator[None]:
        outer = self._compilation.stretch
        self._compilation.stretch = stretch or outer
        yield
        if stretch:
            self._compilation.stretch = outer

    def _mark(self, stretch: Stretch, bits: int) -> None:
        key = self._own.outline.key
        stretch.ran[key] = stretch.ran.get(key, 0) | bits

    def _probe(self, *handles: Any) -> int:
        source_map = self._compilation.source_map
        number = len(source_map.follows) + len(source_map.reads)
        self.builder.create_print(f"{PROBE}{number}", False, list(handles), [0] * len(handles))
        return number

    def _probed_place(self) -> Stretch:
        if self._compilation.in_builtin:
            return self._compilation.stretch
        stretch = Stretch()
        self._compilation.source_map.follows[self._probe()] = (Stretch(), stretch)
        return stretch

    def _forked(self, fork: int, condition: Any) -> None:
        node, outline, here = self._own.forks[fork], self._own.outline, self._compilation.stretch
        for body in (node.orelse, node.body):  # it may have been compiled before, in an unrolled loop
            self._arms.pop(id(body), None)
        if not isinstance(condition, tl.tensor):
            self._mark(here, outline.bit(fork, bool(condition)))
        elif self._compilation.in_builtin:
            self._mark(here, outline.bit(fork, False) | outline.bit(fork, True))
        else:
            number, arms = (
                self._probe(condition.to(tl.int1, _semantic=self.semantic).handle),
                (Stretch(), Stretch()),
            )
            self._compilation.source_map.follows[number] = arms
            for way, body in ((False, node.orelse), (True, node.body)):
                self._arms[id(body)] = arms[way]
                self._mark(arms[way], outline.bit(fork, way))

    def _compared(self, number: int, right: Any) -> None:
        compilation, key = self._compilation, self._own.outline.key
        sides = (_unwrapped(self._lefts[self._own.comparisons[number][0]]), right)
        if all(map(_is_constant, sides)):
            compilation.stretch.constants.append((key, number, (float(sides[0]), float(sides[1]))))
        elif all(_is_constant(side) or _is_scalar(side) for side in sides) and not compilation.in_builtin:
            handles = [
                side.to(tl.float64, _semantic=self.semantic).handle
                if _is_scalar(side)
                else self.builder.get_fp64(float(side))
                for side in sides
            ]
            compilation.source_map.reads[self._probe(*handles)] = (key, number)


@contextlib.contextmanager
def _probing() -> Iterator[SourceMap]:
    compilation = _Compilation()

    def mangle_call(*arguments: Any, **keywords: Any) -> str:
        """Only here is the specialisation named when a call finds it already compiled."""
        compilation.stretch.calls.append(name := mangle(*arguments, **keywords))
        return str(name)

    with _LOCK:
        generator, mangle = code_generator.CodeGenerator, code_generator.mangle_fn
        code_generator.CodeGenerator, code_generator.mangle_fn = _Generator, mangle_call
        _compilations.append(compilation)
        try:
            yield compilation.source_map
        finally:
            _compilations.pop()
            code_generator.CodeGenerator, code_generator.mangle_fn = generator, mangle


def _unknown(kernel: Any) -> SourceMap:
    """For a kernel without probes. Any of it may run, so none may be said not to have."""
    source_map = SourceMap()
    if _is_own(kernel):
        _add_outlines(source_map, kernel)
    whole = {key: each.bit(len(each.forks), False) - 1 for key, each in source_map.outlines.items()}
    source_map.functions[""] = Stretch(whole)
    return source_map


@functools.cache
def _version() -> int:
    modules = (__name__, outlined.__module__, SourceMap.__module__, Outline.__module__)
    return zlib.crc32(b"".join(Path(str(sys.modules[name].__file__)).read_bytes() for name in modules))


@functools.lru_cache(maxsize=REMEMBERED_KERNELS)
def fingerprint(kernel: Any) -> str:
    """What Triton's cache key lacks: the files, the lines below the decorators, and this code."""
    places = [(outline.file, key) for key, outline in _unknown(kernel).outlines.items()]
    return repr((_version(), kernel.fn.__code__.co_filename, places))


def with_probes(kernel: Any, build: Callable[[], T]) -> tuple[T, SourceMap]:
    """`build` runs Triton's front end on the kernel. If it raises, that is never the doing of the probes."""
    with contextlib.suppress(Exception), _probing() as source_map:
        return build(), source_map
    return build(), _unknown(kernel)
