"""The reference's own `custom_vjp` or `custom_jvp`, which need not be the derivative of its steps.

A straight-through quantiser is one: its steps have a gradient of zero, and its kernel has not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kernfuzz.backends.jax_truth.arrays import FLOAT64, Array
from kernfuzz.backends.jax_truth.elementwise import detached
from kernfuzz_oracles.following.operands import lift
from kernfuzz_oracles.following.tracked import Tracked, track
from kernfuzz_oracles.graph.node import Node
from kernfuzz_oracles.primitives.leaves import adjust


def _joined(values: Sequence[Any]) -> Node:
    return lift(np.concatenate([track(value).reshape(-1) for value in values]))


def _parted(node: Node, like: Sequence[Array]) -> list[Any]:
    parts = np.split(Tracked(node), np.cumsum([each.size for each in like[:-1]], dtype=int))
    return [part.reshape(each.shape) for part, each in zip(parts, like, strict=True)]


def with_declared_gradient(trace: Any, call: Callable[..., Any], operands: Sequence[Array]) -> list[Any]:
    """`call` is traced once, as jax runs the functions in it only once. jax then differentiates the jaxpr."""
    closed = jax.make_jaxpr(call)(*operands)
    given, count = [*map(trace.stage_value, closed.consts), *operands], len(closed.consts)
    active = [at for at, each in enumerate(given) if each.needs_gradient()]
    held = [trace.array(detached(each.value), each.stands_for, each.aval) for each in given]

    def run(*varied: Any) -> list[Any]:
        arguments = list((dict(enumerate(held)) | dict(zip(active, varied, strict=False))).values())
        return jax.core.eval_jaxpr(closed.jaxpr, arguments[:count], *arguments[count:])

    results = [trace.stage_value(each) for each in run()]
    floats = [at for at, each in enumerate(results) if each.aval.dtype == FLOAT64]
    # Results and operands pass through one step together, whose gradient moves from the one to the other.
    passing = [results[at] for at in floats] + [given[at] for at in active]

    def pull(grad: Node) -> Node:
        upstream = [trace.array(part) for part in _parted(grad, passing)[: len(floats)]]
        with trace.running():
            _, pullback = jax.vjp(
                lambda *varied: [
                    each.astype(FLOAT64) for at, each in enumerate(run(*varied)) if at in floats
                ],
                *(held[at] for at in active),
            )
            pulled = [trace.stage_value(each).value for each in pullback(upstream)]
        return _joined([np.zeros(each.shape) for each in upstream] + pulled)

    node = adjust(_joined([each.value for each in passing]), pull=pull)
    for at, value in zip(floats, _parted(node, passing), strict=False):
        results[at] = trace.array(value, results[at].stands_for)
    return results
