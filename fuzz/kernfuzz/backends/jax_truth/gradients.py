"""The reference's own `custom_vjp` or `custom_jvp`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from kernfuzz.backends.jax_truth.arrays import FLOAT64, Array
from kernfuzz.backends.jax_truth.elementwise import detached
from kernfuzz_oracles.following.declared_gradient import with_backward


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

    def backward(parts: list[Any]) -> list[Any]:
        upstream = [trace.array(part) for part in parts]
        with trace.running():
            _, pullback = jax.vjp(
                lambda *varied: [
                    each.astype(FLOAT64) for at, each in enumerate(run(*varied)) if at in floats
                ],
                *(held[at] for at in active),
            )
            return [trace.stage_value(each).value for each in pullback(upstream)]

    values = with_backward([results[at].value for at in floats], [given[at].value for at in active], backward)
    for at, value in zip(floats, values, strict=True):
        results[at] = trace.array(value, results[at].stands_for)
    return results
