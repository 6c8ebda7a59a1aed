"""Linear attention's scores q·k, which the truth forms and a kernel that keeps states does not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import PRIMITIVES, Node, read
from ..graph.rules import Rules
from ..primitives.sums import term_rounding
from .bound import Extra


class _Terms(NamedTuple):
    mass: Any  # the sum of their sizes, for each element
    number: int
    added: bool = False


def _divisors(nodes: Sequence[Node]) -> set[Node]:
    """What is divided by, as it is or as a magnitude with a floor."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.op == "divide" and not node.is_gradient:
            found.add(node.args[1])
        elif node in found and node.op in ("absolute", "extreme", "add", "where", "move", "adjust"):
            found.update(node.args)
    return found


def _terms_under(node: Node, *given: _Terms | None) -> _Terms | None:
    """Of a matrix product that is at most weighted, masked, summed and added to once, as in w + a @ b."""
    if node.op == "matmul":
        return _Terms(abs(node.args[0].value) @ abs(node.args[1].value), patterns.terms_of(node))
    known = [terms for terms in given if terms]
    sizes = (terms.mass if terms else abs(arg.value) for arg, terms in zip(node.args, given, strict=True))
    if len(known) != 1:
        return None
    if node.op in ("add", "subtract"):
        return None if known[0].added else _Terms(sum(sizes), known[0].number + 1, True)
    if node.op not in ("multiply", "where") and not given[0]:
        return None
    if node.op in ("adjust", "shield", "negative"):
        return known[0]
    if node.op in ("multiply", "divide", "sum") or patterns.passed_on(node):
        return known[0]._replace(mass=PRIMITIVES[node.op].value(*node.params, *sizes))  # type: ignore[misc]
    return None


def from_states(nodes: Sequence[Node]) -> Extra | None:
    """There are two steps at which a score's error vanishes in the truth, and not in such a kernel.

    In Σ s·v / Σ s it is in both sums, and cancels where one token outweighs the rest. The kernel has q·Σ k⊗v
    over q·Σ k, and rounds the two apart. And in (q·k)(g·v), each factor's error is scaled by the other, which
    may have cancelled too. The kernel rounds every term of k⊗v.
    """
    divisors, lost = _divisors(nodes), dict[Node, _Terms]()

    def step(node: Node, *given: _Terms | None) -> _Terms | None:
        terms = _terms_under(node, *given)
        if terms and node.op == "sum" and node in divisors:
            lost[node] = terms
        elif node.op == "multiply" and (x := given[0]) and (y := given[1]):
            is_variance = x.added and y.added  # to multiply out (y − c)² is a known fault
            if min(x.number, y.number) > 1 and not is_variance:
                lost[node] = _Terms(x.mass * y.mass, x.number * y.number)
        return terms

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if node not in lost:
            return ball
        share = term_rounding(rules, lost[node].number) * max(rules.operand_unit / rules.unit, 1)
        return widen(ball, finite_part(lost[node].mass) * share)

    read(nodes, (), step)
    return extra if lost else None
