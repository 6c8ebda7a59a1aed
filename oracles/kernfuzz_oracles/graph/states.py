"""The states of a recurrence that decays, recognised by the shape of the graph."""

from __future__ import annotations

from collections.abc import Sequence

from .node import Node

ADDING = ("add", "subtract", "total")


def terms_in(node: Node) -> list[Node]:
    """The arguments that are not broadcast."""
    return [arg for arg in node.args if arg.value.shape == node.value.shape]


def states_in(nodes: Sequence[Node], *, backward: bool = False) -> dict[Node, Node | None]:
    """Each state, with its term that is the state before it, if it has one.

    The states' gradients are such a recurrence too, and count with `backward`.
    """
    states: dict[Node, Node | None] = {}
    for node in nodes:
        for term in terms_in(node) if node.op in ADDING and (backward or not node.is_gradient) else ():
            for earlier in terms_in(term) if term.op == "multiply" else ():
                if earlier.op in ADDING:
                    states.setdefault(earlier, None)
                    states[node] = term
    return states
