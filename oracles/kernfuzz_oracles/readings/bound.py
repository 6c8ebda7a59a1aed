"""The forward bound: each step's worst error, carried from the inputs to the results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs
import numpy as np

from ..graph import patterns
from ..graph.ball import Ball, finite_part, peak, radius_of, unjudge, widen
from ..graph.node import PRIMITIVES, Node, ancestors, current, read
from ..graph.rules import HEADROOM, Rules
from ..graph.states import states_in
from ..primitives.sums import term_rounding

# What an allowance adds to a step: (rules, node, its ball, its arguments' balls) → a wider ball.
Extra = Callable[..., Ball]


@functools.lru_cache(maxsize=256)
def varied(rules: Rules, **changes: object) -> Rules:
    return attrs.evolve(rules, **changes)  # type: ignore[arg-type]


def ball_from(rules: Rules, extra: Extra | None, node: Node, *operands: Ball) -> Ball:
    ball = PRIMITIVES[node.op].bound(rules, node, *operands)
    if node.is_gradient:
        # A gradient near the end of the range may have overflowed on its way.
        size, largest = abs(node.value), rules.gradient_limit / HEADROOM
        ball = ball if peak(size) <= largest else unjudge(ball, size > largest)
    return ball if extra is None else extra(rules, node, ball, *operands)


def _reordered(nodes: Sequence[Node], rules: Rules) -> dict[Node, int]:
    """The matrix products that are scaled or summed again, each with the length of that later sum.

    (x @ w) · s is as often x @ (w · s), and (a @ b) @ c is a @ (b @ c). What such a kernel rounds has the
    size of the product's terms, however far they cancel in the truth's order. That holds through one addition
    too, as x @ (w + a @ b) is x @ w + (x @ a) @ b.
    """
    products: dict[Node, Node] = {}
    added: dict[Node, list[Node]] = {}
    lengths: dict[Node, int] = {}
    for node in nodes:
        origins = [products[arg] for arg in node.args if arg in products]
        if node.op == "matmul":
            products[node] = node
            origins += [origin for arg in node.args for origin in added.get(patterns.unmoved(arg), ())]
        if not origins:
            continue
        if node.op in ("add", "subtract"):
            added[node] = origins
        if node.op == "matmul" or (node.op == "sum" and patterns.terms_of(node) > 1):
            lengths |= {origin: max(patterns.terms_of(node), lengths.get(origin, 0)) for origin in origins}
        if node.op == "multiply" or (node.op == "divide" and node.args[0] in products):
            scale = node.args[1 if node.args[0] in products else 0]
            if node.op == "divide" or len(origins) == 1:
                products[node] = origins[0]
                # In the registers' own format, the budget of the product's sum already has these roundings.
                if rules.unit > rules.fine and _folds(scale):
                    lengths.setdefault(origins[0], 0)
        elif (source := patterns.passed_on(node)) in products or node.op in ("negative", "sum"):
            products[node] = products.get(source or node.args[0], origins[0])
    return lengths


def _chained(nodes: Sequence[Node]) -> dict[Node, int]:
    """The matrix products that are summed as they are, as a weight's gradient is over the batch, each with
    the additions that it gains if a kernel takes both sums as one."""
    sums = ((patterns.core(node.args[0]), patterns.terms_of(node)) for node in nodes if node.op == "sum")
    return {
        product: max(patterns.terms_of(product) - 1, 0) * (terms - 1)
        for product, terms in sums
        if product.op == "matmul" and terms > 1
    }


def _folds(scale: Node) -> bool:
    """Whether a factor can go into an operand first, and round it: it is the same along rows or columns."""
    value = scale.value
    if not value.ndim:
        return bool(abs(np.frexp(value)[0]) != 0.5)
    return not patterns.is_mask(scale) and (value.ndim < 2 or 1 in value.shape[-2:])


def _decayed_states(nodes: Sequence[Node]) -> list[Node]:
    """A chunked kernel scales even the last term of such a sum: by a decay over no steps, which may come out
    just under 1, so that the operand is truncated."""
    states = states_in(nodes).items()
    return [state for state, term in states if term and not any(arg.constant for arg in term.args)]


def _scaled_later(
    nodes: Sequence[Node], folds: Callable[[Node], bool] = _folds, sums: Iterable[Node] = ()
) -> set[Node]:
    """The matrix products that reach, through sums and moves, a factor that could go into an operand.

    A softmax has such a factor in a kernel that takes it by exp2: log₂ e. So have the `sums`.
    """
    scaled = set(sums)
    for node in reversed(nodes):
        if patterns.subtracts_maximum(node):
            scaled.add(node.args[0])
        elif node.op in ("multiply", "divide"):
            pairs = (node.args, node.args[::-1]) if node.op == "multiply" else (node.args,)
            scaled.update(term for term, scale in pairs if node in scaled or folds(scale))
        elif node in scaled and node.op in ("add", "subtract", "negative", "sum", "total"):
            scaled.update(node.args)
        elif node in scaled and (source := patterns.passed_on(node)) is not None:
            scaled.add(source)
    return {node for node in scaled if node.op == "matmul"}


def _step(nodes: Sequence[Node], rules: Rules, extra: Extra | None) -> Callable[..., Ball]:
    reordered, chained = _reordered(nodes, rules), _chained(nodes)
    if rules.unit > rules.fine:
        reordered = dict.fromkeys(_scaled_later(nodes, lambda scale: False), 0) | reordered
    scaled = _scaled_later(nodes, sums=_decayed_states(nodes)) if rules.operand_unit else ()

    def step(node: Node, *operands: Ball) -> Ball:
        ball = ball_from(rules, extra, node, *operands)
        if node in scaled:
            # Operands that the declared format holds exactly are rounded too, once the factor is in them.
            # This is a floor, because any other two operands have had their roundings counted.
            least = finite_part(abs(operands[0].value) @ abs(operands[1].value)) * (2 * rules.operand_unit)
            ball = widen(ball, np.maximum(least - radius_of(ball), 0.0))
        if node not in reordered:
            return ball
        x, y = operands
        mass, length = abs(x.value) @ abs(y.value), reordered[node]
        share = term_rounding(rules, x.value.shape[-1]) + length * rules.sum_unit / 4
        error = mass * share
        if node in chained:
            error = error + (mass + abs(node.value)) * (chained[node] * rules.sum_unit / 4)
        wider = widen(ball, finite_part(error))
        # Integers stay exact in any order while all their terms together fit.
        wider.exact = wider.whole = ball.exact and bool(peak(mass) * max(length, 1) <= rules.whole)
        return wider

    return step


def bounds(
    nodes: Sequence[Node], targets: Collection[Node], rules: Rules, extra: Extra | None = None
) -> dict[Node, Ball]:
    return read(nodes, targets, _step(nodes, rules, extra))


def ball_of(node: Node, *, kinks: bool = False) -> Ball:
    """A node's ball while the truth is still running, for a front end that must know what is certain."""
    graph = current()
    kinks = kinks and graph.has_kinks
    balls = graph.balls[kinks]
    if node not in balls:
        nodes = ancestors([node], short_of=balls)
        step = _step(nodes, varied(graph.rules, kinks=True) if kinks else graph.rules, None)
        for each in nodes:
            balls[each] = step(each, *[balls[arg] for arg in each.args])
    return balls[node]
