"""Angles that a 16-bit kernel keeps in its registers.

A rounding of an angle is an absolute error in its sine. In bfloat16 that is a whole radian from 256 on, so
no honest kernel rounds a position times a frequency so, and a budget that let it would judge nothing.
"""

from __future__ import annotations

import numpy as np

from ..formats import FLOAT32
from ..graph import patterns
from ..graph.ball import Ball, finite_part, radius_of
from ..graph.node import Node, ancestors, apply, current
from ..graph.rules import Rules, rules_for
from ..primitives.leaves import rough_constant
from ..readings.bound import bounds
from .folding import as_leaf

# A table of angles takes a few steps. The limit keeps a recurrence from being walked again at each token.
MOST_STEPS = 48


def _is_narrow(node: Node) -> bool:
    """Whether a kernel may have it in 16 bits, or have it from a matrix unit."""
    if node.op == "input":
        return bool(node.params[0].mantissa_bits < FLOAT32.mantissa_bits)
    return node in current().narrowed or (node.op == "matmul" and patterns.terms_of(node) > 1)


def _is_wide_throughout(angle: Node) -> bool:
    seen, waiting = {angle}, [angle]
    while waiting:
        if _is_narrow(node := waiting.pop()) or len(seen) > MOST_STEPS:
            return False
        waiting += (new := set(node.args) - seen)
        seen |= new
    return True


def _bound(rules: Rules, angle: Node) -> Ball:
    """That of a float32 case. Once reduced to within a half turn of zero, the angle may still be rounded."""
    wide = bounds(ancestors([angle]), [angle], rules_for("float32", None))[angle]
    return Ball(angle.value, radius_of(wide) + np.minimum(abs(finite_part(angle.value)), np.pi) * rules.unit)


def as_held(angle: Node) -> Node:
    """The angle as a kernel has it: in float32, unless the truth itself may have made it in 16 bits."""
    rules = current().rules
    if current().narrowed_constant and rules.unit > rules.fine:
        return rough_constant(angle.value) if angle.constant else angle
    if angle.constant:
        return as_leaf(angle)
    narrow = not rules.compute_declared if rules.unit > rules.fine else bool(rules.operand_unit)
    if not narrow or rules.wide != FLOAT32 or not _is_wide_throughout(angle):
        return angle
    return apply("kept", angle, params=(_bound,))
