"""The graph that is recorded while a truth runs. It knows nothing of numpy's API, or of any front end's."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from ..errors import GraphTooLarge
from .ball import Ball
from .rules import Rules

Item = TypeVar("Item")

# What a node costs besides its array: itself, its key, and a reading's entry for it.
NODE_BYTES = 600

_VALUE, _INDEX = operator.attrgetter("value"), operator.attrgetter("index")


@attrs.frozen
class Primitive:
    """A row of the table of rules."""

    # (*params, *arrays) → the result. None where the value is given when the step is recorded.
    value: Callable[..., Any] | None
    # (rules, node, *balls) → the result's ball.
    bound: Callable[..., Ball]
    # (node, gradient, which argument) → that argument's gradient, as more nodes. None where there is none.
    pull: Callable[..., Any] | None = None
    # Each element of the result comes from the same element of each argument.
    elementwise: bool = attrs.field(default=False, kw_only=True)
    # The result is a step function of the arguments, so a rerun asks the bound whether it could have moved.
    jumps: bool = attrs.field(default=False, kw_only=True)
    # Its ball covers all the steps before it, so a rerun starts again from the truth's value.
    restarts: bool = attrs.field(default=False, kw_only=True)
    # It adds many terms, in an order that may differ from one element to the next.
    sums: bool = attrs.field(default=False, kw_only=True)


PRIMITIVES: dict[str, Primitive] = {}


@attrs.define(eq=False, repr=False, weakref_slot=False)
class Node:
    """One step, with its value in float64 (or as integers or booleans). The value is never written to."""

    op: str
    args: tuple[Node, ...]
    params: tuple[Any, ...]
    value: Any
    # Its place in the recording, which is after all of its arguments.
    index: int
    # It depends on an input whose gradient is wanted.
    active: bool
    # It depends on no float input.
    constant: bool = False
    is_gradient: bool = False
    # The other right answers, when it is an output.
    alternatives: Any = None


@attrs.define(eq=False)
class Graph:
    """The recording of one call of a truth."""

    rules: Rules
    plain: bool = False
    most_bytes: float = math.inf
    # The case's dtype, for a front end whose arrays say what they are.
    dtype: str = "float64"
    most_steps: float = math.inf
    size: int = 0
    bytes: int = 0
    # The steps so far by what they compute, so that a subexpression written twice is one node.
    known: dict[Hashable, Node] | None = attrs.Factory(dict)
    # The balls that the front end has asked for, without kinks and with them.
    balls: tuple[dict[Node, Ball], dict[Node, Ball]] = attrs.Factory(lambda: ({}, {}))
    # The file and line where the truth first acted on something that a kernel may see otherwise, after which
    # nothing can be judged; and whether it did so in a way that matters only to gradients.
    doubt: str = ""
    gradient_doubt: bool = False
    # A comparison was exactly on its boundary, and has a gradient.
    has_kinks: bool = False
    has_unspecified: bool = False
    # The truth lets each element of some row come from any of its updates.
    any_order: bool = False
    # The largest radius of a table of sines that went into a plain array. Later plain arrays all get it.
    spilled: float = 0.0
    # What the truth's cached helpers have returned, which must not outlive the call.
    caches: dict[int, Callable[..., Any]] = attrs.Factory(dict)
    # By input: how often a reference has widened it, each time with a cast of its own.
    widenings: dict[Node, int] = attrs.Factory(dict)
    # What the truth holds in 16 bits, which is no step where `compute` is as narrow. Constants are folded
    # and shared, so of them it is only known whether any has been rounded so.
    narrowed: set[Node] = attrs.Factory(set)
    narrowed_constant: bool = False
    # For the constants that others were made of: what a kernel's registers lose in them.
    folded: dict[Node, Ball] = attrs.Factory(dict)
    # How many rankings have been decided by the reruns.
    estimates: int = 0
    # While a gradient is recorded: whether the truth has a log-sum-exp that a kernel may save as an output.
    reads_log: bool = False
    # Stands for the truth's call. The graphs of its gradients share it.
    call: object = attrs.Factory(object)


class _Current(threading.local):
    graph: Graph | None = None


CURRENT = _Current()


def current() -> Graph:
    graph = CURRENT.graph
    if graph is None:
        raise RuntimeError("an array of a truth was used after the truth returned")
    return graph


def _too_large(graph: Graph) -> GraphTooLarge:
    return GraphTooLarge(
        f"the truth's steps, all kept for judging, take over {graph.most_bytes / 2**20:,.0f} MiB: "
        "lower the largest sizes, or raise --memory-limit"
    )


@contextlib.contextmanager
def recording(graph: Graph | None) -> Iterator[None]:
    outer, CURRENT.graph = CURRENT.graph, graph
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        CURRENT.graph = outer
        # The truth may have swallowed that error, or wrapped it, as TorchScript does.
        if graph and (graph.bytes > graph.most_bytes or graph.size > graph.most_steps):
            raise _too_large(graph) from None


def given(op: str, value: Any, args: tuple[Node, ...] = (), params: tuple[Any, ...] = ()) -> Node:
    """Record a step whose value is at hand."""
    return _added(current(), op, value, args, params)


def _added(graph: Graph, op: str, value: Any, args: tuple[Node, ...], params: tuple[Any, ...]) -> Node:
    graph.size += 1
    graph.bytes += NODE_BYTES + (value.nbytes if op != "adjust" and value.base is None else 0)
    if graph.bytes > graph.most_bytes or graph.size > graph.most_steps:
        raise _too_large(graph)
    for arg in args:
        if arg.active:
            return Node(op, args, params, value, graph.size, value.dtype.kind == "f")
    return Node(op, args, params, value, graph.size, False)


def apply(op: str, *args: Node, params: tuple[Any, ...] = ()) -> Node:
    """Record a step, unless the same one is there already. The params must be hashable."""
    graph = current()
    known = graph.known
    if known is not None and (node := known.get(key := (op, args, params))):
        return node
    value = PRIMITIVES[op].value(*params, *map(_VALUE, args))  # type: ignore[misc]
    node = _added(graph, op, value, args, params)
    if known is not None:
        known[key] = node
    return node


def ancestors(targets: Iterable[Node], short_of: Container[Node] = ()) -> list[Node]:
    """The targets and all that they come from, in the order of the recording."""
    seen = {node for node in targets if node not in short_of}
    waiting = list(seen)
    while waiting:
        for arg in waiting.pop().args:
            if arg not in seen and arg not in short_of:
                seen.add(arg)
                waiting.append(arg)
    return sorted(seen, key=_INDEX)


def in_order_of_use(targets: Sequence[Node]) -> list[Node]:
    """The same, in an order that does not depend on which of two independent steps was written first."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    # The path so far, each node with the arguments that are still to be visited.
    path: list[tuple[Any, Iterator[Node]]] = [(None, iter(targets))]
    while path:
        for arg in path[-1][1]:
            if arg not in seen:
                seen.add(arg)
                path.append((arg, iter(arg.args)))
                break
        else:
            ordered.append(path.pop()[0])
    return ordered[:-1]


def read(nodes: Sequence[Node], kept: Container[Node], step: Callable[..., Item]) -> dict[Node, Item]:
    """`step(node, *results of its arguments)` for each node. A result is dropped after its last use."""
    last_user = {arg: node for node in nodes for arg in node.args}
    results: dict[Node, Item] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            results[node] = step(node, *[results[arg] for arg in node.args])
            for arg in node.args:
                if last_user[arg] is node and arg not in kept:
                    results.pop(arg, None)
    return results
