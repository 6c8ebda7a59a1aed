"""The kernel's source as a slice: its function and the top-level statements that it needs."""

import ast
import copy
import functools
import importlib
import inspect
import symtable
import sys
import textwrap
from pathlib import Path
from typing import Any

from kernfuzz.backends import JOURNAL_VARIABLE
from kernfuzz.backends.cuda.kernel import CudaKernel
from kernfuzz.declare.arguments import Function
from kernfuzz.declare.op import Op
from kernfuzz.declare.target import Target
from kernfuzz.errors import HarnessError
from kernfuzz.pairing.pair import pair
from kernfuzz.repro import stand_in
from kernfuzz.repro.literals import quoted, value_source
from kernfuzz.repro.modules import (
    LAUNCHER,
    Module,
    file_of,
    is_carried,
    is_local,
    module_named,
    search_folders,
)

_VOCABULARY = ("skip", "assume", "unspecified", "opaque", "erf", "cast", "any_winner", "DeclarationError")
# How deep the user's own shorthands for `kf.target` may nest.
MAX_WRAPPERS = 2
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_SIMULATED_LAUNCHER = f"""\
if {JOURNAL_VARIABLE!r} in os.environ:  # the copy above launches only on a real GPU
    from kernfuzz import CudaKernel"""


class Unsliceable(Exception):
    """Only the whole module will do."""


def global_names(text: str) -> tuple[set[str], set[str]]:
    """The globals that some source binds, and those that it reads."""
    top = symtable.symtable(text.replace("from __future__", "from _"), "<slice>", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    read, tables = {s.get_name() for s in top.get_symbols() if s.is_referenced()}, top.get_children()
    while tables:
        table = tables.pop()
        read |= {s.get_name() for s in table.get_symbols() if s.is_global()}
        tables += table.get_children()
    return bound, read


def _plain(value: Any) -> Any:
    if isinstance(value, Op | Target):
        return (value.truth if isinstance(value, Op) else value.kernel).function
    return value


def _root(node: ast.AST) -> str | None:
    """`a`, of `a.b[0](c)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _span(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _globals(module: Module) -> dict[str, Any]:
    try:
        return vars(importlib.import_module(module.name))
    except Exception as error:
        raise Unsliceable from error


def _declares(module: Module, node: ast.AST, depth: int = 0) -> bool:
    """Whether the expression is a decorator of kernfuzz's, a function that calls one, or a call of either."""
    while isinstance(node, ast.Call):
        node = node.func
    first, *rest = ast.unparse(node).split(".")
    value = functools.reduce(
        lambda owner, name: getattr(owner, name, None), rest, _globals(module).get(first)
    )
    value = value.func if isinstance(value, functools.partial) else value
    if inspect.ismethod(value):
        return isinstance(value.__self__, Op | Target)
    if not inspect.isfunction(value):
        return False
    if value.__module__ in (Op.__module__, Target.__module__, pair.__module__):
        return True
    if depth >= MAX_WRAPPERS or not (is_local(value.__module__, frozenset()) and file_of(value.__module__)):
        return False
    home = module_named(value.__module__)
    return any(
        isinstance(inner, ast.Call) and _declares(home, inner, depth + 1)
        for definition in home.tree.body
        if isinstance(definition, ast.FunctionDef) and definition.name == value.__name__
        for inner in ast.walk(definition)
    )


@functools.cache
def _statements(module: Module) -> list[tuple[ast.stmt, set[str], set[str]]]:
    """Each top-level statement, the names that it binds, and those whose objects it may change."""
    found, definitions = [], [node for node in module.tree.body if isinstance(node, ast.FunctionDef)]
    functions = {node.name: global_names(ast.unparse(node))[1] for node in definitions}
    for node in module.tree.body:
        inner = [node] if isinstance(node, _DEFINITIONS) else list(ast.walk(node))
        acts: list[ast.AST] = [each.value for each in inner if isinstance(each, ast.Expr)]
        acts += [
            each
            for each in inner
            if isinstance(each, ast.Attribute | ast.Subscript) and isinstance(each.ctx, ast.Store)
        ]
        bound = global_names(ast.unparse(node))[0]
        if isinstance(node, _DEFINITIONS):  # `@f.defjvp` and `@register` change what they name
            decorators = [each for each in node.decorator_list if not _declares(module, each)]
            acts = [each for each in decorators if _registers(module, each)]
        elif isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
            continue
        elif any(isinstance(each, ast.Call) and _declares(module, each) for each in inner):
            acts = []
        changed = {name for each in acts if (name := _root(each))}
        for name in changed & functions.keys():  # `configure()` may fill any global that it names
            changed |= {
                each
                for each in functions[name]
                if not callable(value := _globals(module).get(each)) and not inspect.ismodule(value)
            }
        found.append((node, bound, changed))
    return found


def _registers(module: Module, decorator: ast.expr) -> bool:
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    return isinstance(callee, ast.Attribute) and not inspect.ismodule(
        _globals(module).get(_root(callee) or "")
    )


class Slice:
    def __init__(self, homes: frozenset[str]) -> None:
        self.folders: set[Path] = set()
        self.environment: list[str] = []  # statements that must come before any framework is imported
        self._imports: dict[str, None] = {}
        self._closures: list[str] = []  # each after those that it holds
        self._called: set[str] = set()
        self._homes = homes
        self._owners: dict[str, tuple[str, ...]] = {}  # what each global of the script stands for
        self._needed: set[tuple[str, str]] = set()
        self._pieces: dict[Module, dict[tuple[int, str], str]] = {}  # by line
        self._uses: dict[Module, list[Module]] = {}
        self._namespaces: dict[str, tuple[Module, set[str]]] = {}
        for home in sorted(homes):
            self._configure(module_named(home))

    def name_of(self, function: Function, target: str, path: str) -> str:
        """Add a function of the target, and give its name in the script."""
        name = self._function(function.function, path.rpartition(".")[2].partition("[")[0] + "_function")
        self._called.add(name)
        return name

    def imports_beside(self, code: str, imports: dict[str, str]) -> list[str]:
        """Those of the slice and of the rest of the script. Raises Unsliceable if their names clash."""
        for name, text in imports.items():
            self._import(text, name)
        for name in global_names(code)[0]:
            self._claim(name, "the script")
        functions = symtable.symtable(code, "<script>", "exec").get_children()
        if any(s.is_local() and s.get_name() in self._called for f in functions[:1] for s in f.get_symbols()):
            raise Unsliceable
        return list(self._imports)

    def _configure(self, module: Module) -> None:
        """Keep what the module tells a library at the top level, such as a precision flag."""
        for node, bound, changed in _statements(module):
            libraries = {getattr(_globals(module).get(name), "__name__", "") for name in changed}
            modules = [name for name in changed if inspect.ismodule(_globals(module).get(name))]
            if (
                bound
                or not modules
                or "sys" in libraries
                or any(is_carried(n, self._homes) for n in libraries)
            ):
                continue
            if libraries == {"os"} and global_names(text := self._source(module, node))[1] == {"os"}:
                self.environment.append(text)
            else:
                self._emit(module, node.lineno, self._source(module, node))

    def _function(self, function: Any, spare_name: str) -> str:
        if inspect.ismethod(function):
            return f"{self._function(function.__self__, spare_name)}.{function.__name__}"
        inner = inspect.unwrap(function)
        owner = getattr(inner, "__module__", None) or ""
        for home in (owner, *sorted(self._homes)):
            values = vars(sys.modules[home]) if home in sys.modules else {}
            for name in (name for name, value in values.items() if _plain(value) is function and name != "_"):
                if not is_carried(home, self._homes):
                    self.folders |= {
                        f for h in self._homes for f in search_folders(module_named(h), self._homes)
                    }
                    self._import(f"from {home} import {name}", name)
                    return name
                module = module_named(home)
                defined = [node for node, bound, _ in _statements(module) if name in bound]
                if values[name] is function or all(isinstance(node, _DEFINITIONS) for node in defined):
                    self._need(module, name)
                    return name
        return self._nameless(function, spare_name)

    def _nameless(self, function: Any, name: str) -> str:
        """A lambda, a closure, or a function whose name was used again: rebuilt from its own code."""
        if not inspect.isfunction(function) or not file_of(owner := function.__globals__.get("__name__", "")):
            raise Unsliceable
        module, code = module_named(owner), function.__code__
        nodes: list[Any] = [
            node
            for node in ast.walk(module.tree)
            if isinstance(node, ast.Lambda | ast.FunctionDef)
            and getattr(node, "name", "<lambda>") == code.co_name
            and _first_line(node) == code.co_firstlineno
        ]
        if len(nodes) > 1:  # lambdas on one line: one of a lambda's instructions spans its whole body
            spans = set(code.co_positions())
            nodes = [n for n in nodes if _span(n.body) in spans]
        if len(nodes) != 1 or function.__kwdefaults__:
            raise Unsliceable
        while self._owners.setdefault(name, (str(id(function)),)) != (str(id(function)),):
            name += "_"
        node = copy.deepcopy(nodes[0])
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node = ast.parse("if True:\n" * bool(node.col_offset) + self._source(module, node)).body[0]
            node = node.body[0] if isinstance(node, ast.If) else node
        node.args.defaults = [ast.Name(self._value(each, "default")) for each in function.__defaults__ or ()]
        text = ast.unparse(node)
        if not (function.__closure__ or function.__defaults__):
            is_lambda = isinstance(node, ast.Lambda)
            text = (
                f"{name} = {text}" if is_lambda else text.replace(f"def {code.co_name}(", f"def {name}(", 1)
            )
            self._emit(module, code.co_firstlineno, text)
            return name
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        values = ", ".join(f"{free}={self._value(cell.cell_contents, free)}" for free, cell in cells)
        body = f"return {text}" if isinstance(node, ast.Lambda) else f"{text}\nreturn {code.co_name}"
        factory = f"def make_{name}({', '.join(code.co_freevars)}):\n{textwrap.indent(body, '    ')}"
        self._claim(f"make_{name}", name)
        self._follow(module, factory)
        self._closures.append(f"{factory}\n\n\n{name} = make_{name}({values})")
        return name

    def _value(self, value: Any, name: str) -> str:
        try:
            return (
                self._function(_plain(value), f"{name}_function") if callable(value) else value_source(value)
            )
        except (HarnessError, RecursionError):
            raise Unsliceable from None

    def _claim(self, name: str, *meaning: str) -> None:
        if self._owners.setdefault(name, meaning) != meaning:
            raise Unsliceable

    def _import(self, text: str, name: str) -> None:
        words = text.partition(" as ")[0].split()
        self._claim(name, "import", name if len(words) == 2 and " as " not in text else ".".join(words[1::2]))
        self._imports[text] = None

    def _need(self, module: Module, name: str) -> None:
        if (module.name, name) in self._needed:
            return
        self._needed.add((module.name, name))
        self._pieces.setdefault(module, {})
        self.folders |= search_folders(module, self._homes)
        if name == "__file__":
            raise Unsliceable
        for node, bound, changed in _statements(module):
            value = _globals(module).get(name)
            if isinstance(node, _IMPORTS):
                self._top_import(module, node, name)
            elif name in bound and isinstance(value, Op | Target) and not isinstance(node, _DEFINITIONS):
                self._alias(module, node.lineno, name, self._function(_plain(value), name))
            elif name in bound and isinstance(value, str) and "__file__" in ast.unparse(node):
                self._claim(name, module.name)
                self._emit(module, node.lineno, f"{name} = {quoted(value)}")
            elif name in bound or name in changed:
                for each in bound:
                    self._claim(each, module.name)
                self._emit(module, node.lineno, self._source(module, node))

    def _top_import(self, module: Module, node: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in node.names:
            if alias.name == "*" and name in _globals(module):
                raise Unsliceable
            if (alias.asname or alias.name.partition(".")[0]) == name and (
                text := self._bring(module, node, alias)
            ):
                self._import(text, name)

    def _bring(self, module: Module, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str | None:
        """The import as the script writes it; or None, where what it names is copied instead."""
        origin = module.origin_of(node) if isinstance(node, ast.ImportFrom) else ""
        whole, name = f"{origin}.{alias.name}".lstrip("."), alias.asname or alias.name
        is_module = not origin or (is_carried(whole, self._homes) and file_of(whole) is not None)
        if not is_carried(whole if is_module else origin, self._homes):
            return f"from {origin} " * bool(origin) + f"import {ast.unparse(alias)}"
        if "." in name:
            raise Unsliceable
        if is_module:
            self._claim(name, "module", whole)
            self._namespaces.setdefault(name, (module_named(whole), set()))
        else:
            self._copy(module, origin, alias.name)
            self._alias(module, 0, name, alias.name)
        return None

    def _copy(self, user: Module, origin: str, name: str) -> None:
        # kernfuzz imports its public names on first use.
        value = _globals(module_named(origin)).get(name, getattr(sys.modules.get(origin), name, None))
        if origin.partition(".")[0] in ("kernfuzz", "kernfuzz_oracles") and ".truths" not in origin:
            origin = stand_in.__name__ if name in _VOCABULARY else getattr(value, "__module__", origin)
            if not origin.startswith((stand_in.__name__, *LAUNCHER)):
                raise Unsliceable
        if value is None or inspect.ismodule(value):
            raise Unsliceable
        self._uses.setdefault(user, []).append(module_named(origin))
        self._need(module_named(origin), name)
        if value is CudaKernel:  # last in its module, and so before any kernel is made of it
            self._import("import os", "os")
            self._pieces[module_named(origin)][sys.maxsize, name] = _SIMULATED_LAUNCHER

    def _alias(self, module: Module, line: int, name: str, original: str) -> None:
        if name != original:
            self._claim(name, module.name)
            self._pieces[module][line, name] = f"{name} = {original}"

    def _source(self, module: Module, node: ast.stmt) -> str:
        """A statement with its comments, but without kernfuzz's decorators or imports of what is copied."""
        decorators, lines = getattr(node, "decorator_list", []), dict(enumerate(module.text.split("\n"), 1))
        first = _first_line(node)
        dropped: list[Any] = [each for each in decorators if _declares(module, each)]
        for inner in ast.walk(node):
            if isinstance(inner, _IMPORTS) and any(is_carried(n, self._homes) for n in module.imports(inner)):
                if lines[inner.lineno][: inner.col_offset].strip() or ";" in lines[inner.lineno]:
                    raise Unsliceable
                kept = [text for alias in inner.names if (text := self._bring(module, inner, alias))]
                lines |= dict.fromkeys(range(inner.lineno, (inner.end_lineno or 0) + 1), "")
                lines[inner.lineno] = " " * inner.col_offset + ("; ".join(kept) or "pass  # copied above")
        for each in dropped:
            lines = {
                number: line for number, line in lines.items() if not each.lineno <= number <= each.end_lineno
            }
        return "\n".join(line for number, line in lines.items() if first <= number <= (node.end_lineno or 0))

    def _emit(self, module: Module, line: int, text: str) -> None:
        pieces = self._pieces.setdefault(module, {})
        if (line, text) in pieces or text in self.environment:
            return
        pieces[line, text] = text
        self._follow(module, text)

    def _follow(self, module: Module, text: str) -> None:
        """Add whatever the text uses."""
        if any(isinstance(n, ast.ImportFrom) and n.module == "__future__" for n in module.tree.body):
            self._import("from __future__ import annotations", "annotations")
        for name in sorted(global_names(text)[1]):
            self._need(module, name)
        nodes = list(ast.walk(ast.parse(text)))
        for node in nodes:
            if isinstance(node, ast.Attribute) and (name := ast.unparse(node.value)) in self._namespaces:
                origin, members = self._namespaces[name]
                members.add(node.attr)
                self._copy(module, origin.name, node.attr)

    def text(self) -> str:
        """Each module after those that it uses, as Python would have run them."""
        blocks, done = list[str](), set[Module]()
        waiting = dict(self._namespaces)

        def write(module: Module) -> None:
            if module in done:
                return
            done.add(module)
            for used in self._uses.get(module, []):
                write(used)
            written = global_names("\n".join([*self._imports, *blocks]))[0]
            for name, (_, members) in list(waiting.items()):
                if members and members <= written:
                    blocks.append(
                        f"{name} = SimpleNamespace({', '.join(f'{m}={m}' for m in sorted(members))})"
                    )
                    self._import("from types import SimpleNamespace", "SimpleNamespace")
                    del waiting[name]
            blocks.extend(text for _, text in sorted(self._pieces.get(module, {}).items()))

        for module in sorted(self._pieces, key=lambda module: module.name in self._homes):
            write(module)
        if any(members for _, members in waiting.values()):
            raise Unsliceable
        return "\n\n\n".join([*blocks, *self._closures])
