"""Linear attention's scores q·k, which the truth forms and a kernel that keeps states does not."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import PRIMITIVES, Node, read
from ..graph.rules import Rules
from ..primitives.sums import term_rounding
from .bound import Extra

# Up to this many columns are taken one by one.
SIGN_DRAWS = 8


class _Terms(NamedTuple):
    mass: Any  # the sum of their sizes, for each element
    number: int
    product: Node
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
    """Of a matrix product that is at most weighted, masked, summed and added to once, as in w + a @ b.

    Or of a polynomial in one, which a kernel multiplies out into features, as Based's 1 + s + s²/2.
    """
    if node.op == "matmul":
        return _Terms(abs(node.args[0].value) @ abs(node.args[1].value), patterns.terms_of(node), node)
    known = [terms for terms in given if terms]
    sizes = (terms.mass if terms else abs(arg.value) for arg, terms in zip(node.args, given, strict=True))
    if len(known) == 2 and (x := known[0]).product is (y := known[1]).product:
        if node.op in ("add", "subtract"):
            return _Terms(x.mass + y.mass, max(x.number, y.number), x.product, True)
        if node.op == "multiply" and not (x.added or y.added):
            return x._replace(mass=x.mass * y.mass)
    if len(known) != 1:
        return None
    if node.op in ("add", "subtract"):
        return None if known[0].added else _Terms(sum(sizes), known[0].number + 1, known[0].product, True)
    if node.op not in ("multiply", "where") and not given[0]:
        return None
    if node.op in ("adjust", "shield", "negative"):
        return known[0]
    if node.op in ("multiply", "divide", "sum") or patterns.passed_on(node):
        return known[0]._replace(mass=PRIMITIVES[node.op].value(*node.params, *sizes))  # type: ignore[misc]
    return None


def _normalised(nodes: Sequence[Node]) -> set[Node]:
    """The steps that scale a matrix product by a function of its own norm."""
    products, norms, found = dict[Node, Node](), dict[Node, Node](), set[Node]()
    for node in nodes:
        if node.op == "matmul":
            products[node] = node
        elif product := next(filter(None, map(products.get, node.args)), None):
            products[node] = product
            if norm := product if node.op == "sqrt" else next(filter(None, map(norms.get, node.args)), None):
                norms[node] = norm
                if node.op in ("multiply", "divide") and any(
                    arg not in norms and products.get(arg) is norm for arg in node.args
                ):
                    found.add(node)
    return found


def _causal_scores(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The steps from a matrix product to each operand of another that is it, weighted and masked."""
    paths: dict[Node, list[Node]] = {}
    for node in nodes:
        factors = {"multiply": node.args, "divide": node.args[:1]}.get(node.op, ())
        source = patterns.passed_on(node) or next((arg for arg in factors if arg in paths), None)
        if node.op == "matmul":
            paths[node] = [node]
        elif source in paths and node.args.count(source) == 1:
            paths[node] = [*paths[source], node]
    operands = (arg for node in nodes if node.op == "matmul" for arg in node.args)
    return {arg: paths[arg] for arg in operands if len(paths.get(arg, ())) > 1 and _is_causal(arg.value)}


def _is_causal(scores: Any) -> bool:
    """Which tells them from a hidden layer that is masked or gated."""
    is_square = scores.shape[-1] == scores.shape[-2] > 1
    return is_square and not (np.triu(scores, 1).any() and np.tril(scores, -1).any())


def _state_terms(node: Node, path: list[Node]) -> _Terms:
    """Those of q·S in Σ (q·k) v, for the state S = Σ k⊗v. With random signs on the columns of q, the same
    product has the size of their root sum of squares.

    A chunk starts from an earlier state, so that of the state's own terms counts too.
    """
    left, right = (finite_part(arg.value) for arg in path[0].args)
    width = left.shape[-1]
    signs = (np.random.PCG64(0).random_raw((SIGN_DRAWS, width)) % 2) * 2.0 - 1
    draws = signs if width > SIGN_DRAWS else np.eye(width) * width**0.5
    squares: Any = 0.0
    for draw in draws:
        scores = (left * draw) @ right
        for source, step in itertools.pairwise(path):
            if step.op not in ("adjust", "shield"):
                given = (scores if arg is source else arg.value for arg in step.args)
                scores = PRIMITIVES[step.op].value(*step.params, *given)  # type: ignore[misc]
        x, y = (scores if arg is path[-1] else arg.value for arg in node.args)
        squares = squares + np.square(x @ y) + np.square(x) @ np.square(y)
    return _Terms(np.sqrt(squares * (width / max(len(draws), 1))), width, node)


def from_states(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """There are steps at which a score's error vanishes in the truth, and not in such a kernel.

    In Σ s·v / Σ s it is in both sums, and cancels where one token outweighs the rest. The kernel has q·Σ k⊗v
    over q·Σ k, and rounds the two apart. And in (q·k)(g·v), each factor's error is scaled by the other, which
    may have cancelled too. The kernel rounds every term of k⊗v. Likewise it takes the norm of w + a @ b apart
    from that weight's product. Last, the operands q and k may be exact in `matmul`, and the state is not.
    """
    divisors, lost = _divisors(nodes), dict[Node, _Terms]()
    normalised, causal = _normalised(nodes), _causal_scores(nodes) if rules.operand_unit else {}

    def step(node: Node, *given: _Terms | None) -> _Terms | None:
        terms = _terms_under(node, *given)
        if terms and ((terms.added and node in normalised) or (node.op == "sum" and node in divisors)):
            lost[node] = terms
        elif node.op == "matmul" and (path := next(filter(None, map(causal.get, node.args)), None)):
            lost[node] = _state_terms(node, path)
        elif node.op == "multiply" and (x := given[0]) and (y := given[1]):
            is_variance = x.added and y.added  # to multiply out (y − c)² is a known fault
            if min(x.number, y.number) > 1 and not is_variance:
                lost[node] = _Terms(x.mass * y.mass, x.number * y.number, node)
        return terms

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if node not in lost:
            return ball
        share = term_rounding(rules, lost[node].number) * max(rules.operand_unit / rules.unit, 1)
        return widen(ball, finite_part(lost[node].mass) * share)

    read(nodes, (), step)
    return extra if lost else None
