"""Matrix products that are scaled, or summed again. A kernel may take those steps in the other order.

(x @ w) · s is as often x @ (w · s), and (a @ b) @ c is a @ (b @ c). What such a kernel rounds has the size
of the product's terms, however far they cancel in the truth's order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .ball import Ball, Terms, magnitude, peak, spread_to, widen
from .rules import REACH, Rules

# When a kernel rounds each term of a product of length n, unrelated errors come to at most about this many
# times Σ|x| / √n. Terms of a few distinct values can all err one way, so the reach always covers Σ|x|.
UNRELATED_ROUNDINGS = 4


def term_rounding(terms: Terms, rules: Rules) -> Any:
    """What rounding each of the terms to compute may lose."""
    share = min(max(UNRELATED_ROUNDINGS / math.sqrt(max(terms.length, 1)), 1 / REACH), 1.0)
    return terms.mass * (rules.unit * share)


def size_of_terms(ball: Ball) -> Any:
    return magnitude(ball) if ball.expanded is None else ball.expanded.mass


def _widened(result: Ball, terms: Terms, extra: Any, rules: Rules) -> Ball:
    """Integers stay exact in any order while all their terms together fit."""
    if result.exact and peak(terms.mass) <= rules.whole:
        return result
    return widen(result, np.where(np.isfinite(result.value) & ~np.isnan(extra), extra, 0.0))


def scaled(result: Ball, product: Terms, scale: Any, rules: Rules) -> Ball:
    """A product times `scale`. One that is the same along rows or columns can go into an operand first."""
    terms = Terms(spread_to(product.mass * abs(scale), result.value.shape), product.length)
    foldable = scale.ndim < 2 or 1 in scale.shape[-2:]
    # In the registers' own format, the budget of the product's sum already has these roundings.
    if foldable and rules.unit > rules.fine and (scale.ndim or abs(np.frexp(scale)[0]) != 0.5):
        result = _widened(result, terms, term_rounding(terms, rules), rules)
    result.expanded = terms
    return result


def summed_again(
    result: Ball, operands: tuple[Ball, ...], add_up: Callable[..., Any], count: int, rules: Rules
) -> Ball:
    """A sum of `count` terms that are products themselves. Done first, it is rounded before the inner one."""
    inner = min(ball.expanded.length for ball in operands if ball.expanded is not None)
    terms = Terms(add_up(*map(size_of_terms, operands)), inner)
    extra = term_rounding(terms, rules) + terms.mass * (count * rules.sum_unit / 4)
    result = _widened(result, terms, extra, rules)
    result.expanded = terms
    return result
