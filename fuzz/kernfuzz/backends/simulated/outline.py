"""The statements, conditions and loops of a kernel's source."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

import attrs

from kernfuzz.data.trace import Comparison, Fork, Outline

_OPERATORS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.GtE: ">=", ast.Gt: ">", ast.LtE: "<="}
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
# A condition is followed back through this many assignments, as in `tail = n % 64 == 1; if tail:`.
MOST_ASSIGNMENTS = 3

Branching = ast.If | ast.IfExp | ast.For | ast.While
Sides = tuple[ast.expr, ast.expr]


@attrs.frozen
class Outlined:
    """An outline, with the nodes behind its numbers."""

    outline: Outline
    statements: list[ast.stmt]
    forks: list[Branching]
    comparisons: list[Sides]


def _statements(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    for node in (node for statement in function.body for node in ast.walk(statement)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not is_text:
            yield node


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """A statement with its expressions, but not the statements in its bodies."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _own_nodes(child)


def _last_line(statement: ast.stmt) -> int:
    own = list(_own_nodes(statement))[hasattr(statement, "body") :]
    return max((getattr(node, "end_lineno", 0) for node in own), default=statement.lineno)


def _decisive(
    condition: ast.expr, wanted: bool, assigned: dict[str, ast.expr], depth: int = 0
) -> Iterator[tuple[Sides, str]]:
    """The comparisons in a condition, each with the operator that helps it to come out as `wanted`."""
    match condition:
        case ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
            symbol = _OPERATORS[type(operator)]
            yield (left, right), symbol if wanted else _NEGATED[symbol]
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            yield from _decisive(operand, not wanted, assigned, depth)
        case ast.BoolOp(_, parts):
            for part in parts:
                yield from _decisive(part, wanted, assigned, depth)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            for part in (left, right):
                yield from _decisive(part, wanted, assigned, depth)
        case ast.Name(name) if name in assigned and depth < MOST_ASSIGNMENTS:
            yield from _decisive(assigned[name], wanted, assigned, depth + 1)


def _comparisons(fork: Branching, statements: list[ast.stmt]) -> Iterator[tuple[Sides, str]]:
    if isinstance(fork, ast.For):
        match fork.iter:
            case ast.Call(args=[start, end, *step]):
                yield (start, end), ">" if step and isinstance(step[0], ast.UnaryOp) else "<"
        return
    assigned = {}
    for statement in (each for each in statements if each.lineno < fork.lineno):
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                assigned[name] = value
    yield from _decisive(fork.test, True, assigned)


def outlined(function: ast.FunctionDef, source: str, file: str, line: int) -> Outlined:
    """`function` was parsed from `source`, which starts at `line` of `file`."""
    statements = sorted(_statements(function), key=lambda node: (node.lineno, node.col_offset))
    nodes, forks, numbers, offset = list[Branching](), list[Fork](), dict[Sides, int](), line - 1

    def start(body: list[ast.stmt] | ast.expr) -> int:
        return body[0].lineno + offset if isinstance(body, list) and body else 0

    for index, statement in enumerate(statements):
        for node in (node for node in _own_nodes(statement) if isinstance(node, Branching)):
            comparisons = tuple(
                Comparison(numbers.setdefault(sides, len(numbers)), holds)
                for sides, holds in _comparisons(node, statements)
            )
            loop, leads_to = isinstance(node, ast.For | ast.While), (start(node.orelse), start(node.body))
            nodes.append(node)
            forks.append(
                Fork(node.lineno + offset, index, loop, leads_to, comparisons, isinstance(node, ast.For))
            )
    key = hashlib.sha256(f"{Path(file).name}:{line}\n{source}".encode()).hexdigest()[:16]
    spans = tuple((each.lineno + offset, _last_line(each) + offset) for each in statements)
    outline = Outline(key, function.name, file, line, source, spans, tuple(forks))
    return Outlined(outline, statements, nodes, list(numbers))
