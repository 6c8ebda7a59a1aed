"""Reverse mode. A gradient is more nodes of the same graph, so every other reading applies to it too."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Sequence

import numpy as np

from ..formats import is_float
from ..graph import patterns
from ..graph.ball import Ball, finite_part, finite_peak, is_exact, is_wild, spread_axes, unjudge, widen
from ..graph.node import PRIMITIVES, Node, ancestors, current, in_order_of_use
from ..graph.rules import REACH, Rules
from ..primitives import branches, leaves, moves, sums
from ..primitives.moves import Scattered
from .gates import Gates
from .held_maxima import errors_of, held_maxima
from .slopes import slopes_of

# A contribution to a gradient, and the branches of `where` that it has come out of.
_Part = tuple[Node | Scattered, tuple[Node, ...]]

# Their derivatives are finite whatever their arguments are.
_TAME = ("add", "subtract", "negative", "where", "adjust")


def reads_output(nodes: Sequence[Node]) -> bool:
    """Whether some step's derivative is usually taken from its saved result."""
    active = {node for node in nodes if node.active}
    return any(
        node.op in ("exp", "sqrt", "function")
        or (node.op in ("divide", "logistic") and node.args[1] in active)
        for node in active
    )


def _saves_log(nodes: Sequence[Node]) -> bool:
    """Log-sum-exps that feed one another are the table of a loss over alignments. A kernel keeps that in the
    format it computes in, and takes no weight from its rounded output."""
    logs = [node for node in nodes if node.op == "function" and patterns.is_log_sum_exp(node)]
    return bool(logs) and set(logs).isdisjoint(ancestors(node.args[0] for node in logs))


def _downstream(nodes: Sequence[Node], sources: Iterable[Node], held: Container[Node] = ()) -> list[Node]:
    """The nodes through which the sources' gradients pass, and the sources."""
    found, between = set(sources), []
    for node in nodes:
        if (node.active or node in held) and (node in found or not found.isdisjoint(node.args)):
            found.add(node)
            between.append(node)
    return between


def _clear_of_outputs(nodes: Sequence[Node], outputs: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The inputs for whose gradient a kernel has no use for a saved output, such as a norm's weight.

    There are none where the truth itself goes on from an output, as a norm does from its residual sum.
    """
    stored = {patterns.core(node) for node in outputs}
    stored |= {patterns.core(arg) for node in stored if node.op == "assemble" for arg in node.args}
    steps = (node for node in nodes if node.op != "assemble" and patterns.passed_on(node) is None)
    if any(patterns.core(arg) in stored for node in steps for arg in node.args):
        return []
    return [node for node in inputs if not reads_output(_downstream(nodes, [node]))]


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


def _in_own_dtype(source: Node, grad: Node, parts: list[_Part]) -> Node:
    """An input that a reference widens twice gets two gradients, which are rounded to its dtype and added."""
    (stored,), casts = source.params, min(current().widenings.get(source, 0), sums.SHORT_CHAIN)
    if casts < 2 or stored.unit_roundoff <= current().rules.unit:
        return grad
    mass = sum(abs(sums.gradient_total(source.value.shape, [part]).value) for part, _ in parts)
    error = (casts - 1) * mass * stored.unit_roundoff + casts * (mass > 0) * stored.smallest / 2
    return leaves.widened(grad, finite_part(error) / REACH)


def _pull_back(nodes: Sequence[Node], pending: dict[Node, list[_Part]], log_gates: Gates) -> None:
    wanted = set(nodes)
    for node in reversed(nodes):
        row = PRIMITIVES[node.op]
        if row.pull is None or node not in pending:
            continue
        parts = pending.pop(node)
        grad, gates = _total(node, parts, log_gates), parts[0][1] if row.elementwise else ()
        gates = gates and tuple(gate for gate in gates if all(gate in theirs for _, theirs in parts))
        if leaves.is_stop(node):
            if errors := errors_of(grad):
                pending.setdefault(node.args[0], []).append((errors, ()))
            continue
        slopes = (slopes_of(node),) if row.pull is branches.pull_choice else ()
        for which, arg in enumerate(node.args):
            pulled = row.pull(node, grad, which, *slopes) if arg in wanted else None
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


def _upstream(grad: np.ndarray) -> Node:
    node = leaves.from_input(grad if is_float(grad.dtype) else grad.astype(np.float64))
    node.is_gradient = True
    return node


def gradients(given: Sequence[tuple[Node, np.ndarray]], inputs: Sequence[Node]) -> list[Node]:
    """The gradients of the inputs, given each output with its own."""
    nodes = in_order_of_use([output for output, _ in given])
    saves, held = reads_output(nodes), held_maxima(nodes)
    current().reads_log = _saves_log(nodes)

    def seed(from_saved: bool, rules: Rules, grad: Ball, output: Ball) -> Ball:
        if from_saved and rules.saved_unit > rules.unit:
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

    upstreams = [(output, _upstream(grad)) for output, grad in given if output.active]

    def pulled_to(sources: Sequence[Node], from_saved: bool) -> dict[Node, Node]:
        between, log_gates = _downstream(nodes, sources, held), Gates(nodes)
        pending: dict[Node, list[_Part]] = {}
        for output, upstream in upstreams:
            if output in between:
                seeded = leaves.adjust(upstream, functools.partial(seed, from_saved), output)
                pending.setdefault(output, []).append((seeded, ()))
        _pull_back(between, pending, log_gates)
        totals = {node: _total(node, pending[node], log_gates) for node in sources if node in pending}
        return {node: _in_own_dtype(node, grad, pending[node]) for node, grad in totals.items()}

    rounded = saves and current().rules.saved_unit > current().rules.unit
    clear = _clear_of_outputs(nodes, [output for output, _ in given], inputs) if rounded else []
    found = pulled_to([node for node in inputs if node not in clear], saves)
    found |= pulled_to(clear, False) if clear else {}
    return [
        leaves.adjust(found[node], result)
        if node in found
        else leaves.constant(np.zeros(node.value.shape, int))
        for node in inputs
    ]
