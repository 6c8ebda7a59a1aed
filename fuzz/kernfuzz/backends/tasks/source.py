"""Reading a reference and a candidate without running them: their names, and the numbers in them."""

import ast
import operator
import os
import re
import symtable
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import attrs

from kernfuzz.errors import HarnessError, describe, short_path

MODEL, INPUTS, INIT_INPUTS, CANDIDATE = "Model", "get_inputs", "get_init_inputs", "ModelNew"
# The global from which a rewritten reference reads its numbers.
NUMBERS = "__kernfuzz_numbers__"
_FOLDED: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
# A greater exponent gives no size, and could take for ever.
_MOST_EXPONENT = 64
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise HarnessError(f"cannot read {short_path(path)}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise HarnessError(f"{short_path(path)} is not Python: {describe(error)}") from None


def lacking(tree: ast.Module, *names: str) -> list[str]:
    """Those of the names that a file does not define."""
    if any(
        alias.name == "*" for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names
    ):
        return []
    symbols = symtable.symtable(ast.unparse(tree), "<task>", "exec").get_symbols()
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return [name for name in names if name not in bound]


def is_written_with(path: Path, name: str) -> bool:
    """Whether it is a Python file that has the name in it, and declares no targets."""
    text = path.read_bytes() if path.suffix == ".py" and os.path.isfile(path) else b""
    return name.encode() in text and not re.search(rb"^\s*(import|from) kernfuzz", text, re.MULTILINE)


def require_reference(path: Path) -> ast.Module:
    if missing := lacking(tree := parsed(path), MODEL, INPUTS):
        swapped = "" if lacking(tree, CANDIDATE) else f"; it has {CANDIDATE}, and the reference comes first"
        raise HarnessError(f"the reference {short_path(path)} defines no {' and no '.join(missing)}{swapped}")
    return tree


def _integer(node: ast.AST) -> int | None:
    """The value of arithmetic on literals, such as `2048 * 2`."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if not isinstance(node, ast.BinOp) or type(node.op) not in _FOLDED:
        return None
    left, right = _integer(node.left), _integer(node.right)
    if left is None or right is None or right <= 0:
        return None
    if isinstance(node.op, ast.Pow | ast.LShift) and right > _MOST_EXPONENT:
        return None
    return _FOLDED[type(node.op)](left, right)


class _Lifting(ast.NodeTransformer):
    """Each number that is assigned, listed or passed is replaced by a read of NUMBERS."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def _lifted(self, node: Any, target: Any) -> Any:
        name = target.id if isinstance(target, ast.Name) else target if isinstance(target, str) else "size"
        if isinstance(node, ast.Tuple | ast.List):
            parts = getattr(target, "elts", [])
            if len(parts) != len(node.elts):
                parts = [name if name == "size" else f"{name}_{index}" for index in range(len(node.elts))]
            node.elts = [self._lifted(item, part) for item, part in zip(node.elts, parts, strict=True)]
            return node
        if (value := _integer(node)) is None or value <= 1:
            return self.visit(node)
        names = (name if count == 1 else f"{name}{count}" for count in range(1, len(self.numbers) + 2))
        self.numbers[name := next(each for each in names if each not in self.numbers)] = value
        read = ast.Subscript(ast.Name(NUMBERS, ast.Load()), ast.Constant(name), ast.Load())
        return ast.copy_location(read, node)

    def visit_Assign(self, node: Any) -> Any:
        if node.value is not None:
            node.value = self._lifted(node.value, getattr(node, "target", None) or node.targets[0])
        return node

    visit_AnnAssign = visit_Assign

    def visit_Return(self, node: ast.Return) -> Any:
        node.value = node.value and self._lifted(node.value, None)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        node.func, node.args = self.visit(node.func), [self._lifted(each, None) for each in node.args]
        for keyword in node.keywords:
            keyword.value = self._lifted(keyword.value, keyword.arg)
        return node

    def visit_Dict(self, node: ast.Dict) -> Any:
        names = (getattr(key, "value", None) for key in node.keys)
        node.values = [
            self._lifted(value, name if isinstance(name, str) and name.isidentifier() else None)
            for name, value in zip(names, node.values, strict=True)
        ]
        return node

    def visit_FunctionDef(self, node: Any) -> Any:
        return self.generic_visit(node) if node.name in (INPUTS, INIT_INPUTS) else node

    visit_ClassDef = visit_FunctionDef


@attrs.frozen(eq=False)
class Reference:
    """Its code gives the task at other sizes, with whatever the file computes from them."""

    path: Path
    code: CodeType
    numbers: dict[str, int]  # as the file has them


def read_reference(path: Path) -> Reference:
    lifting = _Lifting()
    tree = ast.fix_missing_locations(lifting.visit(require_reference(path)))
    return Reference(path, compile(tree, str(path), "exec", dont_inherit=True), lifting.numbers)


def _bound(node: ast.stmt) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    stored = (
        each for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    )
    return {each.id for each in stored} if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _used(tree: ast.Module) -> Iterator[ast.stmt]:
    """What the candidate's model can reach. Most candidates carry a copy of the task, which it cannot."""
    names, waiting = {CANDIDATE}, [node for node in tree.body if "__main__" not in ast.dump(node)[:200]]
    while reached := [node for node in waiting if not _bound(node) or _bound(node) & names]:
        for node in reached:
            waiting.remove(node)
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            yield node


def numbers_in(tree: ast.Module) -> set[int]:
    """The whole numbers that a candidate is written with, in its CUDA source too."""
    nodes = [each for node in _used(tree) for each in ast.walk(node)]
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    numbers = {_integer(node) for node in nodes}
    for node in (each for each in nodes if isinstance(each, ast.Constant) and id(each) not in docstrings):
        if isinstance(node.value, str):
            code = re.sub(r"//.*", "", node.value)
            numbers |= set(map(int, re.findall(r"(?<![\w.])\d{1,18}(?!\d)", code)))
        elif isinstance(node.value, float) and node.value.is_integer():
            numbers.add(int(node.value))
    return {number for number in numbers if number and number > 1}


def largest_threshold(tree: ast.Module) -> float:
    """The largest number in any condition, as in `if x.numel() < 10**7`."""
    tests = (node.test for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp))
    parts = [part for test in tests for part in ast.walk(test)]
    floats = (part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is float)
    return max((*floats, *filter(None, map(_integer, parts))), default=0)


def asserts_a_multiple(tree: ast.Module) -> bool:
    asserts = (node for node in ast.walk(tree) if isinstance(node, ast.Assert))
    return any(isinstance(part, ast.Mod) for node in asserts for part in ast.walk(node.test))


def mentions_a_kernel(tree: ast.Module) -> bool:
    imports = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return any("triton" in line or "cpp_extension" in line for line in imports)
