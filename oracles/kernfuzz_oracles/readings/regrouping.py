"""Products in another order. x / s · w is as often x · (w / s), and w / s may leave the range."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, peak, radius_of, spread_to, unjudge, widen
from ..graph.node import PRIMITIVES, Node
from ..graph.rules import ORDINARY_EXPONENT, Rules, underflow
from ..graph.states import states_in
from .bound import Extra, varied
from .reruns import GAIN, SPREADS

# For each element, how far its factors so far can raise a partial product, and how far lower it.
Factors = tuple[Any, Any]

# The estimate is about this many times a step's error. Losses that all fall one way need no such margin.
ESTIMATE_MARGIN = SPREADS * GAIN


def extremes_of(size: Any) -> Factors:
    size = np.where(np.isfinite(size) & (size > 0), size, 1.0)
    return np.maximum(size, 1.0), np.minimum(size, 1.0)


def in_any_order(rules: Rules, product: Ball, highest: Any, lowest: Any) -> Ball:
    """The product, if its large factors may meet first and overflow, or its small ones underflow."""
    small = lowest < rules.compute.smallest_normal
    # Integers cannot underflow, but the other factors of an exact zero may overflow.
    if peak(highest) <= rules.limit and (product.exact or not np.any(small)):
        return product
    lost = np.where(np.isinf(product.value), np.inf, highest * rules.tiny)
    radius = np.where(highest > rules.limit, np.inf, radius_of(product) + np.where(small, lost, 0.0))
    return Ball(product.value, radius, least=product.least)


def _own(node: Node) -> Factors:
    """A kernel may multiply out (x − mean) · c, so the terms of a sum count, and not only what is left."""
    size = abs(node.value)
    terms = np.maximum(*(abs(arg.value) for arg in node.args)) if node.op in ("add", "subtract") else size
    return extremes_of(np.maximum(size, terms))[0], extremes_of(size)[1]


def _factors(node: Node, known: dict[Node, Factors]) -> Factors | None:
    def of(arg: Node) -> Factors:
        return known.get(arg) or _own(arg)

    source = node.args[0] if node.op == "negative" else patterns.passed_on(node)
    if source is not None:
        if source not in known or node.op in ("negative", "adjust", "shield"):
            return known.get(source)

        def carried(array: Any) -> Any:
            given = [array if arg is source else arg.value != 0 for arg in node.args]
            moved = PRIMITIVES[node.op].value(*node.params, *given)  # type: ignore[misc]
            return np.where(moved > 0, moved, 1.0)

        return carried(known[source][0]), carried(known[source][1])
    if node.op in ("multiply", "divide", "logistic"):
        x, y = node.args[:2]
        right = of(y) if node.op == "multiply" else extremes_of(1 / abs(y.value))
        return of(x)[0] * right[0], of(x)[1] * right[1]
    if node.op == "matmul":
        (high_x, low_x), (high_y, low_y) = map(of, node.args)
        least = low_x.min(-1, keepdims=True, initial=1.0) * low_y.min(-2, keepdims=True, initial=1.0)
        return np.maximum(high_x @ high_y, 1.0), spread_to(least, node.value.shape)
    if node.op == "sum" and node.args[0] in known:
        (highest, lowest), axes = known[node.args[0]], node.params[0]
        return np.maximum(highest.sum(axes, keepdims=True), 1.0), lowest.min(axes, keepdims=True, initial=1.0)
    if node.op == "cumsum" and node.args[0] in known:
        highest, lowest = (spread_to(each, node.value.shape) for each in known[node.args[0]])
        return highest.cumsum(node.params[0]), np.minimum.accumulate(lowest, node.params[0])
    return None


def _is_addition(node: Node) -> bool:
    whole = node.op == "total" and len(node.args) > 1 and all(at is None for at in node.params[0].positions)
    return whole or node.op in ("add", "subtract")


def _multiplied_out(node: Node, terms: dict[Node, Factors]) -> Factors:
    """A later factor may meet those of each term first: q @ Σ k ⊗ v is as often Σ (q · k) v."""
    highest, lowest = _own(node)
    for term, (_, low) in terms.items():
        lowest = np.minimum(lowest, np.where(term.value != 0, low, 1.0))
    return np.maximum(highest, sum(high for high, _ in terms.values())), lowest


def has_short_range(rules: Rules) -> bool:
    """Whether ordinary factors can underflow together, as two below 2⁻⁷ do in float16."""
    formats = filter(None, (rules.compute, rules.matmul))
    return any(each.smallest_normal > 2.0**-ORDINARY_EXPONENT for each in formats)


def _over_one_sum(node: Node, factors: Factors, lengths: dict[Node, int]) -> Factors:
    """Of the sums that a product has passed, only the longest counts its terms. The others count their mean.

    A kernel rounds one array of partial products, and what that loses passes through one sum. To count each
    path through a chain of matrices would excuse any result, as ordinary weights multiply to a subnormal.
    """
    operands = node.args[:1] if node.op in ("divide", "logistic") else node.args
    passed = [lengths.get(arg, 1) for arg in operands]
    passed = passed if node.op in ("multiply", "matmul") else [max(passed)]
    passed.append(max(patterns.terms_of(node), 1) if node.op in ("matmul", "sum") else 1)
    lengths[node] = max(passed)
    if (excess := math.prod(passed) / max(passed)) == 1:
        return factors
    return np.maximum(factors[0] / excess, (_factors(node, {}) or _own(node))[0]), factors[1]


def _for_step(node: Node, rules: Rules) -> Rules:
    """A factor may be in either operand of a matrix product, or in neither, as they are rounded for it."""
    narrow = rules.matmul
    if node.op != "matmul" or narrow is None or narrow.smallest_normal <= rules.compute.smallest_normal:
        return rules
    return varied(rules, compute=narrow, tiny=underflow(narrow))


def decays_first(nodes: Sequence[Node], rules: Rules) -> Extra | None:
    """With ordinary inputs, only a recurrence's decays multiply to an underflow. A parallel form takes their
    product first, and what that loses then meets the two factors of a term."""
    largest = 2.0 ** (2 * ORDINARY_EXPONENT)
    # In a range shorter than float32's, that loss would exceed ordinary terms.
    states = states_in(nodes, backward=True) if (lost := rules.tiny * largest) < 1 / largest else {}

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        return widen(ball, (node.value != 0) * lost) if node in states else ball

    return extra if states else None


def _stacked(node: Node, known: dict[Node, Factors]) -> Factors:
    parts = [known.get(arg) or _own(arg) for arg in node.args]
    highest, lowest = (
        node.params[0].function(
            [spread_to(each, arg.value.shape) for each, arg in zip(side, node.args, strict=True)]
        )
        for side in zip(*parts, strict=True)
    )
    return np.maximum(highest, 1.0), np.where(node.value != 0, lowest, 1.0)


def regrouping(nodes: Sequence[Node], results: Container[Node], rules: Rules) -> Extra | None:
    """Lets each product be formed from all its factors so far, in any order. None if that changes nothing."""
    known: dict[Node, Factors] = {}
    # Counted only back to the nearest sum. Through a loop's feedback they would otherwise multiply for ever.
    recent: dict[Node, Factors] = {}
    risky: dict[Node, Factors] = {}
    lengths: dict[Node, int] = {}
    masks, states, short = set(), states_in(nodes, backward=True), has_short_range(rules)
    # A chunked kernel puts a state's decay into another factor: of what is added to it, or of what reads it.
    added, decayed = {term for state in states for term in state.args}, set(states.values())
    for node in nodes:
        factors = _factors(node, known) if node.value.dtype.kind == "f" else None
        if (
            factors
            and node.op not in ("sum", "cumsum")
            and (node.op != "matmul" or patterns.terms_of(node) == 1)
        ):
            recent[node] = _factors(node, recent) or _own(node)
        if _is_addition(node):
            sums = [arg for arg in node.args if arg is states.get(node) or _is_addition(arg)]
            terms = {arg: recent[arg] for arg in node.args if arg in recent}
            terms |= {arg: known[arg] for arg in sums if arg in known}
            factors = _multiplied_out(node, terms) if terms or node in states else None
        if stacks := node.op == "assemble" and any(patterns.core(arg) in states for arg in node.args):
            factors = _stacked(node, known)
        if node.op == "where" and any(arg.constant and (arg.value == -np.inf).any() for arg in node.args[1:]):
            masks.add(node)
        if factors is None:
            continue
        if short:
            factors = _over_one_sum(node, factors, lengths)
        known[node] = highest, lowest = factors
        # A state that is stacked or returned is read too.
        is_read = stacks or (node in results and patterns.core(node) in states)
        if is_read or node.op in ("multiply", "divide", "logistic", "matmul", "sum"):
            # Two factors underflow alike in either order, and a sum is no further factor.
            has_three = is_read or node in added or any(arg in known for arg in node.args)
            # What a state's terms lose is counted where it is read, and not again at each decay.
            lowest = lowest if node.op != "sum" and has_three and node not in decayed else np.float64(1)
            if peak(highest) > rules.limit or np.any(lowest < _for_step(node, rules).compute.smallest_normal):
                risky[node] = highest, lowest
        if not short and (node.op in ("matmul", "sum") or _is_addition(node)):
            # A factor that the terms share may come after their sum, which may have cancelled to a subnormal.
            bare = np.where(node.value != 0, abs(node.value) / highest, 1.0)
            if np.any(bare < rules.compute.smallest_normal):
                risky[node] = highest, np.minimum(bare, risky[node][1]) if node in risky else bare
        if short and patterns.terms_of(node) > 1 and patterns.scaled_sums(node):
            # From here on it is one factor: no kernel squares 1/n in 16 bits on its way to a variance.
            known[node] = recent[node] = _own(node)
            lengths[node] = 1

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        if node in masks:
            # A mask of −inf is as often added, which gives NaN where the masked score has overflowed.
            score = patterns.passed_on(node)
            if score in known:
                return unjudge(ball, (known[score][0] > rules.limit) & (node.value == -np.inf))
        if node not in risky:
            return ball
        highest, lowest = risky[node]
        if rules.typical:  # unrelated losses add as a root
            highest = highest / min(math.sqrt(lengths.get(node, 1)), ESTIMATE_MARGIN)
        if node.op == "assemble" or patterns.passed_on(node):  # in a rerun, any move looks exact
            ball = Ball(ball.value, ball.radius, least=ball.least)
        return in_any_order(_for_step(node, rules), ball, highest, lowest)

    return extra if risky else None
