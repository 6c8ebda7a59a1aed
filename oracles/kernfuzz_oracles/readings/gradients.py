"""Reverse mode. A gradient is more nodes of the same graph, so every other reading applies to it too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..formats import is_float
from ..graph import patterns
from ..graph.ball import Ball, finite_peak, is_exact, is_wild, spread_axes, unjudge, widen
from ..graph.node import PRIMITIVES, Node, current, in_order_of_use
from ..graph.rules import Rules
from ..primitives import branches, leaves, moves, sums
from ..primitives.moves import Scattered
from .gates import Gates
from .slopes import slopes_of

# A contribution to a gradient, and the branches of `where` that it has come out of.
_Part = tuple[Node | Scattered, tuple[Node, ...]]

# Their derivatives are finite whatever their arguments are.
_TAME = ("add", "subtract", "negative", "where", "adjust")


def reads_output(nodes: Sequence[Node]) -> bool:
    """Whether some step's derivative is usually taken from its saved result."""
    return any(
        node.op in ("exp", "sqrt", "function") or (node.op in ("divide", "logistic") and node.args[1].active)
        for node in nodes
        if node.active
    )


def _fit(grad: Node, shape: tuple[int, ...]) -> Node:
    """Undo broadcasting."""
    have = grad.value.shape
    if have == shape:
        return grad
    axes = spread_axes(shape, have)
    return moves.reshape(sums.total(grad, axes, True) if axes else grad, shape)


def _total(node: Node, parts: list[_Part], log_gates: Gates) -> Node:
    grad = sums.gradient_total(node.value.shape, [part for part, _ in parts])
    grad.is_gradient = True
    return log_gates.seen(node, grad)


def _pull_back(nodes: Sequence[Node], pending: dict[Node, list[_Part]], log_gates: Gates) -> None:
    for node in reversed(nodes):
        row = PRIMITIVES[node.op]
        if row.pull is None or node not in pending:
            continue
        parts = pending.pop(node)
        grad, gates = _total(node, parts, log_gates), parts[0][1] if row.elementwise else ()
        gates = tuple(gate for gate in gates if all(gate in theirs for _, theirs in parts))
        slopes = (slopes_of(node),) if row.pull is branches.pull_choice else ()
        for which, arg in enumerate(node.args):
            pulled = row.pull(node, grad, which, *slopes) if arg.active else None
            if pulled is None:
                continue
            own = gates
            if node.op == "where" and not pulled.args[1].value.all():
                own = (*gates, pulled)
            for gate in () if node.op in _TAME else gates:
                pulled = branches.shield(pulled, gate)
            if isinstance(pulled, Node):
                pulled = _fit(pulled, arg.value.shape)
            pending.setdefault(arg, []).append((pulled, own if arg.value.shape == node.value.shape else ()))


def gradients(given: Sequence[tuple[Node, np.ndarray]], inputs: Sequence[Node]) -> list[Node]:
    """The gradients of the inputs, given each output with its own."""
    nodes = in_order_of_use([output for output, _ in given])
    saves = reads_output(nodes)
    current().reads_log = any(node.op == "function" and patterns.is_log_sum_exp(node) for node in nodes)

    def seed(rules: Rules, grad: Ball, output: Ball) -> Ball:
        if saves and rules.saved_unit > rules.unit:
            # The output was rounded to its dtype when it was saved, and may be a factor twice over.
            underflow = np.where(output.value != 0, np.fmin(rules.saved_tiny / abs(output.value), 1.0), 0.0)
            grad = widen(grad, abs(grad.value) * (2 * rules.saved_unit + underflow))
        # A saved output is of no use where it has overflowed.
        return unjudge(grad, ~(abs(output.value) <= rules.saved_largest) | is_wild(output) | is_wild(grad))

    def result(rules: Rules, grad: Ball) -> Ball:
        if saves and grad.radius is not None and not is_exact(grad):
            # A kernel may form the derivative first, and lose it to underflow before the gradient scales it.
            largest = max(finite_peak(np.asarray(upstream, np.float64)) for _, upstream in given)
            grad = widen(grad, (grad.radius > 0) * ((largest + 1) * rules.saved_tiny))
        # Whether a gradient is NaN or infinite depends on how the backward pass is written.
        return unjudge(grad, is_wild(grad))

    pending: dict[Node, list[_Part]] = {}
    for output, grad in given:
        if output.active:
            upstream = leaves.from_input(grad if is_float(grad.dtype) else grad.astype(np.float64))
            upstream.is_gradient = True
            pending.setdefault(output, []).append((leaves.adjust(upstream, seed, output), ()))
    log_gates = Gates(nodes)
    _pull_back(nodes, pending, log_gates)
    return [
        leaves.adjust(_total(node, pending[node], log_gates), result)
        if node in pending
        else leaves.constant(np.zeros(node.value.shape, int))
        for node in inputs
    ]
