"""Linear attention that divides by the sum of its scores, which a kernel takes from a state of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..graph import patterns
from ..graph.ball import Ball, finite_part, widen
from ..graph.node import PRIMITIVES, Node, read
from ..graph.rules import Rules
from .bound import Extra


def _divisors(nodes: Sequence[Node]) -> set[Node]:
    """What is divided by, as it is or as a magnitude with a floor."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.op == "divide":
            found.add(node.args[1])
        elif node in found and node.op in ("absolute", "extreme", "add", "where", "move", "adjust"):
            found.update(node.args)
    return found


def _mass(node: Node, *masses: Any) -> Any:
    """For a matrix product that is at most weighted, masked and summed: the sum of the sizes of its terms."""
    if node.op == "matmul":
        return abs(node.args[0].value) @ abs(node.args[1].value)
    if sum(mass is not None for mass in masses) != 1 or (node.op == "divide" and masses[0] is None):
        return None
    if node.op == "move":
        return node.params[0].pick(masses[0])
    if node.op in ("multiply", "divide", "sum") or (node.op == "where" and patterns.passed_on(node)):
        sizes = (
            abs(arg.value) if mass is None else mass for arg, mass in zip(node.args, masses, strict=True)
        )
        return PRIMITIVES[node.op].value(*node.params, *sizes)  # type: ignore[misc]
    return masses[0] if node.op in ("adjust", "negative") else None


def summed_apart(forward: Sequence[Node]) -> Extra | None:
    """In Σ s·v / Σ s, an error of the score s = q·k is in both sums, and cancels where one token outweighs
    the rest. A kernel has q·Σ k·v over q·Σ k, and rounds the two apart."""
    if not (sums := {node for node in _divisors(forward) if node.op == "sum"}):
        return None
    masses = {
        node: mass for node, mass in read(forward, sums, _mass).items() if node in sums and mass is not None
    }

    def extra(rules: Rules, node: Node, ball: Ball, *operands: Ball) -> Ball:
        unit = max(rules.unit, rules.operand_unit)
        return widen(ball, finite_part(masses[node]) * unit) if node in masses else ball

    return extra if masses else None
